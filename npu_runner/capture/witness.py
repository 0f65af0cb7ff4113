"""Watches a golden run, for what its modules compute and for the calls that `explain` knows."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Sequence

from torch import nn

from npu_runner.capture.calls import Recorded
from npu_runner.capture.recorder import Recorder, Site
from npu_runner.core import coverage
from npu_runner.store import Json, Store
from npu_runner.worker import require


class Witness(Recorder):
    """Modules' cases cover everything, so a call that it cannot store is no skipped call."""

    copies_weights = revises = False

    def __init__(
        self,
        store: Store,
        recording: str,
        model: nn.Module,
        is_too_large: Callable[[Sequence[int]], bool],
    ) -> None:
        self._is_too_large = is_too_large
        calls = coverage.calls_of(store, recording)
        shutil.rmtree(calls.root, ignore_errors=True)
        super().__init__(calls, "call", None, (), model)
        self.recording, self._golden_store = recording, store
        self.sketched: set[str] = set()  # the paths of modules

    def wants(self, site: Site) -> bool:
        return super().wants(site) and not self.rules[site.kind].holds_weights

    def _claim(self, site: Site, call: Recorded) -> tuple[str, dict[str, Json], Recorded]:
        call = self.rules[site.kind].tidy(call)
        shapes = (getattr(x, "shape", ()) for x in call.arguments.values())
        require(not any(map(self._is_too_large, shapes)), "it holds all pairs of tokens")
        self.sketched |= {site.module} if "sketched_rows" in call.source else set()
        return super()._claim(site, call)

    def _save_coverage(self, modules: Sequence[coverage.Module]) -> None:
        for module in (x for x in modules if not x.idle_parameters):
            module.cases, module.unchecked, module.unchecked_calls = {}, {}, 0
        coverage.write(self._golden_store, self.recording, modules)

    def _skip(self, op: str, module: str, reason: str) -> None:
        pass

    def _warn(self, message: str) -> None:
        pass
