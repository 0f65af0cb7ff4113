"""Follows another run of a model beside the golden one, and puts golden values in its place."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Mapping

import numpy as np

from npu_runner.core.tensors import Arrays
from npu_runner.signoff import rounding
from npu_runner.signoff.cases import Call, Calls, Place, is_float, sketch, widened
from npu_runner.signoff.choices import Choice
from npu_runner.store import Json

Spec = tuple[tuple[int, ...], bool]


class Observer:
    """A framework reports each call: `begin`, `inputs` if it sees them, and `outputs`.

    Those two take arrays by name, and return the golden arrays that must replace them.
    """

    sees_inputs = True

    def __init__(self, golden: Calls) -> None:
        self.golden, self.step = golden, 0
        self.origins: dict[tuple[int, str], Place] = {}  # of what was returned, by call and key
        self._counts: collections.Counter[tuple[str, int]] = collections.Counter()
        self._keys: dict[tuple[int, str], str] = {}  # the golden name of each that was reported
        self._met: set[Place] = set()  # the selections that had a counterpart
        self._choices: dict[int, list[tuple[Call, Json]]] = collections.defaultdict(list)  # by step
        made = [(call, about) for call in golden.calls for about in call.choices]
        for call, about in sorted(made, key=lambda pair: pair[1]["after"]):
            self._choices[call.step].append((call, about))

    def forces(self, call: Call, is_result: bool) -> bool:
        return True

    def see(self, place: Place, got: np.ndarray, blamed: Call, name: str) -> None:
        """`blamed` made `got`, calls it `name`, and should have made the value at `place`."""

    def replacement(self, value: np.ndarray) -> np.ndarray:
        return value

    def settle(
        self, owner: Call, about: Json, scores: np.ndarray, indices: np.ndarray
    ) -> np.ndarray | None:
        """The indices to go on with, if this selection is the counterpart of `about`."""
        return indices

    def begin(self, path: str, words: str = "") -> Call | None:
        """Calls of one path pair up by `words` first: a loop over a set has no fixed order."""
        self._counts[path, self.step] += 1
        if words:
            key = f"{path}({words})", self.step
            self._counts[key] += 1
            calls = (self.golden.find(path, self.step, nth) for nth in itertools.count())
            alike = [x for x in itertools.takewhile(bool, calls) if x and x.words == words]
            if len(alike) >= self._counts[key]:
                return alike[self._counts[key] - 1]
        return self.golden.find(path, self.step, self._counts[path, self.step] - 1)

    def inputs(
        self, call: Call, values: Arrays, origins: Mapping[str, Place] | None = None
    ) -> Arrays | None:
        """None if this is no counterpart of `call`: it gets other tokens, or in another order.

        `origins` has the places of the values that this observer gave out itself.
        """
        pairs = self._paired(values, call.inputs)
        if call.parent is None or not call.inputs or not values:
            return {}
        if not set(pairs.values()) & set(self._main(call)):
            return None
        fresh = {
            k: name for k, name in pairs.items() if (origins or {}).get(k) != call.inputs[name]
        }
        if any(_is_reordered(values[k], self.golden.value(*call.inputs[fresh[k]])) for k in fresh):
            return None
        self._keys |= {(call.order, key): name for key, name in pairs.items()}
        forced = {}
        for key, name in fresh.items():
            self.see(
                call.inputs[name], values[key], self.golden.calls[call.parent], call.passed(name)
            )
            if self.forces(call, False):
                forced[key] = self._given(call, key, call.inputs[name], values[key].shape)
        return forced

    def outputs(self, call: Call, values: Arrays) -> Arrays:
        places = {slot: (call.order, slot) for slot in call.outputs}
        pairs = self._paired(values, places)
        # What is left has the wrong shape, if it has a golden name or is all that there is.
        odd = {key: key for key in values if key in places and key not in {*pairs, *pairs.values()}}
        if not pairs and not odd:
            odd = dict(zip(values, call.outputs[:1]))
        forced = {}
        for key, slot in (pairs | odd).items():
            self._keys[call.order, key] = slot
            self.see(places[slot], values[key], call, slot)
            if self.forces(call, True):
                shape = (
                    values[key].shape if key in pairs else self.golden.value(*places[slot]).shape
                )
                forced[key] = self._given(call, key, places[slot], shape)
        return forced

    def has_gradient(self, call: Call, key: str) -> bool:
        name = self._keys.get((call.order, key))
        return name is not None and self.golden.spec(call.of_gradient(name)) is not None

    def gradient(self, call: Call, key: str, got: np.ndarray) -> np.ndarray | None:
        """For a key of `inputs` or `outputs`: the golden gradient that must replace `got`."""
        if not self.has_gradient(call, key):
            return None
        name = self._keys[call.order, key]
        place, is_result = call.of_gradient(name), name in call.outputs
        is_given = is_result and call.parent is None
        if not is_given:
            self.see(place, got, self.golden.calls[place[0]], place[1])
        if is_given or self.forces(call, is_result):
            return self.replacement(self.golden.value(*place)).reshape(got.shape)
        return None

    def parameter(self, path: str, name: str, gradient: np.ndarray) -> None:
        full = f"{path}.{name}".lstrip(".")
        if owner := self.golden.owners.get(full):
            slot, got = owner.of_parameter(full), sketch(gradient)
            if self.golden.spec((owner.order, slot)) == (got.shape, True):  # or its layout differs
                self.see((owner.order, slot), got, owner, slot)

    def choose(self, inside: Call, scores: np.ndarray, indices: np.ndarray) -> np.ndarray | None:
        """For k of each row's n scores, the largest best: other indices to go on with, or None."""
        fitting = [
            (owner, about)
            for owner, about in self._choices[inside.step]
            if inside.start <= owner.order <= inside.order
            and (about["rows"], about["n"], about["k"]) == (*scores.shape, indices.shape[1])
        ]
        met = [x for x in fitting if (x[0].order, x[1]["slot"]) in self._met]
        # The last may have been met by another of its shape, whose indices nothing uses.
        for owner, about in [x for x in fitting if x not in met] + met[-1:]:
            if (settled := self.settle(owner, about, scores, indices)) is not None:
                self._met.add((owner.order, about["slot"]))
                return None if settled is indices else settled
        return None

    def choice(self, owner: Call, about: Json) -> Choice:
        return Choice(about["slot"], self.golden.tensors(owner.order))

    def _given(self, call: Call, key: str, place: Place, shape: tuple[int, ...]) -> np.ndarray:
        self.origins[call.order, key] = place
        return self.replacement(self.golden.value(*place)).reshape(shape)

    def _main(self, call: Call) -> list[str]:
        """The arguments that carry the tokens: the first of floats, or else the first."""
        floats = [name for name, place in call.inputs.items() if self._spec(place)[1]]
        return [*floats[:1], *list(call.inputs)[:1]]

    def _spec(self, place: Place) -> Spec:
        spec = self.golden.spec(place)
        if spec is None:
            raise ValueError(f"the golden run lacks {place[1]}, so it is damaged; make it anew")
        return spec

    def _paired(self, values: Arrays, places: Mapping[str, Place]) -> dict[str, str]:
        """The golden name of each value that has one: its own, or else the next of its size."""
        specs = {name: self._spec(place) for name, place in places.items()}
        left = {name: (math.prod(shape), floats) for name, (shape, floats) in specs.items()}
        sizes = {key: (x.size, is_float(x)) for key, x in values.items()}
        pairs = {key: key for key in values if left.get(key) == sizes[key]}
        for key in values:
            fitting = (x for x in left if left[x] == sizes[key] and x not in pairs.values())
            if key not in pairs and (name := next(fitting, None)):
                pairs[key] = name
        return pairs


def _is_reordered(got: np.ndarray, expected: np.ndarray) -> bool:
    """As when tokens are sorted by expert in another way, or heads come before tokens.

    If that is a fault, the parent's later values show it.
    """
    if not is_float(got) or got.size < 64:
        return False
    got, expected = widened(got).reshape(1, -1), expected.reshape(1, -1)
    with np.errstate(all="ignore"):
        size = rounding.rms(expected)[0]
        if not rounding.rms(got - expected)[0] > size / 4:
            return False
        got, expected = np.sort(got), np.sort(expected)
        return bool((np.abs(got - expected) <= (np.abs(expected) + size) / 64).all())
