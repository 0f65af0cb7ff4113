"""The host's end of the taps: finds each value's call in the golden run, and reports it."""

import collections
import difflib
import functools
import math
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lab.ports.on_host import Arrays
from npu_runner.signoff.cases import Call, Golden, is_float, widened
from npu_runner.signoff.free import FreeRun
from npu_runner.signoff.names import Names
from npu_runner.signoff.observer import Observer
from npu_runner.signoff.session import Replay

_SAMPLED = 256  # elements that tell a tap's runs apart


class Refused(ValueError):
    """The port does not fit the golden run, so nothing was judged."""


class Site(NamedTuple):
    """A tap in the program. `path` is the port's, with {} for each number that it runs through."""

    path: str
    is_input: bool
    is_parameter: bool = False
    level: int | None = None  # of a Flax module: how many others of its path are running
    is_transposed: bool = False  # a Flax kernel, whose inputs come first


class _Run(NamedTuple):
    """One run of a tap, in the pass that was judged."""

    sample: np.ndarray
    calls: list[Call]
    forced: set[str]
    site: Site


def _on_a_callback(method: Callable[..., tuple[Arrays, int]]) -> Callable[..., tuple[Arrays, int]]:
    """JAX may run several at once, and would bury an exception. It is kept for `check`."""

    @functools.wraps(method)
    def guarded(self: "Reporter", site: Site, keys: Any, arrays: Arrays, numbers: Any) -> Any:
        with self.lock:
            try:
                return method(self, site, dict(zip(keys, arrays, strict=True)), numbers)
            except Exception as error:
                self.error = self.error or error
                return arrays, -1

    return guarded


