"""The golden run's paths for the modules of a port that names them otherwise."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Union

NameMap = Mapping[str, Union[str, Sequence[str], None]]


class Names:
    """Each key is one or more whole parts of a port's path, and its value replaces it.

    A list names the modules whose results a fused one joins along the last axis. None leaves a
    module, and all in it, to be judged at its parent. `*` stands for a part, and keeps it.
    """

    def __init__(self, mapping: NameMap | None = None) -> None:
        if not isinstance(mapping or {}, Mapping):
            raise ValueError("names must map the port's names to the golden model's")
        self._rules: list[tuple[str, re.Pattern[str], list[str]]] = []
        for key, value in (mapping or {}).items():
            targets = [value] if isinstance(value, str) else [] if value is None else value
            if not (
                isinstance(key, str)
                and isinstance(targets, (list, tuple))
                and all(isinstance(x, str) and x.count("*") <= key.count("*") for x in targets)
            ):
                raise ValueError(
                    f"names maps {key!r} to {value!r}; map a name of the port's to the golden "
                    "model's, to a list of those that it fuses, or to None"
                )
            pattern = re.escape(key).replace(r"\*", "([^.]+)")
            self._rules.append((key, re.compile(rf"{pattern}(?:\.|$)"), list(targets)))
        self._rules.sort(key=lambda rule: -rule[0].count("."))

    def golden(self, path: str) -> list[str]:
        if not path:
            return [""]
        for _, pattern, targets in self._rules:
            if found := pattern.match(path):
                heads = [x.replace("*", "{}").format(*found.groups()) for x in targets]
                rest = path[found.end() :]
                break
        else:
            head, _, rest = path.partition(".")
            heads = [head]
        return [".".join(filter(None, [x, tail])) for x in heads for tail in self.golden(rest)]

    def check(self, port: Iterable[str], golden: Iterable[str]) -> None:
        """ValueError for an entry that leads from no module of the port to one of the run's."""
        paths, known = list(port), set(golden)
        for key, pattern, targets in self._rules:
            met = [path for path in paths if re.search(rf"(?:^|\.){pattern.pattern}", path)]
            if not met:
                raise ValueError(
                    f"names has the key {key!r}, which is in no path of the port's; keys are the "
                    "port's names, and values the golden model's"
                )
            if targets and not any(known.issuperset(self.golden(path) or [None]) for path in met):
                raise ValueError(
                    f"names maps {met[0]} to {', '.join(self.golden(met[0]))}, which the golden "
                    "run does not have"
                )
