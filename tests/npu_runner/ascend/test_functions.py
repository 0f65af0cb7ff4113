"""torch_npu's own functions as backends, through their real schemas, and the plain ops."""

import numpy as np
import pytest

from examples.port import reference
from lab import cases
from lab.compare.rows import compare_case
from lab.ops.custom.cases import Reference, from_reference
from tests.lab.workbench import store_of
from tests.npu_runner.ascend.workloads import SOCS

STAND_INS = """
import sys, torch
from scores import LAUNCHES, register

def rms_norm(a):
    LAUNCHES.append("RmsNorm")
    rstd = (a.input.float().square().mean(-1, keepdim=True) + a.epsilon).rsqrt()
    return (a.input * rstd * a.gamma).to(a.input.dtype), rstd

def rotary_mul(a):
    first, second = a.input.chunk(2, -1)
    return a.input * a.r1 + torch.cat([-second, first], -1) * a.r2

library = sys.modules["npu_ops"].LIBRARY
register(library, torch.ops.npu.npu_rms_norm, rms_norm)
register(library, torch.ops.npu.npu_rotary_mul, rotary_mul)
"""
IN_PLACE = """
import torch
def norm(x, w, eps):
    return x.mul_(torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)).mul_(w)
"""


@pytest.fixture(scope="module")
def rows(on_standins, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("functions"), np.random.default_rng(0)
    (folder / "stand_ins.py").write_text(STAND_INS)
    (folder / "mine.py").write_text(IN_PLACE)
    x, cos, sin = (rng.normal(size=(1, 4, n, 64)).astype(np.float16) for n in (2, 1, 1))
    norm, rope = (Reference(function, "r") for function in (reference.rms_norm, reference.rope))
    store = store_of(
        folder / "store",
        from_reference("norm", norm, {"x": x, "weight": cos[0, 0, 0]}, {"eps": 0.5}),
        from_reference("rope", rope, {"x": x, "cos": cos, "sin": sin}, {}),
        cases.from_tensors("top", "top_k", {"x": x, "k": 3}),
        cases.from_tensors("product", "matmul", {"a": x, "b": cos.swapaxes(2, 3)}),
    )
    runs = [
        ("torch_npu:npu_rms_norm", "norm"),
        ("torch_npu:npu_rotary_mul", "rope"),
        ("torch_npu:npu_absent", "rope"),
        ("mine.py:norm", "norm", f"--option=file={folder}/mine.py"),
        ("ascend", "top", "product"),
    ]
    flags = ["--store", store.root, "--repeats=2", "--backend"]
    jobs = [{"soc": SOCS["910B"], "argv": [*flags, *run]} for run in runs]
    jobs.append({"soc": None, "argv": [*flags, "torch_npu:npu_add_rms_norm", "norm"]})
    on_standins([{"soc": None, "script": folder / "stand_ins.py"}, *jobs])
    found = [row for name in store.case_names() for row in compare_case(store, name)]
    return {(row["case"], row["backend"].partition(":")[2]): row for row in found}


def test_torch_npus_ops_take_the_references_arguments_and_are_timed_on_the_card(rows):
    norm = rows["norm", "npu_rms_norm"]
    assert (norm["verdict"], norm["timer"], norm["time_us"]) == ("pass", "device", 7.0)
    assert "out1 was not judged" in norm["notes"][0] and "torch_npu" in norm["versions"]
    assert rows["rope", "npu_rotary_mul"]["verdict"] == "pass"


def test_an_op_may_write_into_its_input(rows):
    row = rows["norm", "norm"]
    assert (row["verdict"], row["bits_repeat"]) == ("pass", True)
    assert row["notes"][0] == "it writes into x, so its time includes a copy"


def test_wall_time_comes_with_its_reason(rows):
    row = rows["norm", "norm"]  # the stand-in's profiler sees none of PyTorch's own ops
    assert row["timer"] == "wall" and "the profiler gave no complete trace" in row["notes"][1]


def test_what_is_missing_is_named(rows):
    assert rows["rope", "npu_absent"]["reason"] == "torch_npu has no function 'npu_absent'"
    assert rows["norm", "npu_add_rms_norm"]["reason"].startswith("no Ascend card")


def test_the_ascend_backend_runs_top_k_and_matmul(rows):
    assert rows["top", ""]["verdict"] == rows["product", ""]["verdict"] == "pass"