class Reporter:
    def __init__(self, golden: Golden, names: Names) -> None:
        self._golden, self._names, self.lock = golden, names, threading.Lock()
        self._paths = list(dict.fromkeys(call.path for call in golden.calls))
        # A scan over layers gives Flax one module for them all, whose path has no number.
        patterns = (re.sub(r"(?<![^.])\d+(?![^.])", "{}", path) for path in self._paths)
        self._scanned = {_without_numbers(x): x for x in patterns if "{}" in x}
        self._patterns = functools.cache(self._find_patterns)  # every callback asks
        # The calls of a module that differ in their text arguments may come in any order, as Gemma
        # 4's rotary embedding does for each layer type. A tap sees no such argument.
        by_path = collections.defaultdict[tuple[object, ...], list[Call]](list)
        for call in golden.calls:
            by_path[call.path, call.step].append(call)
        self._kinds = {k: x for k, x in by_path.items() if len({call.words for call in x}) > 1}
        self.error: Exception | None = None
        self.traced: set[Site] = set()
        self.ran: set[Site] = set()
        self.dtypes = collections.Counter[str]()
        self._reached: set[Site] = set()  # by the backward pass
        self._runs: list[_Run] = []
        self._runs_of = collections.defaultdict[tuple[Site, tuple[int, ...]], list[int]](list)

    def begin(self, observer: Observer, step: int) -> None:
        self.observer, observer.step = observer, step
        self._turns = collections.Counter[Site]()
        self._open: dict[tuple[str, ...], list[Call]] = {}  # calls whose inputs were reported

    def check(self) -> None:
        if self.error:
            raise self.error

    def known_paths(self) -> list[str]:
        return [*self._paths, *self._scanned]

    # While the program is traced.

    def named_site(self, path: str, indices: int, is_input: bool) -> Site:
        if indices not in (0, path.count("{}")):
            raise Refused(f"lab.tap({path!r}) got {indices} indices; give one for each {{}}")
        patterns = self._names.golden(path)
        is_module = all(_matching(x, self._paths) for x in patterns)
        is_parameter = not is_module and all(
            _matching(x, self._golden.owners)
            or (x.endswith((".weight", ".bias")) and not self._golden.has_gradients)
            for x in patterns
        )
        if not (is_module or is_parameter) or "" in patterns:
            close = difflib.get_close_matches(path.replace("{}", "0"), self._paths, cutoff=0)
            raise Refused(
                f"lab.tap({path!r}) names no module that ran in the golden model; its paths are "
                f"like {', '.join(filter(None, close))}. The model's own result is what you return"
            )
        if is_parameter and indices != path.count("{}"):
            raise Refused(f"lab.tap({path!r}) names parameters, so it needs an index for each {{}}")
        self.traced.add(site := Site(path, is_input, is_parameter))
        return site

    def module_sites(self, path: str, level: int) -> list[Site]:
        """For the argument and the result of a Flax module, if the golden model has its like."""
        sites = [Site(path, is_input, level=level) for is_input in (True, False)]
        self.traced.update(sites)
        return sites if self._patterns(sites[0]) else []

    # While it runs.

    @_on_a_callback
    def forward(self, site: Site, values: dict[str, np.ndarray], index: list[int]) -> Any:
        self.ran.add(site)
        self.dtypes.update(x.dtype.name for x in values.values() if is_float(x))
        is_free, forced = isinstance(self.observer, FreeRun), {}
        calls = [] if is_free and site.is_input else self._calls(site, values, index)
        if calls and site.is_input:
            inputs = {f"in.{key}": x for key, x in values.items()}
            answers = [self.observer.inputs(call, inputs) for call in calls]
            if None in answers and site.level is None:
                raise Refused(
                    f"lab.tap({site.path!r}, input=True) got an array of another size or order "
                    "than that module's first argument"
                )
            if None in answers:
                self._open[tuple(call.path for call in calls)] = calls = []
            forced = {key.removeprefix("in."): x for key, x in (answers[0] or {}).items()}
        elif calls:
            parts = [self.observer.outputs(*pair) for pair in self._split(calls, values)]
            forced = {key: _joined([x[key] for x in parts]) for key in parts[0] if all(parts)}
        forced = {key: x for key, x in forced.items() if x.shape == values[key].shape}
        if not is_free and self._golden.has_gradients:
            self._runs_of[site, tuple(index)].append(len(self._runs))
            self._runs.append(_Run(_sample(values), calls, set(forced), site))
        return list((values | forced).values()), 0

    @_on_a_callback
    def again(self, site: Site, values: dict[str, np.ndarray], index: list[int]) -> Any:
        """The forward pass of the gradients. `remat` repeats it in any order, so a tap's runs are
        told apart by their values. The number that it returns names the run for `backward`."""
        sample = _sample(values)
        ticket = min(
            self._runs_of[site, tuple(index)],
            key=lambda x: np.abs(self._runs[x].sample - sample).sum(),
        )
        _, calls, forced, _ = self._runs[ticket]
        for key in forced:
            owners = calls[:1] if site.is_input else calls
            name = f"in.{key}" if site.is_input else key
            parts = [self._golden.value(*self.observer.origins[x.order, name]) for x in owners]
            values[key] = _joined(parts).reshape(values[key].shape)
        return list(values.values()), ticket

    @_on_a_callback
    def backward(self, site: Site, cotangents: dict[str, np.ndarray], numbers: list[int]) -> Any:
        assert isinstance(self.observer, Replay)
        self._reached.add(site)
        if site.is_parameter and site.level is not None:
            self._flax_parameter(site, self._runs[numbers[0]].calls, *cotangents.values())
        elif site.is_parameter:
            for path in self._names.golden(site.path.format(*numbers))[:1]:
                self.observer.parameter("", path, *cotangents.values())
        elif len(calls := self._runs[numbers[0]].calls) == 1:  # a fused module has no such gradient
            for key, got in cotangents.items():
                name = f"in.{key}" if site.is_input else key
                forced = self.observer.gradient(calls[0], name, got)
                cotangents[key] = got if forced is None else forced
        return list(cotangents.values()), 0

    def report_cut(self) -> None:
        """The last result that the backward pass did not reach has a gradient of 0."""
        for _, calls, forced, site in reversed(self._runs):
            is_missed = site not in self._reached and len(calls) == 1 and not site.is_input
            if keys := [x for x in forced if is_missed and self.observer.has_gradient(calls[0], x)]:
                shape = self._golden.value(*self.observer.origins[calls[0].order, keys[0]]).shape
                self.observer.gradient(calls[0], keys[0], np.zeros(shape, np.float32))
                return

    def _flax_parameter(self, site: Site, calls: list[Call], gradient: np.ndarray) -> None:
        """A module that runs twice is left out, since the golden gradient is the sum."""
        if not calls or any(self._golden.find(call.path, 0, 1) for call in calls):
            return
        widths = [self._shape(call)[-1] for call in calls]
        if site.is_transposed:
            if gradient.size % sum(widths):
                return
            gradient = gradient.reshape(-1, sum(widths)).T
        elif site.path == "bias":
            gradient = gradient.ravel()
        parts = np.split(gradient, np.cumsum(widths)[:-1])
        for call, part in zip(calls, parts, strict=True):
            is_input_first = self._golden.cases[call.order].source["class"] == "Conv1D"  # GPT-2's
            self.observer.parameter(call.path, site.path, part.T if is_input_first else part)

    def _find_patterns(self, site: Site) -> list[str]:
        """The golden paths of a site: several if it is fused, and none if it has no counterpart."""
        patterns = self._names.golden(site.path)
        if site.level is None or all(_matching(x, self._paths) for x in patterns):
            return patterns
        scanned = [self._scanned.get(x) for x in patterns]
        return [] if None in scanned else [x for x in scanned if x]

    def _holds_layers(self, site: Site) -> bool:
        """Whether a Flax module is a transform's wrapper, or a list of numbered modules."""
        inner = site._replace(level=(site.level or 0) + 1)
        is_list = {f"{site.path}.0", f"{site.path}.{{}}"} & {x.path for x in self.traced}
        is_known = all(x in self._paths for x in self._names.golden(site.path))
        return inner in self.traced or (bool(is_list) and not is_known)

    def _calls(self, site: Site, values: dict[str, np.ndarray], index: list[int]) -> list[Call]:
        if site.level is not None and self._holds_layers(site):
            return []
        patterns, step = self._patterns(site), self.observer.step
        if patterns and "{}" in patterns[0] and not index:
            in_order = (call.path for call in self._golden.calls if call.step == step)
            found, turn = _matching(patterns[0], in_order), self._turns[site]
            index = found[turn] if turn < len(found) else [turn] * patterns[0].count("{}")
            self._turns[site] += 1
        paths = tuple(pattern.format(*index) for pattern in patterns)
        kinds = self._kinds.get((*paths, step), [])
        if kinds and site.is_input:  # only its result can tell which of them this is
            return []
        if not site.is_input and paths in self._open:
            calls = self._open.pop(paths)
        else:
            words = min(kinds, key=lambda x: self._distance(x, values)).words if kinds else ""
            calls = [call for path in paths if (call := self.observer.begin(path, words))]
            if len(calls) < len(paths) and site.level is None:
                raise Refused(
                    f"lab.tap({site.path!r}) ran for {paths[0]} more often than the golden model "
                    "calls that; in a loop, write the layer's number as {} and give its index"
                )
            calls = calls if len(calls) == len(paths) else []
        if site.is_input:
            self._open[paths] = calls
        elif site.level is not None and calls:  # a module of that name may be another thing
            size = sum(math.prod(self._shape(call)) for call in calls)
            return calls if size in [x.size for x in values.values()] else []
        return calls

    def _split(self, calls: list[Call], values: dict[str, np.ndarray]) -> list[tuple[Call, Any]]:
        """A fused module's first result, cut along its last axis."""
        if len(calls) == 1:
            return [(calls[0], values)]
        key, ends = next(iter(values)), np.cumsum([self._shape(call)[-1] for call in calls])
        parts = np.split(values[key], ends[:-1], axis=-1)
        return [(call, {key: part}) for call, part in zip(calls, parts, strict=True)]

    def _distance(self, call: Call, values: dict[str, np.ndarray]) -> float:
        """The largest gap between a tap's arrays and a golden call's results."""
        results = (self._golden.value(call.order, slot) for slot in call.outputs)
        pairs = [(a, b) for a, b in zip(values.values(), results, strict=False) if a.size == b.size]
        gaps = (np.abs(a.astype(float).ravel() - b.astype(float).ravel()) for a, b in pairs)
        return max((np.fmax.reduce(gap, initial=0) for gap in gaps), default=math.inf)

    def _shape(self, call: Call) -> tuple[int, ...]:
        spec = self._golden.spec((call.order, call.outputs[0])) if call.outputs else None
        return spec[0] if spec else (0,)


def _matching(pattern: str, paths: Any) -> list[list[int]]:
    """For each of the paths that fits the pattern, the numbers in place of its {}."""
    fits = re.compile(re.escape(pattern).replace(r"\{\}", r"(\d+)")).fullmatch
    return [list(map(int, found.groups())) for path in paths if (found := fits(path))]


def _without_numbers(pattern: str) -> str:
    return ".".join(part for part in pattern.split(".") if part != "{}")


def _joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate(parts, axis=-1) if parts[1:] else parts[0]


def _sample(values: dict[str, np.ndarray]) -> np.ndarray:
    parts = [widened(x.ravel()[:: x.size // _SAMPLED + 1]) for x in values.values()]
    return np.nan_to_num(np.concatenate([[0.0], *parts]), posinf=0, neginf=0)
