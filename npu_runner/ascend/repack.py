"""Changes to a problem that keep its answer, each with a note and a way back for the outputs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from npu_runner.ascend.problem import Problem, Side, by_token, laid_out
from npu_runner.worker import Unsupported

Arrays = dict[str, np.ndarray]
MAX_MASK_BYTES = 2**31


@functools.cache
def template(dtype: Any) -> np.ndarray:
    """The fixed mask that goes with every causal or window mode, whatever the lengths."""
    return np.triu(np.ones((2048, 2048), dtype), 1)


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


class Repacking:
    """`problem` is what the op gets. `restore` turns the op's outputs into the case's."""

    def __init__(self, problem: Problem) -> None:
        self.original = self.problem = problem
        self.notes: list[str] = []
        self._undo: list[Callable[[Arrays], Arrays]] = []
        self._fills_keyless_rows = False

    def _change(self, note: str, **fields: Any) -> None:
        self.problem = dataclasses.replace(self.problem, **fields)
        self.notes.append(note)

    def move_queries(self, layout: str) -> None:
        """Copy the real queries into `layout`, with no gap but a padded layout's zeros."""
        old = self.problem
        side = _compact(old.queries, layout)
        self._change(
            f"q repacked on the host from {old.queries.layout} to compact {layout}",
            q=_transfer(old.q, old.queries, side),
            dout=None if old.dout is None else _transfer(old.dout, _outs(old), side),
            queries=side,
            layout_out=layout,
        )
        self._undo.append(lambda outputs: _query_outputs(outputs, side, side, old))

    def move_keys(self, layout: str) -> None:
        old = self.problem
        side = _compact(old.keys, layout)
        self._change(
            f"k and v repacked on the host from {old.keys.layout} to compact {layout}",
            k=_transfer(old.k, old.keys, side),
            v=_transfer(old.v, old.keys, side),
            keys=side,
        )
        self._undo.append(lambda outputs: _key_outputs(outputs, side, old.keys))

    def convert_cache(self, layout: str) -> None:
        old = self.problem
        if old.keys.layout != layout:
            self._change(
                f"the cache converted on the host from {old.keys.layout} to {layout}",
                k=laid_out(by_token(old.k, old.keys.layout), layout),
                v=laid_out(by_token(old.v, old.keys.layout), layout),
                keys=dataclasses.replace(old.keys, layout=layout),
            )

    def match_layout_out(self) -> None:
        """Have the op write its output in q's layout."""
        old, layout = self.problem, self.problem.queries.layout
        if old.layout_out == layout:
            return
        dout = None if old.dout is None else laid_out(by_token(old.dout, old.layout_out), layout)
        note = f"the output transposed on the host from {layout} to {old.layout_out}"
        self._change(note, layout_out=layout, dout=dout)
        self._undo.append(
            lambda outputs: {"out": laid_out(by_token(outputs["out"], layout), old.layout_out)}
        )

    def pad_dims(self, dims: tuple[int, int]) -> None:
        """Zeros added to the head dims change no score and no output."""
        if dims == self.problem.dims:
            return
        if self.problem.keys.layout.startswith("PA_NZ"):
            self.convert_cache("PA_BNBD")
        old = self.problem
        self._change(
            f"head dims {old.dims} padded with zeros to {dims}",
            q=_widened(old.q, dims[0]),
            k=_widened(old.k, dims[0]),
            v=_widened(old.v, dims[1]),
            dout=None if old.dout is None else _widened(old.dout, dims[1]),
            dims=dims,
        )
        widths = {"dq": old.dims[0], "dk": old.dims[0], "dv": old.dims[1], "out": old.dims[1]}
        self._undo.append(
            lambda outputs: {n: x[..., : widths[n]] for n, x in outputs.items() if n in widths}
        )

    def align_bottom_right(self) -> None:
        """If a `q_offset` leaves the last keys unseen, shorter lengths may say the same."""
        old = self.problem
        if old.window() is not None or old.right is None:
            return
        lengths = (old.queries.lengths + old.offsets + old.right).clip(0, old.keys.lengths)
        keys = dataclasses.replace(old.keys, lengths=lengths)
        if dataclasses.replace(old, keys=keys).window() is not None:
            self._change("q_offset given as shorter key lengths", keys=keys)
            self._undo.append(lambda outputs: _key_outputs(outputs, keys, keys))

    def drop_keyless_rows(self) -> None:
        """Leave out rows and sequences that see no key. Both sides must be moved afterwards.

        The masks must be a `window`, under which such rows come first.
        """
        old = self.problem
        counts = np.array([old.has_key(b).sum() for b in range(old.batch)])
        skipped, kept = old.queries.lengths - counts, counts > 0

        def chosen(side: Side, starts: np.ndarray, lengths: np.ndarray) -> Side:
            rows = (x[kept] for x in (side.table, starts, side.room, lengths))
            return Side(side.layout, side.pages, side.page_size, *rows)

        self.problem = dataclasses.replace(
            old,
            queries=chosen(old.queries, old.queries.starts + skipped, counts),
            keys=chosen(old.keys, old.keys.starts, old.keys.lengths),
            offsets=(old.offsets + skipped)[kept],
        )

    def fill_keyless_rows(self) -> None:
        """For an op that promises nothing on a row with no key: the host writes those rows."""
        has_key = _has_key(self.original)
        require(has_key.any(), "no query sees a key, so the op would compute nothing")
        if not has_key.all():
            self._fills_keyless_rows = True
            self.notes.append("rows that see no key were filled in on the host")

    def dense_mask(self) -> np.ndarray:
        """Every mask and length as one bool (B or 1, Nq or 1, Sq, Skv), True = hidden.

        A row with no key is shown key 0 and gets a zero `dout`, so that it disturbs nothing.
        """
        p = self.problem
        batch, heads = (1, 1) if p.mask is None else p.mask.shape[:2]
        columns = (p.queries.lengths, p.keys.lengths, p.offsets, p.prefixes)
        if any(x is not None and np.ptp(x) for x in columns):
            batch = p.batch
        if heads > 1:
            batch = p.batch  # a mask for each head must be one for each sequence too
        shape = (batch, heads, p.queries.extent, p.keys.extent)
        require(np.prod(shape) <= MAX_MASK_BYTES, f"its dense mask, {shape}, would exceed 2 GiB")
        hidden = np.ones(shape, bool)
        for b in range(batch):
            hidden[b, :, : p.queries.lengths[b], : p.keys.lengths[b]] = ~p.visible(b)
        keyless = hidden.all(-1)
        hidden[..., 0] &= ~keyless
        dout = p.dout
        if dout is not None:
            dout = dout.copy()
            rows = by_token(dout, p.layout_out)
            rows[np.broadcast_to(keyless.swapaxes(1, 2), rows.shape[:3])] = np.zeros((), rows.dtype)
        self._change(f"masks and lengths given as one dense mask {shape}", dout=dout)
        return hidden

    def block_table(self) -> np.ndarray:
        """The op may fetch entries that no length reaches, so they must name a block too."""
        keys = self.problem.keys
        stray = (keys.table < 0) | (keys.table >= keys.pages)
        if stray.any():
            self.notes.append("unused block_table entries that name no block set to 0")
        return np.where(stray, 0, keys.table).astype(np.int32)

    def restore(self, outputs: Arrays) -> Arrays:
        """The case's outputs: 0 in padding, and our -inf (or the sink) for Ascend's +inf LSE."""
        for undo in reversed(self._undo):
            outputs = {**outputs, **undo(outputs)}
        p = self.original
        outputs = {**outputs, **_query_outputs(outputs, p.queries, _outs(p), p)}
        outputs.update(_key_outputs(outputs, p.keys, p.keys))
        places = p.queries.places()
        keyless = np.broadcast_to(~_has_key(p), (len(places[0]), p.heads_q))
        if self._fills_keyless_rows:
            token, head = keyless.nonzero()
            out = by_token(outputs["out"], p.layout_out)
            out[places[0][token], places[1][token], head] = np.zeros((), out.dtype)
        if "lse" in outputs:
            lse = by_token(outputs["lse"][..., None], _lses(p.queries).layout)[..., 0]
            marked = keyless & (self._fills_keyless_rows | np.isposinf(lse[places]))
            lse[places] = np.where(marked, -np.inf if p.sinks is None else p.sinks, lse[places])
        return outputs


