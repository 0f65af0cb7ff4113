"""The lab's two plain ops: real backends agree, and planted faults do not."""

import ml_dtypes
import numpy as np
import pytest

from lab import cases
from lab.backends import library
from npu_runner import worker
from npu_runner.store import Store
from tests.lab.workbench import oplab, put_run, store_of

BF16 = ml_dtypes.bfloat16
RNG = np.random.default_rng(0)
X = RNG.integers(-9, 9, (2, 3, 40)).astype(BF16)  # with many ties
A, B = (RNG.normal(size=shape).astype(np.float32) for shape in ((2, 16, 2048), (2048, 16)))


def test_xla_and_pytorch_agree(tmp_path, run_runner):
    odd = X.copy()
    odd[0, 0, :5] = [np.nan, np.inf, -np.inf, -0.0, 0.0]
    recipes = [
        cases.from_tensors(f"top-{x.dtype}", "top_k", {"x": x}, {"k": k})
        for x, k in ((odd, 40), (X.astype(np.int32), 5))
    ] + [
        cases.from_tensors(dtype, "matmul", {"a": A.astype(dtype), "b": B.astype(dtype)})
        for dtype in ("bfloat16", "float16", "float32")
    ]
    store, settings = store_of(tmp_path, *recipes), worker.Settings(1, 0)
    assert worker.serve(store, "xla", lambda: library.xla(settings), store.case_names(), id)
    assert run_runner("--store", tmp_path, "--backend=torch-cpu", "--repeats=1").returncode == 0
    compared = oplab("compare", tmp_path, "--strict", "--json")
    assert [row["verdict"] for row in compared.rows] == ["pass"] * 10
    assert all(row["tflops"] for row in compared.rows if row["op"] == "matmul")
    assert oplab("report", tmp_path).status == 0


def test_top_k_faults_are_told_apart(tmp_path):
    np.savez(tmp_path / "t.npz", scores=X)
    assert oplab("add", tmp_path / "t.npz", "--op=top_k", "--k=6", "--store", tmp_path).status == 0
    right = np.argsort(-X.astype(float), kind="stable")
    late_ties = 39 - np.argsort(-X[..., ::-1].astype(float), kind="stable")[..., :6]
    choices = {"xla": late_ties, "any-ties": late_ties, "unsorted": right[..., 5::-1]}
    choices |= {"next-best": right[..., 1:7]}
    for name, indices in choices.items():
        outputs = {"values": np.take_along_axis(X, indices, -1), "indices": indices}
        put_run(Store(tmp_path), "t", name, outputs)
    values = np.take_along_axis(X, right[..., :6], -1)
    first = np.argmax(X[..., None, :] == values[..., None], -1)
    for name, indices in {"repeated": first, "outside": right[..., :6] + 40}.items():
        put_run(Store(tmp_path), "t", name, {"values": values, "indices": indices})
    rows = oplab("compare", tmp_path, "--json").rows
    assert {row["backend"]: row["reason"].partition(" in ")[0] for row in rows} == {
        "xla": "equal scores",
        "any-ties": "",
        "unsorted": "values are wrong",
        "next-best": "values are wrong",
        "repeated": "indices are repeated or outside 0..39",
        "outside": "indices do not point at their values",
    }
    rows = oplab("compare", tmp_path, "--json", "--unordered").rows
    assert [row["backend"] for row in rows if row["ok"]] == ["any-ties", "unsorted"]
    rows = oplab("explain", tmp_path, "--json").rows
    causes = {row["backend"]: row["causes"][0]["name"] for row in rows if row["causes"]}
    assert causes == {"xla": "tie-order", "unsorted": "unsorted"}
    assert oplab("report", tmp_path).status == 1


def tf32(x):
    return ((x.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_matmul_may_add_in_any_order_but_not_in_fewer_bits(tmp_path, dtype):
    store = store_of(
        tmp_path, cases.from_tensors("m", "matmul", {"a": A.astype(dtype), "b": B.astype(dtype)})
    )
    a, b = (x.astype(dtype).astype(np.float32) for x in (A, B))
    terms = a[:, :, None] * b.T
    splits = terms.reshape(2, 16, 16, 8, -1).sum(-1)
    narrow = tf32(a) @ tf32(b) if dtype == "float32" else splits.astype(dtype).astype(float).sum(-1)
    outs = {"in-turn": terms.cumsum(-1)[..., -1], "split-k": splits.sum(-1), "narrow": narrow}
    outs |= {"lost-term": terms[..., 1:].sum(-1), "transposed": (a @ b).swapaxes(1, 2)}
    for name, out in outs.items():
        put_run(store, "m", name, {"out": out.astype(dtype)})
    rows = oplab("explain", tmp_path, "--json").by("backend")
    assert [name for name, row in rows.items() if row["result"] == "agrees"] == [
        "in-turn",
        "split-k",
    ]
    assert rows["transposed"]["causes"][0]["name"] == "transposed"
    if dtype == "float32":
        assert rows["narrow"]["causes"][0]["name"] == "low-precision"
    assert oplab("compare", tmp_path, "--backends=narrow", "--atol=2").status == 0
