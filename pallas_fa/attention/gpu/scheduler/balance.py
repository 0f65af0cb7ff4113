"""Sharing tiles of work among cores. Nothing here knows about attention.

A tile is a run of blocks. Most tiles are dealt out whole, so that cores which read the same data
read it together. The rest are laid end to end and cut where each core is full.

The functions take NumPy or JAX arrays; with JAX they are a few fused reductions and no loop.
"""

from __future__ import annotations

import heapq
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from pallas_fa.attention.problem import Ints
from pallas_fa.attention.scans import array_module, count_up_to, running_total

NONE = -1
BLOCK_COST = 4  # costs are in quarters of one block's time
TILE_COST = 2  # storing a tile's result
_LEAST_PIECE = 2  # blocks; a shorter piece saves less than its merge costs
_LEAST_BUSY = 0.625  # of the cores; with fewer, cutting alike loses more than the cache saves


class Tiles(NamedTuple):
    """Tiles in the order to run them. Only the first `count` are real."""

    blocks: Ints
    block_cost: int
    count: Any

    def costs(self, xp: ModuleType) -> Ints:
        real = xp.arange(len(self.blocks)) < self.count
        return xp.where(real, xp.maximum(self.blocks, 1) * self.block_cost + TILE_COST, 0)


class Pieces(NamedTuple):
    """Linked lists of work, one a core. Core c starts at entry c."""

    tile: Ints  # NONE for an idle core
    first: Ints  # blocks [first, stop) of the tile
    stop: Ints
    slot: Ints  # where the partial result goes; NONE for a whole tile
    next: Ints


class Merges(NamedTuple):
    """The cut tiles. One that core c opens has its parts in slots cores + c, c + 1, c + 2, ..."""

    tile: Ints
    core: Ints
    parts: Ints  # 0 in an entry that is unused


def deal_whole(tiles: Tiles, cores: int) -> Pieces:
    """Shares out tiles without cutting any."""
    xp = array_module(*tiles)
    index = xp.arange(len(tiles.blocks))
    following = _least_loaded(tiles.costs(np), cores) if xp is np else _mirrored(index, cores)
    none = xp.full_like(index, NONE)
    return Pieces(
        tile=xp.where(index < tiles.count, index, NONE),
        first=0 * index,
        stop=tiles.blocks,
        slot=none,
        next=xp.where(following < tiles.count, following, NONE),
    )


def _least_loaded(costs: Ints, cores: int) -> np.ndarray:
    """Each tile's successor when every tile goes to the core that is free first."""
    following = np.full(len(costs), NONE)
    busy = [(int(cost), tile) for tile, cost in enumerate(costs[:cores])]
    heapq.heapify(busy)
    for tile, cost in enumerate(costs[cores:].tolist(), start=cores):
        load, last = heapq.heappop(busy)
        following[last] = tile
        heapq.heappush(busy, (load + cost, tile))
    return following


