"""Every op's samples on the ascend backend, over the stand-ins."""

import pytest

from tests.lab.test_ops import SAMPLES, made, rows_of
from tests.lab.workbench import store_of
from tests.npu_runner.ascend.workloads import SOCS, argv


@pytest.mark.slow
def test_each_sample_passes_or_is_refused(on_standins, tmp_path):
    stores = {soc: store_of(tmp_path / chip, *map(made, SAMPLES)) for chip, soc in SOCS.items()}
    on_standins([{"soc": soc, "argv": argv(store)} for soc, store in stores.items()])
    for store in stores.values():
        rows = rows_of(store, "ascend").values()
        assert [x["reason"] for x in rows if x["verdict"] not in ("pass", "unsupported")] == []
        assert sum(row["ok"] for row in rows) > len(rows) / 2
