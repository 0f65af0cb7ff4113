"""The ctypes path against a C library with CANN's interface, in a Python that has no torch."""

import functools
import os
import subprocess
import sys

import pytest

from lab import runner_process
from npu_runner.ops.attention.aclnn import ABIS
from tests.npu_runner.ascend import workloads
from tests.npu_runner.ascend.conftest import STANDINS, compile_library
from tests.npu_runner.ascend.workloads import NAMED, argv, attention_store, read

REFUSALS = [
    *(
        "no argument softcap",
        "gradient op needs",
        "no dense mask",
        "no prefix mask",
        "a scale of 0",
    ),
    "not one bottom-right window",
]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CANN runs only on Linux")


@pytest.fixture(scope="module")
def run_with(tmp_path_factory):
    """Runs a store, and checks that every handle was freed."""

    @functools.cache
    def library(abi):
        folder = tmp_path_factory.mktemp(f"cann-{abi}")
        source = (STANDINS / "cann.c").read_text()
        compile_library(folder / "libascendcl.so", source, f"-DABI={abi}", "-O1", "-lm")
        return folder

    def run(abi, store, repeats=0, fail=""):
        leaks = store.root / "leaks"
        variables = {"LD_LIBRARY_PATH": library(abi), "STANDIN_LEAKS": leaks, "STANDIN_FAIL": fail}
        command = runner_process.command(argv(store, f"abi={abi}", repeats=repeats), sys.executable)
        process = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True
        )
        assert process.returncode in (0, 1), process.stderr
        assert leaks.read_text() == "0"

    return run


@pytest.mark.parametrize("abi", ABIS)
def test_every_variant_agrees_or_refuses(run_with, tmp_path, abi):
    forward = [n for n in workloads.randoms(80) if workloads.arguments_of(n)["dout"] is None]
    names = [*NAMED, *forward[ABIS.index(abi) :: len(ABIS)]]
    store = attention_store(tmp_path, names)
    run_with(abi, store)
    for name in names:
        workloads.check_or_refused(store, name, REFUSALS)
    assert sum(read(store, name)[0].status == "ok" for name in names) >= len(names) / 2
    assert bool(read(store, "mla")[0].notes) == (abi == "A")  # which has no headDimV


def test_both_ops_are_timed_and_the_metadata_is_stored(run_with, tmp_path):
    store = attention_store(tmp_path, ["plain"])
    run_with("B", store, repeats=2)
    run, outputs = read(store, "plain")
    assert run.timing.samples_us == run.timing.parts_us["metadata"] == [250.0, 250.0]
    assert outputs["metadata"].shape == (4096,) and outputs["metadata"].any()
    inputs = sum(workloads.arguments_of("plain")[name].nbytes for name in "qkv")
    assert run.details["abi"] == "B" and run.details["peak_memory_bytes"] > inputs


@pytest.mark.parametrize(
    ("fail", "status", "reason"),
    [
        ("tiling", "failed", "aclnnFlashAttnGetWorkspaceSize returned 161002: EZ1001"),
        ("workspace", "failed", "aclrtMalloc returned 161002: EZ1001"),
        ("count", "unavailable", "no Ascend card"),
    ],
)
def test_a_failure_gives_canns_text_and_leaks_nothing(run_with, tmp_path, fail, status, reason):
    store = attention_store(tmp_path, ["plain"])
    run_with("A", store, fail=fail)
    run, _ = read(store, "plain")
    assert run.status == status and reason in run.reason