def _mirrored(index: Ints, cores: int) -> Ints:
    """Each tile's successor when rounds are dealt back and forth, which evens out sorted costs."""
    return (index // cores + 2) * cores - 1 - index % cores


def cut_evenly(tiles: Tiles, cores: int, run: int) -> tuple[Pieces, Merges]:
    """Lays the tiles end to end and cuts them into equal shares. Each `run` of tiles is alike."""
    xp = array_module(*tiles)
    blocks = tiles.blocks[: tiles.count if isinstance(tiles.count, int) else None : run]
    lengths = xp.where(xp.arange(len(blocks)) * run < tiles.count, xp.maximum(blocks, 1), 0)
    ends = running_total(lengths * run)
    span = xp.maximum(ends[-1], _LEAST_PIECE * cores)

    def core_at(position: Any) -> Any:
        return ((position + 1) * cores - 1) // span

    def locate(tile: Any) -> tuple[Any, Any, Any]:
        """Where a tile starts and ends, and its blocks."""
        of_run = xp.minimum(tile // run, len(blocks) - 1)
        start = ends[of_run] - (run - tile % run) * lengths[of_run]
        return start, start + lengths[of_run], blocks[of_run]

    # The tile and the block at which each core starts, and at which the last one ends.
    position = xp.arange(cores + 1) * span // cores
    of_run = xp.minimum(count_up_to(ends, position), len(blocks) - 1)
    length = xp.maximum(lengths[of_run], 1)
    turn, block = xp.divmod(position - ends[of_run] + run * length, length)
    boundary = xp.where(position < ends[-1], of_run * run + turn, NONE)

    # Entries: each core's first piece, and then the first piece of every tile.
    index = xp.arange(len(tiles.blocks))
    tile, first = xp.concatenate([boundary[:-1], index]), xp.concatenate([block[:-1], 0 * index])
    start, end, stop = locate(xp.maximum(tile, 0))
    owner = core_at(start + first)
    limit = (owner + 1) * span // cores
    goes_on = (tile != NONE) & (end < limit) & (tile + 1 < tiles.count)
    pieces = Pieces(
        tile=tile,
        first=first,
        stop=xp.minimum(stop, limit - start),
        slot=xp.where(first > 0, owner, xp.where(end > limit, cores + owner, NONE)),
        next=xp.where(goes_on, cores + tile + 1, NONE),
    )
    # An entry for each tile or for each core's last tile, whichever are fewer.
    by_tile = isinstance(tiles.count, int) and 0 < tiles.count < cores
    cut = xp.arange(tiles.count) if by_tile else boundary[1:]
    start, end, _ = locate(xp.maximum(cut, 0))
    core = core_at(start)
    parts = core_at(end - 1) - core + 1
    opens = (parts > 1) & (by_tile or (cut != NONE) & (core == xp.arange(cores)))
    return pieces, Merges(xp.where(opens, cut, NONE), core, xp.where(opens, parts, 0))


def deal_and_cut(tiles: Tiles, cores: int, cached: int | None) -> tuple[Pieces, Merges]:
    """Deals whole rounds while no core exceeds its share, and cuts up the rest.

    Cores that are cut in at different blocks read their common data at different times. If the
    rest costs more than `cached`, that data is gone by then, so alike tiles are all cut alike.
    """
    xp = array_module(*tiles)
    size = len(tiles.blocks)
    index, core = xp.arange(size), xp.arange(cores)
    costs = tiles.costs(xp)
    grid = costs.reshape(-1, cores)
    within = running_total(grid)
    totals = running_total(within[:, -1])
    ends = (within + (totals - within[:, -1])[:, None]).ravel()
    loads = running_total(xp.where(xp.arange(len(grid)) % 2, grid.T[::-1], grid.T))
    share = -(-totals[-1] // cores)
    rounds = xp.minimum((loads.max(axis=0) <= share).sum(), tiles.count // cores)
    least = _LEAST_PIECE * tiles.block_cost
    room = xp.where(rounds > 0, share - loads[:, rounds - 1], xp.maximum(share, least))
    dealt = xp.where(rounds > 0, totals[rounds - 1], 0)
    position = running_total(room) - room
    if cached is not None:
        rest, left = totals[-1] - dealt, xp.maximum(tiles.count - rounds * cores, 1)
        alike = costs.max() // 10 * 9 <= totals[-1] // xp.maximum(tiles.count, 1)
        used = left * xp.maximum(cores // left, 1)
        in_step = alike & (rest > cached) & (used <= cores) & (used >= int(_LEAST_BUSY * cores))
        position = xp.where(in_step, core * (rest // used) + core * (rest % used) // used, position)
    start, entry = _cuts(tiles, costs, ends, dealt + position)
    end, leave = xp.append(start[1:], tiles.count), xp.append(entry[1:], 0)

    def piece(owner: Any, tile: Any, first: Any) -> Pieces:
        cut_short = (end[owner] == tile) & (leave[owner] > 0)
        goes_on = tile + 1 < end[owner] + (leave[owner] > 0)
        return Pieces(
            tile=tile,
            first=first,
            stop=xp.where(cut_short, leave[owner], tiles.blocks[xp.minimum(tile, size - 1)]),
            slot=xp.where(first > 0, owner, xp.where(cut_short, cores + owner, NONE)),
            next=xp.where(goes_on, cores + tile + 1, NONE),
        )

    # Entries: each core's first piece, then every tile, then each core's first piece of the rest.
    active = (start < end) | (leave > 0)
    heads = piece(core, start, entry)._replace(tile=xp.where(active, start, NONE))
    body = piece(xp.maximum(count_up_to(start, index - 1) - 1, 0), index, 0 * index)
    turn, seat = index // cores, index % cores
    owner = xp.where(turn % 2, cores - 1 - seat, seat)
    onto_rest = xp.where(active[owner], cores + size + owner, NONE)
    following = xp.where(turn + 1 < rounds, cores + _mirrored(index, cores), onto_rest)
    whole = Pieces(index, 0 * index, tiles.blocks, 0 * index + NONE, following)
    body = Pieces(*(xp.where(turn < rounds, *pair) for pair in zip(whole, body, strict=True)))
    pairs = zip(body, heads, strict=True)
    parts = [Pieces(*(xp.where(rounds > 0, b[:cores], h) for b, h in pairs)), body, heads]

    opens = (leave > 0) & ((start < end) | (entry == 0))
    later_parts = ((start == end[:, None]) & (entry > 0)).sum(axis=1)
    merges = Merges(xp.where(opens, end, NONE), core, xp.where(opens, 1 + later_parts, 0))
    return Pieces(*map(xp.concatenate, zip(*parts, strict=True))), merges


def _cuts(tiles: Tiles, costs: Ints, ends: Ints, position: Ints) -> tuple[Ints, Ints]:
    """The tile and block at each `position`, when the tiles' costs are laid end to end."""
    xp = array_module(costs, position)
    tile = count_up_to(ends, position)
    inside = xp.minimum(tile, len(costs) - 1)
    blocks, block_cost = tiles.blocks[inside], tiles.block_cost
    block = (position - (ends - costs)[inside] + block_cost // 2) // block_cost
    uncut = (xp.minimum(block, blocks - block) < _LEAST_PIECE) | (tile >= tiles.count)
    tile = xp.minimum(tile + (uncut & (2 * block > blocks)), tiles.count)
    return tile, xp.where(uncut, 0, block)


def walk(following: np.ndarray, core: int) -> list[int]:
    """The entries of one core's list."""
    entries, entry = [], core
    while entry != NONE:
        entries.append(entry)
        entry = int(following[entry])
    return entries


def longest_load(tiles: Tiles, pieces: Pieces, cores: int) -> int:
    """The cost of the busiest core. For NumPy arrays."""
    costs = np.maximum(pieces.stop - pieces.first, 1) * tiles.block_cost + TILE_COST
    costs = np.where(pieces.tile == NONE, 0, costs)
    return max(int(costs[walk(np.asarray(pieces.next), core)].sum()) for core in range(cores))
