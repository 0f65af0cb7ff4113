import shutil

import pytest

from tests.lab.remote.conftest import oplab  # noqa: F401


@pytest.fixture(scope="package")
def folder(tmp_path_factory, run_module):
    folder = tmp_path_factory.mktemp("golden")
    run_module("tests.lab.ports.in_torch", folder)
    return folder


@pytest.fixture
def store(folder, tmp_path):
    return shutil.copytree(folder / "forward", tmp_path / "the store")


@pytest.fixture
def with_gradients(folder, tmp_path):
    return shutil.copytree(folder / "backward", tmp_path / "with gradients")
