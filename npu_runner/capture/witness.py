"""Watches a golden run, for what its modules compute and for the calls that `explain` knows."""

from __future__ import annotations

import shutil
from collections.abc import Sequence

from torch import nn

from npu_runner.capture.calls import Recorded
from npu_runner.capture.recorder import Recorder, Site
from npu_runner.core import coverage
from npu_runner.store import Json, Store

MOST_COPIED = 2**28  # bytes of a model, up to which calls that hold its weights are stored


class Witness(Recorder):
    """Modules' cases cover everything, so a call that it cannot store is no skipped call."""

    def __init__(self, store: Store, recording: str, model: nn.Module) -> None:
        calls = coverage.calls_of(store, recording)
        shutil.rmtree(calls.root, ignore_errors=True)
        super().__init__(calls, "call", None, (), model)
        self.recording, self._golden_store = recording, store
        self._is_small = sum(x.nbytes for x in model.parameters()) <= MOST_COPIED

    def wants(self, site: Site) -> bool:
        return super().wants(site) and (self._is_small or not self.rules[site.kind].holds_weights)

    def _claim(self, site: Site, call: Recorded) -> tuple[str, dict[str, Json], Recorded]:
        return super()._claim(site, self.rules[site.kind].tidy(call))

    def _save_coverage(self, modules: Sequence[coverage.Module]) -> None:
        for module in modules:
            module.cases, module.unchecked, module.unchecked_calls = {}, {}, 0
        coverage.write(self._golden_store, self.recording, modules)

    def _skip(self, op: str, module: str, reason: str) -> None:
        pass

    def _warn(self, message: str) -> None:
        pass
