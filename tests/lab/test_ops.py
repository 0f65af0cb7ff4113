"""An op that the lab has never seen is stored, run and compared from its table entry alone."""

import numpy as np

from lab import cases, ops
from lab.backends import library
from lab.verdicts.verdict import Verdict
from npu_runner import store as store_format
from npu_runner import worker
from tests.lab.workbench import oplab, put_run, store_of


def expect(given, inputs, sample_rows):
    indices = np.argsort(-given["x"], kind="stable")[:, : given["k"]]
    return {"values": np.take_along_axis(given["x"], indices, 1).astype(float), "indices": indices}


def judge(outputs, given, inputs, wanted, ordered_ties):
    return Verdict([f"{n} differ" for n in outputs if not np.array_equal(outputs[n], wanted[n])])


TOP_K = ops.Op(
    function="top_k",
    inputs=("x",),
    outputs=("values", "indices"),
    check=lambda params, tensors: {"dout": (tensors["x"].shape[0], params["k"])},
    expect=expect,
    judge=judge,
    required_outputs=lambda params, inputs: (["values", "indices"], []),
    work=lambda given, grad: (None, given["x"].nbytes),
)


def test_the_store_and_the_lab_know_the_same_ops():
    assert tuple(ops.OPS) == tuple(store_format.OPS)


def test_a_new_op_needs_only_its_entry(tmp_path, monkeypatch):
    monkeypatch.setitem(ops.OPS, "top_k", TOP_K)
    monkeypatch.setattr(store_format, "OPS", tuple(ops.OPS))
    x = np.random.default_rng(0).normal(size=(8, 16)).astype(np.float32)
    store = store_of(tmp_path, cases.from_tensors("top", "top_k", {"x": x}, {"k": 3}))
    assert worker.serve(store, "xla", lambda: library.xla(worker.Settings()), ["top"], print)
    put_run(store, "top", "first-three", {"values": x[:, :3]})
    rows = oplab("compare", tmp_path, "--json").by("backend")
    assert rows["xla"]["verdict"] == "pass" and rows["xla"]["gb_per_s"] > 0
    assert rows["first-three"]["reason"] == "values differ; it gave no indices"
    assert oplab("report", tmp_path).status == 1
    assert "top_k: x 8×16" in (tmp_path / "report.html").read_text("utf-8")
