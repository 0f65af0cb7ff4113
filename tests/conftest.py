import functools
import gc
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from lab import devices, runner_process
from tests.quick_compiles import QUICK_COMPILES


def configure_jax():
    # Several processes share a GPU: pytest's workers, and the backends that tests start.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    cpu_only = devices.absent("cuda") and devices.absent("tpu")
    if cpu_only:
        # Otherwise JAX loads libtpu, which locks the machine and asks a cloud metadata server.
        os.environ.setdefault("JAX_PLATFORMS", "cpu")
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    import jax  # only now, since it reads those variables

    jax.config.update("jax_num_cpu_devices", 8)  # for the tests of sharding
    # The lab's child processes, and runs with --slow, compile as a user's process does.
    if "--slow" in sys.argv:
        os.environ.setdefault("XLA_FLAGS", "")  # for pytest's workers too
    if cpu_only and "XLA_FLAGS" not in os.environ:
        with mock.patch.dict(os.environ, XLA_FLAGS=QUICK_COMPILES):
            jax.jit(abs)(0)  # XLA reads its flags once


configure_jax()  # not in pytest_configure: the conftests below are imported first, and start JAX


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_collection_modifyitems(config, items):
    skips = {}
    if not config.getoption("--slow") and "slow" not in config.getoption("markexpr"):
        skips["slow"] = "slow; run with --slow"
    if devices.absent("cuda"):
        skips["gpu"] = "no NVIDIA GPU"
    if importlib.util.find_spec("libtpu") is None:
        skips["libtpu"] = "libtpu is not installed"
    for item in items:
        for marker, reason in skips.items():
            if item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


def pytest_sessionfinish():
    # pytest's last collections of so large a heap outlast the 5 s after which xdist interrupts.
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum("libtpu is not installed" in str(report.longrepr) for report in skipped):
        warning = f"libtpu is not installed, so {count} tests that need it did not run"
        terminalreporter.write_line(warning, yellow=True)


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def runner_python():
    """The Python that has PyTorch. Its absence is a failure, so no test is skipped unseen."""
    python = runner_process.find_python()
    probe = "import importlib.util, sys; sys.exit(importlib.util.find_spec('torch') is None)"
    if subprocess.run([python, "-c", probe], env=runner_process.environment()).returncode:
        pytest.fail(f"{python} has no PyTorch; run `make setup` or set OPLAB_RUNNER_PYTHON")
    return python


@pytest.fixture(scope="session")
def run_runner(runner_python):
    """Runs `python -m npu_runner ARGUMENTS` as the lab does; returns the finished process."""

    def run(*arguments):
        return subprocess.run(
            runner_process.command([str(argument) for argument in arguments]),
            env=runner_process.environment(),
            capture_output=True,
            text=True,
            timeout=600,
        )

    return run


@pytest.fixture(scope="session")
def run_module(runner_python, repository):
    """Runs a module with the runner's Python."""

    def run(module, *arguments):
        command = [runner_python, "-m", module, *arguments]
        subprocess.run(command, cwd=repository, env=runner_process.environment(), check=True)

    return run


@pytest.fixture(scope="session")
def transformers_oracle(run_module):
    return functools.partial(run_module, "tests.transformers_oracle")
