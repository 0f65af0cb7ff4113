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

from pallas_fa.topk.keys import Pair
from pallas_fa.topk.tpu import methods
from pallas_fa.topk.tpu.tiles import LANES, SUBLANES, iota

# Estimated v4 cycles of each plan on a grid of shapes; `python -m experiments.topk_plans`.
ESTIMATES = "estimates.json"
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


def choose(method: str, rows: int, width: int, k: int, *, transposed: bool = True) -> Plan:
    """The cheapest plan of `method`, or of all under "auto"."""
    names = [name for name in NAMES if method == "auto" or name.startswith(method)]
    names = [name for name in names if transposed or name != TRANSPOSED]
    return make(min(names, key=lambda name: estimated_cycles(name, rows, width, k)), rows, width, k)


def estimated_cycles(name: str, rows: int, width: int, k: int) -> float:
    """Interpolated in the table of estimates, linearly in the logarithms."""
    table = _table()
    # A partly filled vreg costs as much as a full one.
    width = pl.cdiv(width, LANES) * LANES if width > LANES and name != TRANSPOSED else width
    point = {"rows": pl.cdiv(rows, SUBLANES) * SUBLANES, "width": width, "k": k}
    total = 0.0
    for corner in itertools.product(*(_neighbours(table[axis], at) for axis, at in point.items())):
        (row, a), (column, b), (depth, c) = corner
        cycles = table["cycles"][name][row][column][depth]
        if cycles is None:  # too slow to be worth estimating
            return math.inf
        total += a * b * c * math.log(cycles)
    return math.exp(total)


def _neighbours(grid: list[int], at: int) -> list[tuple[int, float]]:
    """The grid points on either side of `at`, with their weights."""
    place = float(np.interp(math.log(at), np.log(grid), range(len(grid))))
    low = math.floor(place)
    return [(i, weight) for i, weight in ((low, low + 1 - place), (low + 1, place - low)) if weight]


@functools.cache
def _table() -> dict:
    return json.loads(importlib.resources.files(__package__).joinpath(ESTIMATES).read_text())
