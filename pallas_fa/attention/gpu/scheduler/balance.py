"""Load balancing: assigning tiles of work to SMs. Nothing here knows about attention.

A tile is a run of blocks. Most tiles are assigned whole, so that SMs which read the same data
read it together. The rest are laid end to end and split where each SM is full (stream-K).

The functions take NumPy or JAX arrays; with JAX they are a few fused reductions and no loop.
"""

import heapq
from types import ModuleType
from typing import NamedTuple

import numpy as np

from pallas_fa._math import cdiv
from pallas_fa.attention.problem import Ints
from pallas_fa.attention.scans import array_module, count_up_to, running_total

NONE = -1
BLOCK_COST = 4  # costs are in quarters of one block's time
TILE_COST = 2  # storing a tile's result
LEAST_CHUNK = 2  # blocks; a shorter chunk saves less than its merge costs
EVEN = 0.9  # of the mean load over the longest; above it, splitting gains less than it costs
_LEAST_BUSY = 0.625  # of the SMs; with fewer, idling costs more than the L2 cache saves


class Tiles(NamedTuple):
    """Tiles in the order to run them. Only the first `num_real` are real."""

    blocks: Ints
    block_cost: int
    num_real: int | Ints

    def costs(self, xp: ModuleType) -> Ints:
        real = xp.arange(len(self.blocks)) < self.num_real
        return xp.where(real, xp.maximum(self.blocks, 1) * self.block_cost + TILE_COST, 0)


class Chunks(NamedTuple):
    """Tiles or splits of tiles, in one linked list for each SM. SM c starts at entry c."""

    tile: Ints  # NONE for an idle SM
    n_block_min: Ints  # counted from the tile's first
    n_block_max: Ints
    slot: Ints  # where the partial result goes; NONE for a whole tile
    next: Ints


class Merges(NamedTuple):
    """The split tiles. One that starts on SM c has the slots num_sms + c, c + 1, c + 2, ..."""

    tile: Ints
    sm: Ints
    num_splits: Ints  # 0 in an entry that is unused


def assign_whole(tiles: Tiles, num_sms: int) -> Chunks:
    """Assigns tiles without splitting any."""
    xp = array_module(*tiles)
    index = xp.arange(len(tiles.blocks))
    following = _least_loaded(tiles.costs(np), num_sms) if xp is np else _mirrored(index, num_sms)
    none = xp.full_like(index, NONE)
    return Chunks(
        tile=xp.where(index < tiles.num_real, index, NONE),
        n_block_min=0 * index,
        n_block_max=tiles.blocks,
        slot=none,
        next=xp.where(following < tiles.num_real, following, NONE),
    )


def _least_loaded(costs: Ints, num_sms: int) -> np.ndarray:
    """Each tile's successor when every tile goes to the SM that is free first."""
    following = np.full(len(costs), NONE)
    busy = [(int(cost), tile) for tile, cost in enumerate(costs[:num_sms])]
    heapq.heapify(busy)
    for tile, cost in enumerate(costs[num_sms:].tolist(), start=num_sms):
        load, last = heapq.heappop(busy)
        following[last] = tile
        heapq.heappush(busy, (load + cost, tile))
    return following


