"""The standard faults of attention, planted in the reference; see docs/verdicts.md."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lab.ops.attention.reference.arithmetic import Arrays
from lab.ops.attention.reference.head import Band, Head, Solver, solve

SCALE_ERROR = 0.02
TILES = (16, 32, 64, 128)  # of keys


class Fault(NamedTuple):
    name: str
    plant: Callable[[Head], Head]
    rows: np.ndarray  # flags of the rows that it may change
    least_keys: int | None = None  # that such a row must see; None if it changes what a row sees
    form: object = None  # each form of a fault must be seen
    solver: Solver = solve
    tile: int = 0  # if given, such a row must see keys in two tiles of this size


def standard_faults(head: Head) -> Iterator[Fault]:
    """All but a lost block of keys, which needs a search of its own."""
    rows, c, terms, n_keys = head.rows, head.constants, head.terms, len(head.keys.k)
    live = rows.n_keys > 0

    def constant(**changes: float | None) -> Callable[[Head], Head]:
        return lambda head: replace(head, constants=c._replace(**changes))  # type: ignore[arg-type]

    def without(term: str) -> Callable[[Head], Head]:
        return lambda head: replace(head, terms=replace(head.terms, **{term: None}))  # type: ignore[arg-type]

    if c.scale:
        yield Fault("scale", constant(scale=c.scale * (1 + SCALE_ERROR)), live, 2)
    if c.softcap:
        yield Fault("softcap", constant(softcap=None), live, 2)
    if (has_sink := np.isfinite(rows.sinks)).any():
        for form, shift in (("ignored", -np.inf), ("counted twice", np.log(2))):
            plant = functools.partial(_shifted_sinks, shift=shift)
            yield Fault("sinks", plant, live & has_sink, 1, form)
    for name, term in (("bias", "bias"), ("alibi", "slopes")):
        if getattr(terms, term) is not None:
            yield Fault(name, without(term), live, 2)
    for name, term in (("mask", "mask"), ("segments", "segments"), ("tree-mask", "tree")):
        if getattr(terms, term) is not None:
            yield Fault(name, without(term), live)
    if other := head.next_keys:
        yield Fault("head-pairing", lambda x: replace(x, keys=other()), live, 1)
    yield Fault(
        "last-key",
        lambda x: _with(x, end_key=x.rows.end_key.clip(None, n_keys - 1)),
        live & (rows.end_key == n_keys),
    )
    for tile in TILES:
        spans = rows.first_key // tile < (rows.end_key - 1) // tile
        solver = functools.partial(_not_rescaled, tile=tile)
        yield Fault("rescale", lambda x: x, spans, 2, tile, solver, tile)
    if (page := head.page_size) and live.any():  # a fault at every boundary is at this one too
        key = max(-(-int(rows.first_key[live].min()) // page), 1) * page
        plant = functools.partial(_key_lost, key=key)
        sees_it = (rows.first_key <= key) & (key < rows.end_key)
        yield Fault("page-edge", plant, sees_it, form=key == page)  # it may be at the first alone
    yield from _edge_faults(head)
    yield from _padding_faults(head)


def _padding_faults(head: Head) -> Iterator[Fault]:
    """What follows the last key is attended to: zeros, or whatever is stored there."""
    rows, n_keys = head.rows, len(head.keys.k)
    tails = {tile: -n_keys % tile for tile in TILES if n_keys % tile}
    for tile, tail in tails.items():
        plant = functools.partial(_padded_tail, extra=tail)
        changed = (rows.n_keys > 0) & (plant(head).rows.sinks != rows.sinks)
        yield Fault("padded-tail", plant, changed, 1, tile)
    tail, spare = min(tails.values(), default=0), min(head.n_stored - n_keys, TILES[-1])
    for form, extra, step in (("last tile", min(tail, spare), 0), ("length ignored", spare, spare)):
        if extra > 0:
            _, end = head.band.key_ranges(head.terms.position + step, n_keys + extra)
            plant = functools.partial(_stored_tail, extra=extra, step=step)
            yield Fault("padded-tail", plant, end > n_keys, form=form)


def _edge_faults(head: Head) -> Iterator[Fault]:
    """An edge that is off by one does not stand for the other forms.

    It may lie past the last key or on a hidden one, and they may touch only some heads or
    sequences.
    """
    band, (left, right), terms = head.band, head.band.window, head.terms
    has_window = (left, right) != (None, None)
    if not (band.causal or has_window) or not len(terms.query):
        return
    diagonal = "mask-edge" if band.causal else "window-edge"

    def fault(
        name: str,
        form: object,
        band: Band = band,
        position: Callable[[Head], np.ndarray] = lambda x: x.terms.position,
    ) -> Fault:
        def plant(x: Head) -> Head:
            first, end = band.key_ranges(position(x), len(x.keys.k))
            return _with(x, first_key=first, end_key=end)

        moved = plant(head).rows
        rows = (moved.first_key != head.rows.first_key) | (moved.end_key != head.rows.end_key)
        return Fault(name, plant, rows, form=form)

    def shifted(x: Head, step: int) -> np.ndarray:
        return x.terms.position + step

    for step in (-1, 1):
        widened = band._replace(window=(None if left is None else left + step, right))
        yield fault("window-edge", ("left", step), widened)
        yield fault(diagonal, ("right", step), widened, functools.partial(shifted, step=step))
    yield fault("mask-edge", "ignored", band._replace(causal=False))
    yield fault("window-edge", "ignored", band._replace(window=(None, None)))
    yield fault("window-edge", "sides swapped", band._replace(window=(right, left)))
    yield fault(diagonal, "top-left", position=lambda x: x.terms.query)
    yield fault(diagonal, "padded lengths", position=lambda x: x.terms.query + x.padded_offset)
    # The query heads of a KV head are packed into rows, or q is read in another layout.
    first_head, group = terms.head.min(), np.ptp(terms.head) + 1
    length, offset = terms.query.max() + 1, terms.position[0] - terms.query[0]
    if group > 1:
        yield fault(
            diagonal,
            "heads as positions",
            position=lambda x: offset + length - group + x.terms.head - first_head,
        )
        yield fault(
            diagonal,
            "rows in another order",
            position=lambda x: (
                offset + ((x.terms.head - first_head) * length + x.terms.query) // group
            ),
        )


def precision_faults(head: Head) -> Iterator[Fault]:
    """Each keeps one thing in the case's dtype, if that has 16 bits."""
    if head.constants.precision.dtype.itemsize == 2:
        for name, solver in (("sums", _rounded_sums), ("scores", _rounded_scores)):
            yield Fault(name, lambda x: x, head.rows.n_keys > 0, 1, solver=solver)


