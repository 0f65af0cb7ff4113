"""The indexer on the stand-ins: the runner's calls, and a recording of them."""

from npu_runner.store import Store
from tests.lab.test_indexer import made
from tests.lab.test_ops import rows_of
from tests.lab.workbench import store_of
from tests.npu_runner.ascend.workloads import SOCS
from tests.npu_runner.capture.test_record import agreeing_cases

# Each case's changes, and part of why it is refused
RUNS = {
    "a-short": ({"Skv": 36, "layout": "BNSD"}, ""),
    "b-paged": ({"layout": "TND", "layout_kv": "PA_BNBD", "causal": False}, ""),
    "compressed": ({"ratio": 4}, "ratio"),
    "offset": ({"q_offset": 3}, "last query"),
}
SCRIPT = """
import npu_runner.cli
with npu_runner.record({recorded!r}):
    npu_runner.cli.main(["--store", {given!r}, "--backend", "ascend", "--repeats", "0"])
"""


def test_the_runners_calls_pass_and_are_read_back(on_standins, tmp_path):
    store_of(tmp_path / "given", *(made(name, **changes) for name, (changes, _) in RUNS.items()))
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.format(**{x: str(tmp_path / x) for x in ("given", "recorded")}))
    on_standins([{"soc": SOCS["910B"], "script": script}])
    rows = rows_of(Store(tmp_path / "given"), "ascend")
    for name, (_, words) in RUNS.items():
        assert rows[name]["verdict"] == ("unsupported" if words else "pass"), rows[name]["reason"]
        assert words in rows[name]["reason"]
    layouts = [case.params["layout_kv"] for case in agreeing_cases(tmp_path / "recorded")]
    assert layouts == ["TND", "PA_BBND"]
