"""What each module of a recorded model computed: STORE/NAME.coverage.json, one a recording."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from npu_runner.core import skipped
from npu_runner.store import Json, Store

SUFFIX = ".coverage.json"


@dataclasses.dataclass
class Module:
    """Its own ops, without those of its submodules, over all its calls."""

    path: str  # empty for what ran outside any module; the model itself has its class's name
    type: str
    parent: str | None = None
    layer: str | None = None  # such as "model.layers.3"
    flops: int = 0
    cases: dict[str, int] = dataclasses.field(default_factory=dict)  # the FLOPs that each holds
    # The convolutions, scans, selections and matmuls that no case holds: an op's name -> its kind
    unchecked: dict[str, str] = dataclasses.field(default_factory=dict)
    unchecked_calls: int = 0
    idle_parameters: int = 0  # all that it has, if it did not run

    @property
    def reason(self) -> str:
        kinds = ", ".join(dict.fromkeys(self.unchecked.values()))
        idle = "the input does not reach it, so " * bool(self.idle_parameters)
        return f"{idle}no case covers its {kinds} ({', '.join(self.unchecked)})"


def calls_of(store: Store, recording: str) -> Store:
    """A golden run's calls of the built-in ops, which only `explain` reads."""
    return Store(store.root / f"{recording}.ops")


def write(store: Store, recording: str, modules: Iterable[Module]) -> None:
    skipped.write_list(store, recording + SUFFIX, "modules", list(modules))


def read(store: Store, recording: str | None = None) -> dict[str, list[Module]]:
    """By recording, in the order in which the modules first returned."""
    return skipped.read_lists(store, recording, SUFFIX, "modules", "list of modules", _module)


def _module(entry: Json) -> Module:
    parent, layer = (x if x is None else str(x) for x in (entry["parent"], entry["layer"]))
    module = Module(str(entry["path"]), str(entry["type"]), parent, layer)
    module.cases = {name: int(flops) for name, flops in dict(entry["cases"]).items()}
    module.unchecked = {name: str(kind) for name, kind in dict(entry["unchecked"]).items()}
    for name in ("flops", "unchecked_calls", "idle_parameters"):
        setattr(module, name, int(entry[name]))
    if not 0 <= sum(module.cases.values()) <= module.flops < 1e30:
        raise ValueError("its FLOPs do not add up")
    return module
