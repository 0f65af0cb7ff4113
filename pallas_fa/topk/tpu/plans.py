"""Which method runs, on blocks of how many rows. It affects speed only."""

import dataclasses
import functools
import importlib.resources
import itertools
import json
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.topk.keys import Pair
from pallas_fa.topk.tpu import methods
from pallas_fa.topk.tpu.tiles import LANES, SUBLANES, iota

# Estimated v4 cycles of each plan on a grid of shapes; `python -m experiments topk_plans`.
ESTIMATES = "estimates.json"
# Later chips' cycles over v4's, on a coarser grid; `python -m experiments topk_chips`.
FACTORS = "factors.json"
TRANSPOSED = "masked-transposed"
NAMES = ("masked", TRANSPOSED, "lifted", "rank")
# More rows hide the latency of cross-lane reductions, but multiply the code and the spills. So a
# block doubles (or, transposed, grows fourfold) only while width times k is small.
_SMALL_WORK = 2048


@dataclasses.dataclass(frozen=True)
class Plan:
    name: str
    rows: int  # of a block

    @property
    def axis(self) -> int:
        """The axis along which `select` wants a row to lie."""
        return 0 if self.name == TRANSPOSED else 1

    def orient(self, x: jax.Array) -> jax.Array:
        """From [rows, width] to what `select` takes."""
        if self.axis == 1:
            return x
        if SUBLANES < x.shape[1] <= LANES and len(x) == LANES:
            # The compiler balances the two XLUs' totals, so after a lone transposition on one it
            # queues both results on the other. A second transposition, of a copy, evens that out.
            copy = jnp.where(iota(x.shape, 1) < SUBLANES, x, 0)
            return jnp.concatenate([copy[:, :SUBLANES].T, x.T[SUBLANES:]])
        return x.T

    def restore(self, x: jax.Array) -> jax.Array:
        return x.T if self.axis == 0 else x

    def select(self, keys: jax.Array, k: int) -> Pair:
        return getattr(methods, self.name.replace("-", "_"))(keys, k)


def make(name: str, rows: int, width: int, k: int) -> Plan:
    """The plan called `name`, with even blocks that are as large as is useful."""
    if name == "rank":  # it has no latency to hide
        return Plan(name, SUBLANES)
    step, most = SUBLANES, LANES if width * k <= _SMALL_WORK else LANES // 2
    if name == TRANSPOSED:
        step, most = LANES, LANES * int(np.clip(4 * _SMALL_WORK // (width * k), 1, 4))
    return Plan(name, pl.cdiv(rows, pl.cdiv(rows, most) * step) * step)


def choose(
    method: str, rows: int, width: int, k: int, *, transposed: bool = True, chip: str | None = None
) -> Plan:
    """The cheapest plan of `method`, or of all under "auto". `chip` defaults to the target's."""
    names = [name for name in NAMES if method == "auto" or name.startswith(method)]
    names = [name for name in names if transposed or name != TRANSPOSED]
    chip = chip or _target_chip()
    best = min(names, key=lambda name: estimated_cycles(name, rows, width, k, chip))
    return make(best, rows, width, k)


def estimated_cycles(name: str, rows: int, width: int, k: int, chip: str = "v4") -> float:
    # A partly filled vreg costs as much as a full one.
    width = pl.cdiv(width, LANES) * LANES if width > LANES and name != TRANSPOSED else width
    point = {"rows": pl.cdiv(rows, SUBLANES) * SUBLANES, "width": width}
    estimates = _table(ESTIMATES)
    on_v4 = _interpolate(estimates, estimates["cycles"][name], point | {"k": k})
    if chip == "v4":
        return on_v4
    factors = _table(FACTORS)
    return on_v4 * _interpolate(factors, factors["factors"][chip][name], point)


def _target_chip() -> str:
    """The nearest of the chips that have estimates; v4 where JAX names none."""
    try:
        info = pltpu.get_tpu_info()
    except ValueError:
        return "v4"
    if info.generation == 5:
        return info.chip_version.value
    return "v4" if info.generation < 5 else "v6e" if info.generation == 6 else "v7x"


def _interpolate(grid: dict[str, list[int]], values: list, point: dict[str, int]) -> float:
    """Linearly in the logarithms. An empty cell was too slow to be worth estimating."""
    total = 0.0
    for corner in itertools.product(*(_neighbours(grid[axis], at) for axis, at in point.items())):
        indices, weights = zip(*corner, strict=True)
        value = np.array(values, float)[indices]
        if np.isnan(value):
            return math.inf
        total += math.prod(weights) * math.log(value)
    return math.exp(total)


def _neighbours(grid: list[int], at: int) -> list[tuple[int, float]]:
    """The grid points on either side of `at`, with their weights."""
    place = float(np.interp(math.log(at), np.log(grid), range(len(grid))))
    low = math.floor(place)
    return [(i, weight) for i, weight in ((low, low + 1 - place), (low + 1, place - low)) if weight]


@functools.cache
def _table(file: str) -> dict:
    return json.loads(importlib.resources.files(__package__).joinpath(file).read_text())