def _has_key(problem: Problem) -> np.ndarray:
    return np.concatenate([problem.has_key(b) for b in range(problem.batch)])


def _outs(problem: Problem) -> Side:
    return dataclasses.replace(problem.queries, layout=problem.layout_out)


def _lses(queries: Side) -> Side:
    """With a last axis of 1 added, an LSE is an array like the others."""
    return dataclasses.replace(queries, layout="NTD" if queries.layout == "TND" else "BNSD")


def _compact(side: Side, layout: str) -> Side:
    totals = np.append(0, np.cumsum(side.lengths))
    if layout == "TND":
        return Side.of(layout, 1, int(totals[-1]), totals, None)
    return Side.of(layout, len(side.lengths), max(int(side.lengths.max()), 1), None, side.lengths)


def _transfer(array: np.ndarray, source: Side, target: Side, fill: float = 0) -> np.ndarray:
    tokens = by_token(array, source.layout)
    moved = np.zeros((target.pages, target.page_size, *tokens.shape[2:]), array.dtype)
    if fill:
        moved[...] = fill
    moved[target.places()] = tokens[source.places()]
    return laid_out(moved, target.layout)


def _query_outputs(outputs: Arrays, queries: Side, outs: Side, target: Problem) -> Arrays:
    moved = {"out": _transfer(outputs["out"], outs, _outs(target))}
    if "dq" in outputs:
        moved["dq"] = _transfer(outputs["dq"], queries, target.queries)
    if "lse" in outputs:
        lse = _transfer(outputs["lse"][..., None], _lses(queries), _lses(target.queries), -np.inf)
        moved["lse"] = lse[..., 0]
    return moved


def _key_outputs(outputs: Arrays, source: Side, target: Side) -> Arrays:
    return {n: _transfer(outputs[n], source, target) for n in ("dk", "dv") if n in outputs}


def _widened(array: np.ndarray, width: int) -> np.ndarray:
    wide = np.zeros((*array.shape[:-1], width), array.dtype)
    wide[..., : array.shape[-1]] = array
    return wide
