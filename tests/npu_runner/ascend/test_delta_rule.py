"""The delta rule on the stand-ins: the runner's calls, and recordings."""

from pathlib import Path

import numpy as np
import pytest

from npu_runner.store import Store
from tests.lab.test_delta_rule import PADDED, POOLED, SQUARE, made
from tests.lab.test_ops import rows_of
from tests.lab.workbench import store_of
from tests.npu_runner.ascend.workloads import SOCS
from tests.npu_runner.capture.test_record import agreeing_cases

RAGGED = SQUARE | {"B": 3, "Dv": 8, "layout": "TND", "seqused_q": np.array([12, 0, 9])}
# Each case's changes; and part of what ran it, or of why nothing did
RUNS = {
    "padded": (PADDED | {"layout": "BNSD", "initial_state": None}, "npu_chunk"),
    "ragged": (RAGGED, "npu_chunk"),
    "pooled": (POOLED, "npu_recurrent"),
    "kda-decode": (POOLED | {"kda": True, "normalize_qk": False, "scale": 0.5}, "npu_recurrent"),
    "kda-prefill": (SQUARE | {"kda": True}, "no decay for each channel"),
    "float16": (POOLED | {"dtype": "float16"}, "only bfloat16"),
    "gradients": (POOLED | {"grad": True}, "no gradient"),
}


@pytest.fixture(scope="module")
def folder(on_standins, tmp_path_factory):
    folder = tmp_path_factory.mktemp("delta_rule")
    store_of(folder / "given", *(made(name, **changes) for name, (changes, _) in RUNS.items()))
    script = Path(__file__).with_name("recorded_delta_rule.py")
    variables = {"RECORDED_FOLDER": folder}
    on_standins([{"soc": SOCS["910B"], "script": script, "environment": variables}])
    return folder


def test_the_runner_calls_the_op_that_fits_and_passes(folder):
    store = Store(folder / "given")
    rows = rows_of(store, "ascend")
    for name, (_, words) in RUNS.items():
        verdict, reason = rows[name]["verdict"], rows[name]["reason"]
        assert verdict == ("pass" if words.startswith("npu_") else "unsupported"), (name, reason)
        assert words in (reason or store.read_run(name, "ascend").op_called)


def test_lengths_are_read_as_each_op_means_them(folder):
    def edges(name):
        store, found = Store(folder / name), agreeing_cases(folder / name)
        return [store.read_inputs(case)["cu_seqlens_q"].tolist() for case in found]

    assert edges("drafts") == [[0, 3, 5], [0, 1, 4, 7]]
    assert edges("runner") == [[0, 12, 21]]