def _mirrored(index: Ints, num_sms: int) -> Ints:
    """Each tile's successor when waves alternate in direction, which evens out sorted costs."""
    return (index // num_sms + 2) * num_sms - 1 - index % num_sms


def stream_k(tiles: Tiles, num_sms: int, run: int) -> tuple[Chunks, Merges]:
    """Stream-K: equal shares of the tiles laid end to end. Each `run` of tiles is alike."""
    xp = array_module(*tiles)
    blocks = tiles.blocks[: tiles.num_real if isinstance(tiles.num_real, int) else None : run]
    lengths = xp.where(xp.arange(len(blocks)) * run < tiles.num_real, xp.maximum(blocks, 1), 0)
    least_span: int | Ints = LEAST_CHUNK * num_sms
    if isinstance(tiles.num_real, int) and EVEN * num_sms <= tiles.num_real <= num_sms:
        # About one tile an SM. If they are nearly even, none is split: all count as the longest.
        longest = xp.maximum(lengths.max(), LEAST_CHUNK)
        even = EVEN * num_sms * longest <= lengths.sum() * run
        lengths, least_span = (
            xp.where(even, longest, lengths),
            xp.where(even, longest * num_sms, least_span),
        )
    ends = running_total(lengths * run)
    span = xp.maximum(ends[-1], least_span)

    def sm_at(position: Ints) -> Ints:
        return ((position + 1) * num_sms - 1) // span

    def locate(tile: Ints) -> tuple[Ints, Ints, Ints]:
        """Where a tile starts and ends, and its blocks."""
        of_run = xp.minimum(tile // run, len(blocks) - 1)
        start = ends[of_run] - (run - tile % run) * lengths[of_run]
        return start, start + lengths[of_run], blocks[of_run]

    # The tile and the block at which each SM starts, and at which the last one ends.
    position = xp.arange(num_sms + 1) * span // num_sms
    of_run = xp.minimum(count_up_to(ends, position), len(blocks) - 1)
    length = xp.maximum(lengths[of_run], 1)
    turn, block = xp.divmod(position - ends[of_run] + run * length, length)
    boundary = xp.where(position < ends[-1], of_run * run + turn, NONE)

    # Entries: each SM's first chunk, and then the first chunk of every tile.
    index = xp.arange(len(tiles.blocks))
    tile, first = xp.concatenate([boundary[:-1], index]), xp.concatenate([block[:-1], 0 * index])
    start, end, stop = locate(xp.maximum(tile, 0))
    owner = sm_at(start + first)
    limit = (owner + 1) * span // num_sms
    goes_on = (tile != NONE) & (end < limit) & (tile + 1 < tiles.num_real)
    chunks = Chunks(
        tile=tile,
        n_block_min=first,
        n_block_max=xp.minimum(stop, limit - start),
        slot=xp.where(first > 0, owner, xp.where(end > limit, num_sms + owner, NONE)),
        next=xp.where(goes_on, num_sms + tile + 1, NONE),
    )
    # An entry for each tile or for each SM's last tile, whichever are fewer.
    by_tile = isinstance(tiles.num_real, int) and 0 < tiles.num_real < num_sms
    cut = xp.arange(tiles.num_real) if by_tile else boundary[1:]
    start, end, _ = locate(xp.maximum(cut, 0))
    sm = sm_at(start)
    splits = sm_at(end - 1) - sm + 1
    opens = (splits > 1) & (by_tile or (cut != NONE) & (sm == xp.arange(num_sms)))
    return chunks, Merges(xp.where(opens, cut, NONE), sm, xp.where(opens, splits, 0))


def grouped_stream_k(tiles: Tiles, num_sms: int, readers: int, run: int) -> tuple[Chunks, Merges]:
    """`stream_k` for tiles of which each `readers` in a row read the same blocks.

    Each of those goes to its own group of num_sms / readers SMs. All groups are split alike, so
    that a block leaves HBM once.
    """
    xp, sms = array_module(*tiles), num_sms // readers
    firsts = Tiles(tiles.blocks[::readers], tiles.block_cost, tiles.num_real // readers)
    chunks, merges = stream_k(firsts, sms, run)
    # The groups' first entries come first, as SM c starts at entry c; then each group's others.
    others, index = len(chunks.tile) - sms, np.arange(len(chunks.tile) * readers)
    late = index >= num_sms
    reader, entry = np.divmod(index - late * num_sms, np.where(late, others, sms))
    local = Chunks(*(field[entry + late * sms] for field in chunks))

    def moved(values: Ints, to: Ints) -> Ints:
        return xp.where(values == NONE, NONE, to)

    all_chunks = local._replace(
        tile=moved(local.tile, local.tile * readers + reader),
        slot=moved(local.slot, local.slot + reader * sms + (local.slot >= sms) * (num_sms - sms)),
        next=moved(local.next, local.next - sms + num_sms + reader * others),
    )
    reader, entry = np.divmod(np.arange(len(merges.tile) * readers), len(merges.tile))
    tile, sm, num_splits = (field[entry] for field in merges)
    return all_chunks, Merges(moved(tile, tile * readers + reader), sm + reader * sms, num_splits)


def hybrid_stream_k(tiles: Tiles, num_sms: int, cached: int | None) -> tuple[Chunks, Merges]:
    """Assigns whole waves while no SM exceeds its share, and splits up the rest.

    SMs that start at different blocks read their common data at different times. If the rest
    costs more than `cached`, that data has left the L2 cache by then. So tiles of equal cost are
    then all split at the same blocks, even if that leaves some SMs idle.
    """
    xp = array_module(*tiles)
    size = len(tiles.blocks)
    index, sm = xp.arange(size), xp.arange(num_sms)
    costs = tiles.costs(xp)
    grid = costs.reshape(-1, num_sms)
    within = running_total(grid)
    totals = running_total(within[:, -1])
    ends = (within + (totals - within[:, -1])[:, None]).ravel()
    loads = running_total(xp.where(xp.arange(len(grid)) % 2, grid.T[::-1], grid.T))
    share = cdiv(totals[-1], num_sms)
    waves = xp.minimum((loads.max(axis=0) <= share).sum(), tiles.num_real // num_sms)
    least = LEAST_CHUNK * tiles.block_cost
    room = xp.where(waves > 0, share - loads[:, waves - 1], xp.maximum(share, least))
    dealt = xp.where(waves > 0, totals[waves - 1], 0)
    position = running_total(room) - room
    if cached is not None:
        rest, left = totals[-1] - dealt, xp.maximum(tiles.num_real - waves * num_sms, 1)
        alike = costs.max() // 10 * 9 <= totals[-1] // xp.maximum(tiles.num_real, 1)
        used = left * xp.maximum(num_sms // left, 1)
        in_step = alike & (rest > cached) & (used <= num_sms) & (used >= int(_LEAST_BUSY * num_sms))
        position = xp.where(in_step, sm * (rest // used) + sm * (rest % used) // used, position)
    start, entry = _split_points(tiles, costs, ends, dealt + position)
    end, leave = xp.append(start[1:], tiles.num_real), xp.append(entry[1:], 0)

    def chunk(owner: Ints, tile: Ints, first: Ints) -> Chunks:
        split_here = (end[owner] == tile) & (leave[owner] > 0)
        goes_on = tile + 1 < end[owner] + (leave[owner] > 0)
        blocks = tiles.blocks[xp.minimum(tile, size - 1)]
        return Chunks(
            tile=tile,
            n_block_min=first,
            n_block_max=xp.where(split_here, leave[owner], blocks),
            slot=xp.where(first > 0, owner, xp.where(split_here, num_sms + owner, NONE)),
            next=xp.where(goes_on, num_sms + tile + 1, NONE),
        )

    # Entries: each SM's first chunk, then every tile, then each SM's first chunk of the rest.
    active = (start < end) | (leave > 0)
    heads = chunk(sm, start, entry)._replace(tile=xp.where(active, start, NONE))
    body = chunk(xp.maximum(count_up_to(start, index - 1) - 1, 0), index, 0 * index)
    turn, seat = index // num_sms, index % num_sms
    owner = xp.where(turn % 2, num_sms - 1 - seat, seat)
    onto_rest = xp.where(active[owner], num_sms + size + owner, NONE)
    following = xp.where(turn + 1 < waves, num_sms + _mirrored(index, num_sms), onto_rest)
    whole = Chunks(index, 0 * index, tiles.blocks, 0 * index + NONE, following)
    body = Chunks(*(xp.where(turn < waves, *pair) for pair in zip(whole, body, strict=True)))
    pairs = zip(body, heads, strict=True)
    lists = [Chunks(*(xp.where(waves > 0, b[:num_sms], h) for b, h in pairs)), body, heads]

    opens = (leave > 0) & ((start < end) | (entry == 0))
    later_splits = ((start == end[:, None]) & (entry > 0)).sum(axis=1)
    merges = Merges(xp.where(opens, end, NONE), sm, xp.where(opens, 1 + later_splits, 0))
    return Chunks(*map(xp.concatenate, zip(*lists, strict=True))), merges


def _split_points(tiles: Tiles, costs: Ints, ends: Ints, position: Ints) -> tuple[Ints, Ints]:
    """The tile and block at each `position`, when the tiles' costs are laid end to end."""
    xp = array_module(costs, position)
    tile = count_up_to(ends, position)
    inside = xp.minimum(tile, len(costs) - 1)
    blocks, block_cost = tiles.blocks[inside], tiles.block_cost
    block = (position - (ends - costs)[inside] + block_cost // 2) // block_cost
    whole = (xp.minimum(block, blocks - block) < LEAST_CHUNK) | (tile >= tiles.num_real)
    tile = xp.minimum(tile + (whole & (2 * block > blocks)), tiles.num_real)
    return tile, xp.where(whole, 0, block)


def walk(following: np.ndarray, sm: int) -> list[int]:
    """The entries of one SM's list."""
    entries, entry = [], sm
    while entry != NONE:
        entries.append(entry)
        entry = int(following[entry])
    return entries


def longest_load(tiles: Tiles, chunks: Chunks, num_sms: int) -> int:
    """The cost of the busiest SM. For NumPy arrays."""
    costs = np.maximum(chunks.n_block_max - chunks.n_block_min, 1) * tiles.block_cost + TILE_COST
    costs = np.where(chunks.tile == NONE, 0, costs)
    return max(int(costs[walk(np.asarray(chunks.next), sm)].sum()) for sm in range(num_sms))
