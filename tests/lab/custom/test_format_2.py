"""A case of store format 2 has one allowance for all its inputs' dtypes, and no planted faults."""

import json

import ml_dtypes
import numpy as np
import pytest

from lab.ops.custom.cases import Reference, from_reference
from npu_runner.store import Store
from tests.lab.workbench import oplab, put_run

BF16 = ml_dtypes.bfloat16
X = np.random.default_rng(0).normal(size=(8, 512)).astype(np.float32)
PIXELS, TIED = np.rint(40 * X + 128), np.where(np.isin(np.arange(512), [10, 400]), 9, X)
BEST, P = np.full(8, 10), 1 + X / 100


@pytest.mark.parametrize(
    ("inputs", "precision", "wanted", "allowance", "got", "verdict"),
    [
        ({"x": X}, "float32", 2 * X, 1e-5, 2 * X, "pass"),
        ({"x": X}, "float32", 2 * X, 1e-5, 2.0005 * X, "mismatch"),
        ({"p": P, "g": X.astype(BF16)}, "bfloat16", P - X / 1e3, 0.02, P, "blind"),
        ({"x": TIED}, "float32", BEST, 390, BEST + 190, "mismatch"),
        ({"x": TIED}, "float32", BEST, 390, BEST + 390, "pass"),
        ({"x": X}, "float32", BEST, 390, BEST + 190, "blind"),
        ({"x": X.astype(BF16)}, "bfloat16", X.sum(1), 0.5, X.sum(1), "blind"),
        ({"x": PIXELS}, "float32", PIXELS - 128, 1e-9, PIXELS - 127.9999, "unjudged"),
        ({"x": PIXELS}, "float32", PIXELS - 128, 1e-9, PIXELS - 127, "mismatch"),
    ],
)
def test_it_gives_no_pass_or_mismatch_that_it_cannot_stand_by(
    inputs, precision, wanted, allowance, got, verdict, tmp_path
):
    is_float = wanted.dtype.kind == "f"
    params = {"op.arguments": list(inputs), "op.precision": precision, "op.unseen": []}
    params["op.outputs"] = [["out", precision if is_float else "int64"]]
    kept = {"expected.out": wanted.astype(float if is_float else int)}
    kept["allowance.out"] = np.full(wanted.shape, allowance, np.float32)
    Store(tmp_path).write_case("old", "custom", params, inputs | kept)
    put_run(Store(tmp_path), "old", "mine", {"out": got})
    (row,) = oplab("compare", tmp_path, "--strict", "--json").rows
    assert row["verdict"] == verdict and "add the case again" in row["notes"][-1]


def test_a_new_case_is_refused_by_earlier_releases(tmp_path):
    from_reference("new", Reference(lambda x: 2 * x, "f"), {"x": X}, {}).write(Store(tmp_path))
    assert json.loads((tmp_path / "new/case.json").read_text())["format_version"] == 3
