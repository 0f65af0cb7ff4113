"""Builds stub libraries, and runs the runner over the real torch_npu wheel and the stand-ins."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from lab import runner_process

STANDINS = Path(__file__).parent / "standins"
EMPTY_LIBRARIES = ("hccl", "acl_op_compiler", "ge_runner", "graph", "acl_tdt_channel")


def compile_library(path, source, *flags):
    command = ["cc", "-shared", "-fPIC", "-o", path, "-x", "c", "-", *flags]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.fixture(scope="session")
def wheel(repository):
    """It lies off the runner's path: with it there and no CANN, even `import torch` fails."""
    if sys.platform != "linux":
        pytest.skip("torch_npu has wheels only for Linux")
    folder = repository / ".venv-runner" / "torch-npu"
    if not (folder / "torch_npu").is_dir():
        pytest.fail(f"{folder} has no torch_npu; run `make setup`")
    return folder


@pytest.fixture(scope="session")
def stubs(wheel, tmp_path_factory):
    """The wheel binds CANN's functions as it loads, so each must exist."""
    folder = tmp_path_factory.mktemp("stubs")
    binaries = [*wheel.glob("torch_npu/_C*.so"), *wheel.glob("torch_npu/lib/*.so")]
    listing = subprocess.run(["nm", "-D", "-u", *binaries], capture_output=True, text=True).stdout
    names = set(re.findall(r" U ((?:acl|Msprof|rt[A-Z])\w*)", listing))
    source = "".join(f"int {name}(void) {{ return 0; }}\n" for name in sorted(names))
    compile_library(folder / "libascendcl.so", source)
    for name in EMPTY_LIBRARIES:
        compile_library(folder / f"lib{name}.so", "")
    return folder


@pytest.fixture(scope="session")
def on_standins(runner_python, repository, wheel, stubs, tmp_path_factory):
    """Runs the jobs of standins/card.py in one process."""

    def run(jobs, **variables):
        path = tmp_path_factory.mktemp("jobs") / "jobs.json"
        path.write_text(json.dumps(jobs, default=str))
        variables |= {"PYTHONPATH": f"{repository}{os.pathsep}{wheel}", "LD_LIBRARY_PATH": stubs}
        process = subprocess.run(
            [runner_python, STANDINS / "card.py", path],
            env=runner_process.environment() | variables,
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stderr[-3000:]

    return run
