"""Which rows of a large case are computed."""

import numpy as np

from lab._math import cdiv

TILE = 64  # the fewest rows that a kernel writes at once


def tiles(length: int) -> int:
    return cdiv(length, TILE)


def choose(length: int, count: int | None, seed: int) -> np.ndarray:
    """Every index, or `count` of them in order: both ends, then one of each tile in turn."""
    if count is None or count >= length:
        return np.arange(length)
    lots = np.random.default_rng(seed).random((tiles(length), TILE))
    lots.flat[length:] = np.inf
    lots.flat[[length - 1, 0]] = -2, -1
    turn = lots.argsort(axis=1).argsort(axis=1).ravel()[:length]
    turn[[0, -1]] = 0
    return np.sort(np.lexsort((lots.ravel()[:length], turn))[:count])