def _with(head: Head, **per_row: np.ndarray) -> Head:
    return replace(head, rows=head.rows._replace(**per_row))


def _shifted_sinks(head: Head, shift: float) -> Head:
    return _with(head, sinks=head.rows.sinks + shift)


def _key_lost(head: Head, key: int) -> Head:
    sizes = head.terms.query.max() + 1, len(head.keys.k)
    own, of_keys = head.terms.segments or (np.zeros((head.terms.sequence + 1, n)) for n in sizes)
    hidden = np.where(np.arange(of_keys.shape[1]) == key, -1, of_keys)
    return replace(head, terms=replace(head.terms, segments=(own, hidden)))


def _padded_tail(head: Head, extra: int) -> Head:
    """With the last tile's zeros attended to. A key of zeros acts as a sink of 0."""
    n_keys = len(head.keys.k)
    _, end = head.band.key_ranges(head.terms.position, n_keys + extra)
    return _with(head, sinks=np.logaddexp(head.rows.sinks, np.log((end - n_keys).clip(0))))


def _stored_tail(head: Head, extra: int, step: int) -> Head:
    """With `extra` slots of padding taken for keys, and the queries `step` further on."""
    n_keys = len(head.keys.k) + extra
    first, end = head.band.key_ranges(head.terms.position + step, n_keys)
    return replace(_with(head, first_key=first, end_key=end), keys=head.stored_keys(n_keys))


def _running_max(p: np.ndarray, p_sink: np.ndarray, tile_of_key: np.ndarray) -> np.ndarray:
    """(rows, tiles): an online softmax's largest weight so far, which may start at the sink's."""
    tile_max = np.maximum.reduceat(p, np.unique(tile_of_key, return_index=True)[1], axis=1)
    return np.maximum(np.maximum.accumulate(tile_max, axis=1), p_sink[:, None]).clip(1e-300)


def _not_rescaled(head: Head, tile: int) -> Arrays:
    """From an online softmax that does not rescale its output when the running maximum rises."""
    result = head.without_keys()
    for rows, keys in head.blocks():
        softmax = head.softmax(rows, keys)
        tile_of_key = np.arange(keys.start, keys.stop) // tile - keys.start // tile
        running = _running_max(softmax.p, softmax.p_sink, tile_of_key)
        weights = softmax.dropped(softmax.p) / running[:, tile_of_key] * running[:, -1:]
        result["out"][rows], result["lse"][rows] = weights @ head.keys.v[keys], softmax.lse
    return result


def _rounded_sums(head: Head) -> Arrays:
    """The mildest form: only the output's sum is rounded, after each of the largest tiles."""
    result, dtype, tile = head.without_keys(), head.constants.precision.dtype, TILES[-1]
    for rows, keys in head.blocks():
        softmax, v = head.softmax(rows, keys), head.keys.v[keys]
        running = _running_max(softmax.p, softmax.p_sink, np.arange(len(v)) // tile)
        weights, total = softmax.dropped(softmax.p), np.zeros_like(result["out"][rows])
        for start, largest in zip(range(0, len(v), tile), running.T[..., None], strict=True):
            total += weights[:, start : start + tile] @ v[start : start + tile]
            total = (total / largest).astype(dtype).astype(np.float64) * largest
        result["out"][rows], result["lse"][rows] = total, softmax.lse
    return result


def _rounded_scores(head: Head) -> Arrays:
    """From a kernel that rounds q @ k.T."""
    result, c = head.without_keys(), head.constants

    def scores(dots: np.ndarray) -> np.ndarray:
        return c.softcap * np.tanh(dots * c.scale / c.softcap) if c.softcap else dots * c.scale

    for rows, keys in head.blocks():
        softmax, dots = head.softmax(rows, keys), head.rows.q[rows] @ head.keys.k[keys].T
        error = scores(dots.astype(c.precision.dtype).astype(np.float64)) - scores(dots)
        p = np.where(softmax.p > 0, softmax.p * np.exp(error), 0.0)
        row_sum = (p.sum(axis=1) + softmax.p_sink).clip(1e-300)
        result["out"][rows] = softmax.dropped(p) @ head.keys.v[keys] / row_sum[:, None]
        result["lse"][rows] = softmax.lse + np.log(row_sum)
    return result
