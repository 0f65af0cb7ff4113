import shutil
import subprocess

import pytest

from lab import runner_process
from tests.lab.remote.conftest import oplab  # noqa: F401


@pytest.fixture(scope="package")
def folder(tmp_path_factory, runner_python, repository):
    folder = tmp_path_factory.mktemp("golden")
    command = [runner_python, "-m", "tests.lab.ports.in_torch", folder]
    subprocess.run(command, cwd=repository, env=runner_process.environment(), check=True)
    return folder


@pytest.fixture
def store(folder, tmp_path):
    return shutil.copytree(folder / "forward", tmp_path / "the store")


@pytest.fixture
def with_gradients(folder, tmp_path):
    return shutil.copytree(folder / "backward", tmp_path / "with gradients")
