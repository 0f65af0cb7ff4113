"""How much of a recorded model the verdicts of one backend cover."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from lab.compare.rows import JUDGED, Row
from lab.output import cell
from npu_runner.core.coverage import Module
from npu_runner.ops.module import MODULE_OP


class Coverage:
    def __init__(self, modules: Sequence[Module], rows: Iterable[Row]) -> None:
        judged = [row for row in rows if row["verdict"] in JUDGED]
        cases = {row["case"] for row in judged}
        self.modules = modules
        self._by_path = {module.path: module for module in modules}
        self._replayed = {row["module"] for row in judged if row["op"] == MODULE_OP}
        self._left = {
            module.path: module.flops - sum(module.cases[x] for x in cases & module.cases.keys())
            for module in modules
            if not self.judged_at(module)
        }

    def judged_at(self, module: Module) -> str | None:
        """The module whose replay covers this one: itself, or the nearest that holds it."""
        for _ in self.modules:  # a damaged file may hold a circle
            if module.path in self._replayed and not module.idle_parameters:
                return module.path
            if module.idle_parameters or module.parent not in self._by_path:
                break
            module = self._by_path[module.parent or ""]
        return None

    def share(self, modules: Iterable[Module] | None = None) -> float:
        """Of the FLOPs of these modules' own ops; by default, of the whole model's."""
        modules = list(self.modules if modules is None else modules)
        left, total = sum(self._left.get(x.path, 0) for x in modules), sum(x.flops for x in modules)
        return 1 - left / total if total else 1.0

    def rest(self) -> Iterator[str]:
        """Sentences on what no verdict covers."""
        total, left = sum(x.flops for x in self.modules), collections.Counter[str]()
        idle = collections.defaultdict(list)
        for module in self.modules:
            left[module.type] += self._left.get(module.path, 0)
            if module.idle_parameters:
                idle[module.type].append(module)
        if shares := [f"{name} {percent(n / total)}" for name, n in left.most_common() if n]:
            yield f"Not covered, by module class: {', '.join(shares)}."
        parts = [
            f"{name} ({group[0].path}{f' and {len(group) - 1} more' if group[1:] else ''}, "
            f"{sum(x.idle_parameters for x in group):,} parameters)"
            for name, group in idle.items()
        ]
        if parts:
            yield f"Did not run on this input, so not covered: {', '.join(parts)}."


def percent(share: float) -> str:
    """Only all is 100%."""
    if 0.999 < share < 1:
        return "over 99.9%"
    return "under 0.01%" if 0 < share < 1e-4 else f"{cell(round(100.0 * share, 2))}%"
