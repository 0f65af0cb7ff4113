"""Sparse attention on the stand-ins: the runner's calls, and recordings of Ascend's ops."""

from pathlib import Path

from npu_runner.store import Store
from tests.lab.option_cases import sparse_recipe
from tests.lab.test_ops import rows_of
from tests.lab.workbench import store_of
from tests.npu_runner.ascend.test_indexer import SCRIPT
from tests.npu_runner.ascend.workloads import SOCS
from tests.npu_runner.capture.test_record import agreeing_cases

SEEDS = 20
REFUSED = ("8-bit", "sinks", "dlse")


def test_the_runners_calls_pass_and_are_read_back(on_standins, tmp_path):
    jobs = [{"soc": SOCS["910B"], "script": Path(__file__).with_name("recorded_shared_kv.py")}]
    for first, chip in enumerate(("910B", "950")):
        folders = {x: str(tmp_path / f"{x}-{chip}") for x in ("given", "recorded")}
        seeds = range(first * SEEDS, (first + 1) * SEEDS)
        store_of(Path(folders["given"]), *map(sparse_recipe, seeds))
        (tmp_path / f"{chip}.py").write_text(SCRIPT.format(**folders))
        jobs.append({"soc": SOCS[chip], "script": tmp_path / f"{chip}.py"})
    on_standins(jobs, RECORDED_FOLDER=str(tmp_path / "v4"))
    for chip in ("910B", "950"):
        rows = rows_of(Store(tmp_path / f"given-{chip}"), "ascend").values()
        for row in (row for row in rows if not row["ok"]):
            is_refused = row["verdict"] == "unsupported"
            assert is_refused and any(x in row["reason"] for x in REFUSED), row
        called = sum(row["ok"] and "npu_sparse_flash" in row["op_called"] for row in rows)
        recorded = [
            x for x in agreeing_cases(tmp_path / f"recorded-{chip}") if "indices" in x.tensors
        ]
        assert len(recorded) == called >= 5
    widths = [case.tensors["indices"]["shape"][-1] for case in agreeing_cases(tmp_path / "v4")]
    assert widths == [8, 8 + 5, 8 + 45 // 16]
