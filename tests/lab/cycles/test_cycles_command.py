"""oplab cycles, as a user runs it."""

import pytest

from lab import backends, cases, cycles
from npu_runner.store import Store
from tests.lab.workbench import oplab, put_run, store_of

TILE = ("--arg", "f32[8,128]")
SOURCE = """\
import jax.numpy as jnp

def peaks(x, *, rounds=1, weight=None):
    for _ in range(rounds):
        x = x - jnp.max(x, axis=1, keepdims=True)
    return x if weight is None else x * weight

def ordered(x):
    return jnp.sort(x)
"""


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "my kernels.py"
    path.write_bytes(SOURCE.replace("\n", "\r\n").encode("utf-8-sig"))  # as Notepad saves it
    return path


@pytest.mark.libtpu
def test_a_users_function_with_constants_and_named_arrays(file, tmp_path):
    flags = "--set", "rounds=3", "--arg", "weight=f32[8,128]", "--keep", tmp_path / "kept"
    done = oplab("cycles", f"{file}:peaks", *TILE, *flags, "--vmem", "--json")
    (row,) = done.rows
    assert done.status == 0 and row["xlu_ops"] == 3 and 3 * 79 < row["cycles"] < 4 * 79
    assert list((tmp_path / "kept" / "peaks-v4").glob("*final_bundles.txt"))


@pytest.mark.libtpu
def test_our_kernel_on_two_chips_as_a_table():
    done = oplab("cycles", "top_k", "--set", "method=lifted", "--chip", "v4,V5e")
    assert done.status == 0 and "estimated cycles" in done.out
    assert "cycles go to XLU result" in done.out and "unchecked" in done.out
    assert "estimated µs" in done.out and "median error" in done.out


def test_a_failure_is_a_row_and_the_others_go_on(file):
    done = oplab(
        "cycles", f"{file}:ordered", f"{file}:peaks", *TILE, "--vmem", "--json", "--chip=v4"
    )
    assert done.status == 1 and [row["status"] == "failed" for row in done.rows] == [True, False]
    assert "sort" in done.rows[0]["reason"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "neither FILE.py:FUNCTION nor one of"),
        (["missing.py:f"], "no such file"),
        (["{file}:peak", *TILE], "it has: peaks, ordered"),
        (["{file}:peaks"], "cannot be called with 0 array(s)"),
        (["{file}:peaks", "--arg", "f32(8,128)"], "write it as f32[8,128]"),
        (["{file}:peaks", "--arg", "f33[8]"], "unknown dtype"),
        (["top_k", "--set", "k"], "must be NAME=VALUE"),
        (["top_k", "--set", "k=500"], "k=500 must be from 0 to 128"),
        (["top_k", "--chip", "v9"], "must be v4, v5e, v5p, v6e, v7x or all"),
        (["top_k", "--arg", "f32[8,128]:1"], "integers takes values"),
        (["top_k", "--arg", "s32[3]:1,2"], "one for each element"),
        (["top_k", "--arg", "s8[3]:999"], "needs one int8"),
        (["top_k", "--vmem"], "is a kernel already"),
        (TILE, "need a program"),
    ],
)
def test_bad_input_is_named(file, arguments, message):
    done = oplab("cycles", *(each.format(file=file) for each in arguments))
    assert done.status == 2 and message in done.err and not done.out


def test_a_file_that_does_not_import(tmp_path):
    (tmp_path / "broken.py").write_text("import no_such_module\n")
    done = oplab("cycles", f"{tmp_path / 'broken.py'}:f", *TILE)
    assert done.status == 2 and "No module named 'no_such_module'" in done.err


@pytest.mark.libtpu
def test_an_estimate_stands_beside_measured_runs_with_no_verdict(tmp_path):
    store_of(tmp_path, cases.attention("small", 1, 2, 1, 16, 40, 128, dtype="bf16"))
    done = oplab("run", tmp_path, "--backends", "pallas-tpu-estimate-v7x", "--json")
    assert done.status == 0, done
    assert oplab("compare", tmp_path, "--strict").status == 1  # nothing was judged
    put_run(Store(tmp_path), "small", "torch-cpu")
    rows = oplab("compare", tmp_path, "--json").by("backend")
    row = rows["pallas-tpu-estimate-v7x"]
    assert (row["verdict"], row["timer"], row["ratio"]) == ("estimate", "estimate", None)
    assert 0 < row["time_us"] < 100 and row["device"] == "TPU v7x (estimate)"
    assert rows["torch-cpu"]["verdict"] == "pass" and not rows["torch-cpu"]["pairwise"]
    assert {x.options["chip"] for x in backends.ESTIMATES.values()} == set(cycles.CHIPS)
