"""A port's replay, in any framework: keeps its values, and writes them as runs for the lab."""

from __future__ import annotations

import collections
import json
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from npu_runner.core import room
from npu_runner.core.tensors import Arrays, dtype_name
from npu_runner.signoff import choices, rounding
from npu_runner.signoff.cases import (
    ALONE,
    EXPECTED,
    FACTS,
    OUT,
    ROTARY_BASE,
    ROUNDING,
    Call,
    Golden,
    Place,
    as_kept,
    is_float,
    widened,
)
from npu_runner.signoff.free import FreeRun
from npu_runner.signoff.observer import Observer
from npu_runner.signoff.rounding import FLOAT8, FREE, LAYER, LOOSE, OWN, PRECISIONS, UNITS
from npu_runner.store import UNASKED, Json, Run, check_name


class Replay(Observer):
    """`precision` is the port's dtype. Until `finish`, every case reads as unfinished."""

    golden: Golden

    def __init__(
        self,
        golden: Golden,
        name: str,
        precision: str,
        device: str = "",
        versions: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(golden)
        self.check(name, precision)
        self.name, self._own_precision = name, precision
        is_float8, precision = precision == FLOAT8, precision.replace(FLOAT8, "bfloat16")
        self.eight_bit = {call.order for call in golden.calls if is_float8}
        # Weights that were rounded before the golden run say nothing of a finer dtype.
        self.precision = max(precision, golden.about["weights"], key=UNITS.__getitem__)
        self._run: dict[str, Json] = {"device": device, "versions": dict(versions or {})}
        self._run["op_called"] = "replay"
        self._seen: dict[int, dict[str, tuple[Place, np.ndarray]]] = collections.defaultdict(dict)
        self._forced: set[Place] = set()
        self._finished: set[int] = set()
        self._has_gradients = self._has_wrong_shape = False
        self._orders: dict[int, np.ndarray] = {}
        self._probes: dict[int, list[dict[str, Json]]] = collections.defaultdict(list)
        self._flips: dict[Call, Json] = {}
        self.parameter_slack = 1.0  # on the allowance of parameters' gradients
        self.alone: dict[int, np.ndarray] = {}
        self._children = collections.defaultdict(list)
        for call in golden.calls:
            self._children[call.parent].append(call)
        size = 4 if precision == "float32" else 2
        room.require_disk("this replay", golden.store.root, golden.about["elements"] * size)
        for case in golden.cases:
            golden.store.mark_pending(case.name, name)

    @staticmethod
    def check(name: str, precision: str | None) -> None:
        if precision is not None and precision not in PRECISIONS:
            raise ValueError(f"the precision is {precision!r}; use {', '.join(PRECISIONS)}")
        if check_name(name, "backend") == "reference":
            raise ValueError("the name 'reference' is the lab's own; give the port another")

    @property
    def matched(self) -> int:
        return len(self._finished)

    def see(self, place: Place, got: np.ndarray, blamed: Call, name: str) -> None:
        expected = self.golden.value(*place)
        got = got.reshape(expected.shape) if got.size == expected.size else got
        self._has_wrong_shape |= got.size != expected.size
        is_handed_on = place != (blamed.order, name) and place in self._forced
        if not (is_handed_on and _is_rounded(got, expected)):
            self._seen[blamed.order][name] = place, as_kept(got)
        self._forced.add(place)
        self._has_gradients |= name.startswith("grad(")

    def outputs(self, call: Call, values: Arrays) -> Arrays:
        self._finished.add(call.order)
        forced = super().outputs(call, values)
        for key in forced if call.choices and self.golden.has_gradients else ():
            if not is_float(values[key]) and values[key].shape == forced[key].shape:
                self._orders[call.order] = choices.aligning(forced[key], values[key])
                flips = rounding.as_rows(np.sort(forced[key]) != np.sort(values[key])).any(axis=1)
                self._flips[call] = {"rows": len(flips), "at": np.flatnonzero(flips).tolist()}
        return forced

    def gradient(self, call: Call, key: str, got: np.ndarray) -> np.ndarray | None:
        """A router that lists its experts in another order gets their gradients in that order."""
        forced, order = super().gradient(call, key, got), self._orders.get(call.order)
        if forced is None or order is None or order.shape != forced.shape or OUT not in key:
            return forced
        return np.take_along_axis(forced, order, -1)

    def settle(
        self, owner: Call, about: Json, scores: np.ndarray, indices: np.ndarray
    ) -> np.ndarray | None:
        """Breaks near-ties as the golden run did. Any other choice stays, and shows further on."""
        choice = self.choice(owner, about)
        before = [x for x in self._children[owner.order] if x.order < about["after"]]
        slack = self._slack(choice, owner, before)
        accepted = choice.accepts(indices, slack, about["ordered"])
        return (
            np.where(accepted[:, None], choice.indices, indices) if accepted.mean() > 0.5 else None
        )

    def _slack(self, choice: choices.Choice, owner: Call, before: list[Call]) -> np.ndarray:
        reach = self._reach(owner, before)
        return choice.slack(self.precision, reach) * self._coarseness(owner, reach)

    def fail(self, call: Call | None, reason: str) -> None:
        """The port stopped in `call`. What had finished is judged; the rest stays pending."""
        call = call or self.golden.roots[self.step]
        for done in sorted(self._finished):
            self._write(self.golden.calls[done], {})
        run = Run(self.name, "failed", reason, **self._run)
        self.golden.store.write_run(self.golden.cases[call.order], run)

    def finish(self, free: FreeRun | None = None, problem: str | None = None) -> None:
        """`problem` is why the free run stopped. It fails the model, unless a shape is wrong."""
        golden = self.golden
        self._finished |= {root.order for root in golden.roots}  # without results, a root fails
        # A call whose results are all left out of the golden run has nothing to be held to.
        self._finished -= {
            x.order for x in golden.calls if not (x.outputs or x.order in self._seen)
        }
        for order in [order for order in self._seen if order not in self._finished]:
            stray, label = self._seen.pop(order), golden.calls[order].path
            self._seen[self._judged_at(order).order] |= {
                f"{label}:{k}": x for k, x in stray.items()
            }
        self._place_probes()
        for call in golden.calls:
            if call.order in self._finished:
                is_root = free is not None and call.parent is None
                self._write(call, {"free": self._free(call.step, free)} if is_root else {})
                continue
            parent = golden.cases[self._judged_at(call.order).order].source["module"]
            why = "the port has no such call" if call.outputs else "its results are not stored"
            reason = f"{why}, so it is judged as a part of {parent}"
            details = {UNASKED: True, "judged_at": parent}
            run = Run(self.name, "unsupported", reason, details=details, **self._run)
            golden.store.write_run(golden.cases[call.order], run)
        if problem and not self._has_wrong_shape:
            golden.store.write_run(golden.cases[-1], Run(self.name, "failed", problem, **self._run))

    def _place_probes(self) -> None:
        """Each goes to the first of its places that the port had, past which it changes nothing."""
        calls = self.golden.calls
        has_tables = all(self._is_forced(x) for x in calls if x.is_table)
        for reader, probe in ((call, x) for call in calls for x in call.probes):
            had = (x for x in probe["places"] if x[1] in self._seen.get(x[0], ()))
            order, slot, key = next(had, (self._judged_at(reader.order).order, None, None))
            is_lost = not slot and probe["is_faint"] and self.precision == "bfloat16"
            if (key or is_lost) and not (has_tables and probe["name"] == ROTARY_BASE):
                about = {name: probe[name] for name in ("name", "is_clearest")}
                self._probes[order].append(about | {"slot": slot, "direction": key})

    def _judged_at(self, order: int) -> Call:
        call = self.golden.calls[order]
        while call.order not in self._finished and call.parent is not None:
            call = self.golden.calls[call.parent]
        return call

    def _free(self, step: int, free: FreeRun | None) -> dict[str, Json]:
        theirs = self.golden.about["free"].get(self._own_precision)
        port = free and free.figures[step]
        return {"precision": self._own_precision, "port": port, "golden": theirs and theirs[step]}

    def _write(self, call: Call, details: dict[str, Json]) -> None:
        golden, outputs = self.golden, {}
        for name, (place, got) in self._seen.pop(call.order, {}).items():
            outputs[name] = got
            if place != (call.order, name):  # the lab judges a run by its own case, which lacks it
                tensors = golden.tensors(place[0])
                kept = (x for x in (EXPECTED, ROUNDING) if x + place[1] in tensors)
                outputs |= {x + name: tensors[x + place[1]] for x in kept}
        outputs |= {ALONE: self.alone.pop(call.order)} if call.order in self.alone else {}
        reach = self._reach(call, self._children[call.order])
        unsettled = list(self._unsettled(call, reach))
        for i, (owner, about) in enumerate(unsettled):
            choice, tensors = self.choice(owner, about), golden.tensors(owner.order)
            for prefix in (choices.INDICES, choices.CANDIDATES, choices.SCORES):
                outputs[f"{prefix}{i}"] = tensors[prefix + about["slot"]]
            outputs[f"{choices.SLACK}{i}"] = self._slack(choice, owner, self._children[owner.order])
        if unsettled and reach == FREE:
            reach = LOOSE
        made = self._choices[call.step]
        inside = (x for owner, x in made if call.start <= owner.order <= call.order)
        facts = {
            "precision": self.precision,
            "reach": reach,
            "gradient_reach": self._gradient_reach(call, reach),
            "gradient_flips": [x for at, x in self._flips.items() if self._leaks(at, call)],
            "coarseness": self._coarseness(call, reach),
            "parameter_slack": self.parameter_slack,
            "probes": self._probes[call.order],
            "unsettled": len(unsettled),
            "has_gradients": self._has_gradients,
            "chosen_rows": sorted({about["rows"] for about in inside}),
        }
        outputs[FACTS] = np.frombuffer(json.dumps(facts).encode(), np.uint8)
        notes = []
        if facts["coarseness"] != 1:
            notes = [f"judged as {FLOAT8}"]
        elif self.precision != self._own_precision:
            notes = [f"judged as {self.precision}, in which the golden model's weights were"]
        run = Run(self.name, "ok", notes=notes, details=details, **self._run)
        golden.store.write_run(golden.cases[call.order], run, outputs)

    def _all_forced(self, places: Iterable[Place]) -> bool:
        return all(place in self._forced for place in places if self.golden.spec(place))

    def _is_forced(self, call: Call) -> bool:
        places = ((call.order, slot) for slot in call.outputs)
        has_run = call.order in self._finished or not call.outputs
        return has_run and self._forced.issuperset(places)

    def _layers(self, call: Call, until: int) -> list[Call]:
        """The last layer before this call, and those inside it."""
        calls = self.golden.calls
        earlier = (
            calls[i] for i in range(call.start - 1, self.golden.roots[call.step].start - 1, -1)
        )
        last = next((x for x in earlier if x.is_layer), None)
        return [x for x in (last, *calls[call.start : until]) if x and x.is_layer]

    def _reach(self, call: Call, children: list[Call]) -> str:
        # A table's results come from positions, and so carry no error of an earlier module.
        made = (x for x in call.inputs.values() if not self._is_tables(x))
        is_given = self._forced.issuperset(x for x in made if self._spec(x)[1])
        are_forced = (self._is_forced(x) or self._is_tables((x.order, OUT)) for x in children)
        if is_given and all(are_forced):
            return OWN
        layers = self._layers(call, children[-1].order + 1 if children else call.start)
        results = ((x.order, slot) for x in layers for slot in x.outputs[:1])
        return LAYER if self._forced.issuperset(results) else FREE

    def _leaks(self, inner: Call, call: Call) -> bool:
        """Whether the gradient that `inner` gives reaches the slots of `call` unreplaced."""
        while inner is not call and inner.parent is not None:
            if self._all_forced(map(inner.of_gradient, inner.inputs)):
                return False
            inner = self.golden.calls[inner.parent]
            if inner is call:
                return True
        return False

    def _coarseness(self, call: Call, reach: str) -> float:
        """How many times an 8-bit module widens the allowance of the calls that it reaches."""
        is_reached = call.order in self.eight_bit or (reach != OWN and self.eight_bit)
        return rounding.FLOAT8_UNIT / UNITS[self.precision] if is_reached else 1.0

    def _is_tables(self, place: Place) -> bool:
        call = self.golden.calls[place[0]]
        if not (call.is_table and call.outputs) or self.precision == "float32":
            return False
        own = self._spec((call.order, call.outputs[0]))
        return own not in map(self._spec, call.inputs.values())  # or it rotates the tokens itself

    def _gradient_reach(self, call: Call, reach: str) -> str:
        if not self.golden.has_gradients:
            return reach
        places = [call.of_gradient(key) for key in call.outputs if call.parent is not None]
        places += [x.of_gradient(key) for x in self._children[call.order] for key in x.inputs]
        if reach == OWN and self._all_forced(places):
            return OWN
        layers = (x.of_gradient(k) for x in self.golden.calls if x.is_layer for k in x.outputs[:1])
        least = LAYER if self._all_forced(layers) else FREE
        return max(reach, least, key=rounding.REACHES.index)

    def _unsettled(self, call: Call, reach: str) -> Iterator[tuple[Call, dict[str, Json]]]:
        """The selections whose near-ties the port broke in its own way, and that reach `call`."""
        for owner, about in self._choices[call.step]:
            if (owner.order, about["slot"]) in self._met or about["after"] > call.order:
                continue
            closer = owner  # whose golden results end what a flip changes
            while not self._is_forced(closer) and closer.parent is not None:
                closer = self.golden.calls[closer.parent]
            if call is owner or (reach != OWN and closer.start <= call.order <= closer.order):
                yield owner, about


def _is_rounded(got: np.ndarray, expected: np.ndarray) -> bool:
    if got.shape != expected.shape or not is_float(got):
        return np.array_equal(got, expected)
    unit = UNITS.get(dtype_name(got), 0.0) * (got.itemsize == 2)
    with np.errstate(all="ignore"):
        return bool((np.abs(widened(got) - expected) <= unit * (np.abs(expected) + 2**-14)).all())
