"""Calling a reference again on other inputs, which is all that is known of a user's op."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from npu_runner.core.signature import Arguments
from npu_runner.core.tensors import Arrays

PAIRS = 8
_TINY = 2.0**-30
_LOWEST_DATA = -1e4  # a lower value that repeats is a mask's


@dataclasses.dataclass(frozen=True)
class Subject:
    """A reference, its tensors and its results on them. Floats are float64."""

    evaluate: Callable[[Arguments], Arrays]  # takes the arguments that differ from the case's
    inputs: Arrays
    constants: Mapping[str, float]  # those that are floats
    expected: Arrays
    # False where a wrong length or index could crash the device that the reference runs on
    varies_integers: bool = True

    @property
    def varied(self) -> Arrays:
        items = self.inputs.items()
        return {n: x for n, x in items if x.size and (is_float(x) or self.varies_integers)}

    @property
    def largest_result(self) -> int:
        return max(x.size for x in self.expected.values())

    def call(self, changed: Arguments) -> Arrays:
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return self.evaluate(changed)

    def attempt(self, changed: Arguments) -> Arrays | None:
        """None if the reference refuses these arguments, or gives results of another form."""
        try:
            results = self.call(changed)
        except Exception:
            return None
        return results if _form(results) == _form(self.expected) else None

    def pairs(
        self, steps: Mapping[str, float], seed: int = 0, least: Mapping[str, float] | None = None
    ) -> Iterator[list[tuple[Arrays, Arrays]]]:
        """Inputs that are moved at random by up to their relative `steps`, and their results.

        The two moves of a pair are opposite. Each element goes nearly all the way in some pair,
        and moves as if it were at least as large as its input's `least`.
        """
        rng = np.random.default_rng(seed)
        data = {name: as_data(self.inputs[name]) for name in steps}
        data |= {name: np.maximum(np.abs(data[name]), x) for name, x in (least or {}).items()}
        orders = rng.permuted(np.tile(np.arange(PAIRS), (256, 1)), axis=1)
        order_of = {name: rng.integers(0, 256, x.shape, np.uint8) for name, x in data.items()}
        for pair in range(PAIRS if steps else 0):
            moves = {}
            for name, x in data.items():
                share = (orders[:, pair][order_of[name]] + rng.random(x.shape)) / PAIRS
                moves[name] = x * share * _signs(rng, x.shape, steps[name])
            both = [
                {name: np.asarray(self.inputs[name] + sign * x) for name, x in moves.items()}
                for sign in (1, -1)
            ]
            yield [(self.inputs | moved, self.call(moved)) for moved in both]

    def is_smooth_in(self, name: str, may_jump: float) -> bool:
        """Whether whole numbers are amounts, as pixels are, and not compared or indexed with."""
        x = self.inputs[name]
        move = as_data(x) * _signs(np.random.default_rng(0), x.shape, _TINY)
        for sign in (1, -1):
            if (results := self.attempt({name: np.asarray(x + sign * move)})) is None:
                return False
            for key, wanted in self.expected.items():
                if differs(results[key], wanted, 2.0**-10).sum() > may_jump * wanted.size:
                    return False
        return True

    def spread(self, name: str) -> dict[str, int] | None:
        """How many elements of each result the first and last elements of this input reach."""
        poked = self.inputs[name].copy()
        poked.flat[[0, -1]] = 2 * magnitude(as_data(poked)).max() + 1
        if (results := self.attempt({name: poked})) is None:
            return None
        return {n: int(differs(results[n], x, 0.0).sum()) for n, x in self.expected.items()}


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind == "f"


def magnitude(array: np.ndarray) -> np.ndarray:
    """0 for a NaN or inf."""
    return np.where(np.isfinite(array), np.abs(array.astype(np.float64)), 0.0)


def gap(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Infinite where only `got` is a NaN, and 0 where `wanted` is one."""
    with np.errstate(invalid="ignore"):
        found = np.abs(np.subtract(got, wanted, dtype=np.float64))
    if np.isfinite(found).all():
        return found
    return np.where((got == wanted) | np.isnan(wanted), 0.0, np.fmin(found, np.inf))


def differs(got: np.ndarray, wanted: np.ndarray, rtol: float) -> np.ndarray:
    if not is_float(wanted):
        return got != wanted
    size = magnitude(wanted)
    return gap(got, wanted) > rtol * (size + size.sum() / max(size.size, 1))


def _form(results: Arrays) -> list[tuple[str, tuple[int, ...], bool]]:
    return [(name, x.shape, is_float(x)) for name, x in results.items()]


def _signs(rng: np.random.Generator, shape: tuple[int, ...], size: float) -> np.ndarray:
    return np.where(rng.integers(0, 2, shape, bool), size, -size)


def as_data(array: np.ndarray) -> np.ndarray:
    """As float64, with 0 for what only marks a place: NaN, inf, or a mask's -1e9."""
    data = np.where(np.isfinite(array), array.astype(np.float64), 0.0)
    if (lowest := data.min()) < 0.99 * _LOWEST_DATA and (marks := data == lowest).sum() > 1:
        data[marks] = 0.0
    return data
