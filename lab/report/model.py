"""A recorded model in a report: its modules as a tree, and its errors by layer as plots."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from lab.compare.coverage import percent
from lab.compare.layers import Layers, worst, worst_cell
from lab.compare.rows import Row
from npu_runner.core.coverage import Module

WIDTH, HEIGHT = 480, 150  # of a plot's frame
_MOST_TICKS, _DEEPEST = 8, 50


@dataclasses.dataclass
class Node:
    name: str  # its path below its parent
    module: Module
    cells: list[Row]  # for each backend: verdict, text, hint, and the case if it has one
    children: list["Node"]

    def modules(self) -> list[Module]:
        return [self.module, *(x for child in self.children for x in child.modules())]

    @property
    def failures_inside(self) -> int:
        return sum(x.fails + x.failures_inside for x in self.children)

    @property
    def departs(self) -> bool:
        return self.fails or bool(self.failures_inside)

    @property
    def fails(self) -> bool:
        return not all(cell["ok"] for cell in self.cells)


@dataclasses.dataclass
class Plot:
    """Values by layer, on a logarithmic axis."""

    title: str
    layers: Sequence[str]
    lines: Mapping[str, Mapping[str, float | None]]  # label -> layer -> value
    marked: Sequence[str] = ()  # layers in which a module departs
    limit: float | None = None

    def __post_init__(self) -> None:
        values = [x for line in self.lines.values() for x in line.values()] + [self.limit]
        powers = [math.log10(x) for x in values if x and 0 < x < math.inf] or [0]
        self._high = math.floor(max(powers)) + 1
        self._low = max(math.floor(min(powers)), self._high - _MOST_TICKS)

    def x(self, layer: str) -> float:
        return round(WIDTH * (self.layers.index(layer) + 0.5) / len(self.layers), 1)

    def y(self, value: float) -> float:
        """0 lies on the bottom edge, and a value that is not finite on the top."""
        power = math.log10(max(value, 10.0**self._low)) if value < math.inf else self._high
        return round(HEIGHT * (self._high - power) / (self._high - self._low), 1)

    def points(self, label: str) -> list[tuple[str, float | None, float, float]]:
        line = self.lines[label].items()
        return [(at, x, self.x(at), self.y(math.inf if x is None else x)) for at, x in line]

    def levels(self) -> list[tuple[str, float]]:
        return [(f"{10.0**n:g}", self.y(10.0**n)) for n in range(self._low, self._high + 1)]

    def ticks(self) -> list[tuple[str, float]]:
        chosen = self.layers[:: math.ceil(len(self.layers) / (2 * _MOST_TICKS))]
        return [(layer.rpartition(".")[2], self.x(layer)) for layer in chosen]


def trees(layers: Layers) -> Iterator[tuple[str, list[str], list[Node]]]:
    """Each recording's name, its backends, and its outermost modules."""
    for recording, backends in layers.recordings().items():
        if modules := (layers.modules or {}).get(recording):
            yield recording, list(backends), _Tree(layers, recording, modules).below(None)


class _Tree:
    def __init__(self, layers: Layers, recording: str, modules: Sequence[Module]) -> None:
        self._children, paths = collections.defaultdict(list), {x.path for x in modules}
        for module in modules:
            self._children[module.parent if module.parent in paths else None].append(module)
        self._backends = []
        for rows in layers.recordings()[recording].values():
            by_module = collections.defaultdict(list)
            for row in rows:
                by_module[row["module"] or ""].append(row)
            self._backends.append((layers.coverage(recording, rows), by_module))

    def below(self, parent: str | None, depth: int = 0) -> list[Node]:
        nodes = []
        for module in self._children.pop(parent, ()):
            children = self.below(module.path, depth + 1) if depth < _DEEPEST else []
            node = Node(module.path.removeprefix(f"{parent}."), module, [], children)
            node.cells += self._cells(module, node.modules())
            nodes.append(node)
        return nodes

    def _cells(self, module: Module, inside: Sequence[Module]) -> Iterator[Row]:
        for covered, by_module in self._backends:
            assert covered is not None
            rows, hint = by_module[module.path], module.reason if module.unchecked else ""
            cell = {"verdict": "unchecked", "ok": True, "case": None, "hint": hint}
            if rows:
                text, row = worst_cell(rows, covered.share([module])), worst(rows)
                cell |= {key: row[key] for key in ("ok", "case")}
                cell["verdict"] = row["verdict"] if "checked" not in text else "unchecked"
                if row["ok"] and (finest := max(x["resolution"] or 0 for x in rows)):
                    cell["hint"] = f"an error of {percent(finest)} would fail"
            elif module.idle_parameters:
                text = "did not run"
            elif holder := covered.judged_at(module):
                text, cell["verdict"] = f"judged at {holder}", "skipped"
            else:
                share = covered.share(inside) if any(x.flops for x in inside) else 0
                text = f"{percent(share)} checked" if share else "unchecked"
            yield cell | {"text": text}


def plots(layers: Layers) -> Iterator[Plot]:
    for backends in layers.recordings().values():
        for backend, rows in backends.items():
            by_layer = collections.defaultdict(list)
            for row in rows:
                is_numbered = (row["layer"] or "").rpartition(".")[2].isdecimal()
                if is_numbered and (row["ratio"] is not None or row["verdict"] == "mismatch"):
                    by_layer[row["layer"]].append(row)
            ratios = {layer: worst(own)["ratio"] for layer, own in by_layer.items()}
            marked = [x for x, own in by_layer.items() if worst(own)["verdict"] == "mismatch"]
            if len(ratios) > 1:
                title = f"{backend}: each layer's worst error over its allowance"
                yield Plot(title, list(ratios), {backend: ratios}, marked, 1.0)
            free = next((row["free"] for row in rows if row["free"]), None)
            if free and (names := list(free["port"]["layers"]))[1:]:
                lines = {backend: free["port"]["layers"]}
                if free["golden"]:
                    honest = {x: e for x, e in free["golden"]["layers"].items() if x in names}
                    lines[f"the golden model in {free['precision']}"] = honest
                title = f"{backend}: relative error after each layer, running freely"
                yield Plot(title, names, lines, [x for x in marked if x in names])
