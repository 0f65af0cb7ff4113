"""An op that the lab has never seen is run, judged and shrunk from its table entry alone."""

import ast
from pathlib import Path

import numpy as np
import pytest

from lab import cases, ops, shrink
from lab.backends import library
from lab.ops.op import portions
from lab.verdicts.findings import Explanation
from lab.verdicts.verdict import Verdict
from npu_runner import store as store_format
from npu_runner import worker
from npu_runner.core.signature import Option, Signature
from tests.lab.workbench import oplab, put_run, store_of


def expect(given, sample_rows):
    indices = np.argsort(-given["x"], kind="stable")[:, : given["k"]]
    return {"values": np.take_along_axis(given["x"], indices, 1).astype(float), "indices": indices}


def judge(outputs, given, wanted, ordered_ties):
    return Verdict([f"{n} differ" for n in outputs if not np.array_equal(outputs[n], wanted[n])])


LAB = Path(ops.__file__).parents[1]
GENERIC = ["sweep.py", "expected.py", "explain.py", "shrink.py", "compare", "report"]
GENERIC += ["commands", "intake"]
LARGEST = ops.Op(
    function="top_k",
    signature=Signature(
        "largest",
        inputs=[Option("x", "input", "T N"), Option("k", "int")],
        results=[Option("values", "input", "T k"), Option("indices", "int32", "T k")],
    ),
    check=lambda params, tensors: {"values": (tensors["x"].shape[0], params["k"])},
    reference=expect,
    judge=judge,
    required_outputs=lambda given: (["values", "indices"], []),
    work=lambda given, grad: (None, given["x"].nbytes),
    explain=lambda *outputs_and_case: Explanation(judge(*outputs_and_case).problems),
    cuts=[lambda given: ({**given, "x": given["x"][rows]} for rows in portions(len(given["x"])))],
)


def test_the_store_and_the_lab_know_the_same_ops():
    assert tuple(ops.OPS) == tuple(store_format.OPS)


def test_a_new_op_needs_only_its_entry(tmp_path, monkeypatch):
    monkeypatch.setitem(ops.OPS, "largest", LARGEST)
    monkeypatch.setitem(store_format.OPS, "largest", LARGEST.signature)
    x = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
    store = store_of(tmp_path, cases.from_tensors("top", "largest", {"x": x}, {"k": 3}))
    assert worker.serve(store, "xla", lambda: library.xla(worker.Settings()), ["top"], print)
    put_run(store, "top", "first-three", {"values": x[:, :3]})
    rows = oplab("compare", tmp_path, "--json").by("backend")
    assert rows["xla"]["verdict"] == "pass" and rows["xla"]["gb_per_s"] > 0
    assert rows["first-three"]["reason"] == "values differ; it gave no indices"
    assert oplab("report", tmp_path).status == 1
    assert "largest: x 8×16" in (tmp_path / "report.html").read_text("utf-8")
    explained = oplab("explain", tmp_path, "--json").by("backend")
    assert (explained["xla"]["result"], explained["first-three"]["result"]) == (
        "agrees",
        "nothing fits",
    )
    failure = shrink.Failure("it always crashes")
    state = shrink.Shrunk(cases.from_tensors("top", "largest", {"x": x}, {"k": 3}), failure)
    list(shrink.shrink(state, lambda recipe: failure, 60))
    assert state.recipe.tensors["x"].shape == (1, 16)


@pytest.mark.parametrize("part", GENERIC)
def test_generic_code_names_no_op(part):
    known = [ops.OPS[name] for name in ("attention", "router")]
    words = {"attention", "router", *(name for op in known for name in (*op.inputs, *op.outputs))}
    paths = [LAB / part] if part.endswith(".py") else sorted((LAB / part).glob("*.py"))
    found = [
        f"{path.name}, line {node.lineno}"
        for path in paths
        if path.name != "capture.py"  # it hooks a model's attention
        for node in ast.walk(ast.parse(path.read_bytes()))
        if (isinstance(node, ast.Constant) and node.value in words)
        or (
            isinstance(node, ast.ImportFrom)
            and {"attention", "router"} & set(node.module.split("."))
        )
    ]
    assert paths and not found
