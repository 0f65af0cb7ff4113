"""Changes to a call that keep its answer, each with a note and a way back for the outputs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from npu_runner.ascend.launch import Launch
from npu_runner.core.signature import Arguments
from npu_runner.core.tensors import Arrays, as_float32
from npu_runner.ops.attention import ATTENTION, BASIC_ATTENTION
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.ops.attention.cann.masks import (
    Window,
    bottom_right_window,
    causal_as_window,
    has_key,
    mask_axes,
)
from npu_runner.ops.attention.layouts import Sequences, by_token, in_layout
from npu_runner.worker import require

MAX_MASK_BYTES = 2**31
_ALWAYS = {*BASIC_ATTENTION, *ATTENTION.names("layout"), "sinks", "segment_ids_kv", "latent"}
_TENSORS = {
    "q": ("q", "q_rope", "dout", "out", "lse", "dq", "dq_rope"),
    "kv": ("k", "v", "k_rope", "dk", "dv", "dk_rope"),
}


@functools.cache
def template(dtype: DTypeLike) -> np.ndarray:
    """The fixed mask that goes with every causal or window mode, whatever the lengths."""
    return np.triu(np.ones((2048, 2048), dtype), 1)


def checked(arguments: Arguments) -> AttentionCall:
    """Ascend's ops trust lengths and tables."""
    call = AttentionCall(arguments).checked()
    require(not np.any(call["dlse"]), "Ascend's gradient ops take no gradient of the LSE (dlse)")
    is_empty = not (call["q"].size and call["k"].size and call.batch)
    require(not is_empty, "Ascend's attention ops take no empty tensor")
    require(
        "dout" not in call or (not call.keys.paged and call["dout"].dtype == call["q"].dtype),
        "Ascend's gradient ops need unpaged k and v, and dout in q's dtype",
    )
    return call.but(dlse=None)


class Repacking:
    """`call` is what the op gets. `restore` turns the op's outputs into the case's."""

    def __init__(self, call: AttentionCall) -> None:
        # Stated outright, because their defaults follow from what repacking changes.
        stated = {name: getattr(call, name) for name in ("scale", "layout_kv", "layout_out")}
        sinks = np.asarray(call["sinks"], np.float32) if "sinks" in call else None
        self.original = self.call = causal_as_window(call).but(**stated, sinks=sinks)
        self.notes: list[str] = []
        self._undo: list[Callable[[Arrays], Arrays]] = []
        self._fills_keyless_rows = False

    @property
    def window(self) -> Window | None:
        return bottom_right_window(self.call)

    @property
    def dims(self) -> tuple[int, int]:
        return self.call.head_dim, self.call.head_dim_v

    def require_only(self, *names: str) -> None:
        """Refuse any option but these and those that every op here takes in some form."""
        others = [x for x in ATTENTION.in_use(self.call.arguments) if x not in {*_ALWAYS, *names}]
        require(not others, f"it does not take {', '.join(others)}")

    def require_16_bits(self) -> None:
        dtype = self.call.dtype
        require(dtype in ("float16", "bfloat16"), f"it takes float16 and bfloat16, not {dtype}")

    def require_wide_cache(self) -> None:
        caches = (self.call[name] for name in ("k", "k_rope") if name in self.call)
        require(all(x.itemsize > 1 for x in caches), "it takes no 8-bit cache")

    def _change(self, note: str, **changes: object) -> None:
        self.call = self.call.but(**changes)
        self.notes.append(note)

    def move(self, side: str, layout: str, chosen: Sequences | None = None) -> None:
        """Copy the real (or `chosen`) tokens of "q" or "kv" into `layout`, padding with zeros."""
        old, names = self.call, _TENSORS[side]
        source = chosen or old.place(names[0])
        longest, ragged = max(int(source.lengths.max()), 1), layout == "TND"
        lengths = (source.cu_seqlens, None) if ragged else (None, source.lengths)
        sizes = {"B": len(source.lengths), "S": longest, "T": source.lengths.sum()}
        target = Sequences.of(side, layout, [sizes.get(axis, 1) for axis in layout], *lengths)

        def before(name: str) -> Sequences:
            return dataclasses.replace(source, layout=old.place(name).layout)

        layouts: dict[str, Arguments] = {
            "q": {"layout": layout, "layout_out": layout},
            "kv": {"layout_kv": layout, "block_table": None},
        }
        self._change(
            f"{'q' if side == 'q' else 'k and v'} repacked on the host from {source.layout} to "
            f"compact {layout}",
            **old.take(f"S{side}", range(longest))
            | {name: _transfer(old[name], before(name), target) for name in names if name in old}
            | dict(zip((f"cu_seqlens_{side}", f"seqused_{side}"), lengths))
            | dict(layouts[side]),
        )
        new = self.call
        self._undo.append(lambda outputs: _moved(outputs, names, new.place, before))

    def compact(self, side: str, layout: str) -> None:
        """`move`, unless that side is in this layout already and has no padding."""
        place = self.call.queries if side == "q" else self.call.keys
        if place.layout != layout or not place.gapless:
            self.move(side, layout)

    def convert_cache(self, layout: str) -> None:
        old = self.call
        if old.layout_kv != layout:
            caches = {
                n: _converted(old[n], old.layout_kv, layout) for n in _TENSORS["kv"] if n in old
            }
            note = f"the cache converted on the host from {old.layout_kv} to {layout}"
            self._change(note, **caches, layout_kv=layout)

    def match_layout_out(self) -> None:
        """Have the op write its output in q's layout."""
        old, layout = self.call, self.call.layout
        if old.layout_out == layout:
            return
        dout = _converted(old["dout"], old.layout_out, layout) if "dout" in old else None
        note = f"the output transposed on the host from {layout} to {old.layout_out}"
        self._change(note, layout_out=layout, dout=dout)
        self._undo.append(lambda got: {"out": _converted(got["out"], layout, old.layout_out)})

    def pad_dims(self, dims: tuple[int, int], rope_dim: int = 0) -> None:
        """Zeros added to the head dims change no score and no output."""
        if dims == (was := self.dims) and rope_dim == self.call.rope_dim:
            return
        if self.call.layout_kv.startswith("PA_NZ"):
            self.convert_cache("PA_BNBD")
        old, wide = self.call, {"q": dims[0], "k": dims[0], "v": dims[1], "dout": dims[1]}
        wide |= {"q_rope": rope_dim, "k_rope": rope_dim}
        self._change(
            f"head dims {was} padded with zeros to {dims}"
            + f", rope to {rope_dim}" * bool(rope_dim),
            **{name: _widened(old[name], width) for name, width in wide.items() if name in old},
        )
        widths = {"dq": was[0], "dk": was[0], "dv": was[1], "out": was[1]}
        widths |= dict.fromkeys(("dq_rope", "dk_rope"), old.rope_dim)
        self._undo.append(
            lambda outputs: {n: x[..., : widths[n]] for n, x in outputs.items() if n in widths}
        )

    def join_rope(self) -> None:
        """A latent call is attention on q and k with their rotary dims appended."""
        if self.call.layout_kv.startswith("PA_NZ"):
            self.convert_cache("PA_BNBD")
        old = self.call
        joined = {name: np.concatenate([old[name], old[f"{name}_rope"]], -1) for name in "qk"}
        self._change("rope joined to q and k on the host", **joined, q_rope=None, k_rope=None)

    def align_bottom_right(self) -> None:
        """If a `q_offset` leaves the last keys unseen, shorter lengths may say the same."""
        old, right = self.call, self.call.window[1]
        if self.window is not None or right is None:
            return
        lengths = (old.queries.lengths + old.offsets + right).clip(0, old.keys.lengths)
        new = old.but(seqused_kv=lengths, q_offset=old.offsets)
        if bottom_right_window(new) is not None:
            self._change("q_offset given as shorter key lengths", **new.arguments)
            self._undo.append(lambda got: _moved(got, _TENSORS["kv"], new.place, new.place))

    def pack_rows_with_keys(self) -> None:
        """Move to TND without the rows and sequences that see no key.

        The masks must be a `window`, under which such rows come first.
        """
        old = self.call
        counts = np.array([has_key(old, b).sum() for b in range(old.batch)])
        skipped, kept = old.queries.lengths - counts, counts > 0
        for side, source, starts, lengths in (
            ("q", old.queries, old.queries.starts + skipped, counts),
            ("kv", old.keys, old.keys.starts, old.keys.lengths),
        ):
            rows = (x[kept] for x in (source.table, starts, source.room, lengths))
            self.move(side, "TND", Sequences(source.layout, source.pages, source.page_size, *rows))
        self.call = self.call.but(q_offset=(old.offsets + skipped)[kept])

    def fill_keyless_rows(self) -> None:
        """For an op that promises nothing on a row with no key: the host writes those rows."""
        found = _has_key(self.original)
        require(found.any(), "no query sees a key, so the op would compute nothing")
        if not found.all():
            self._fills_keyless_rows = True
            self.notes.append("rows that see no key were filled in on the host")

    def dense_mask(self) -> np.ndarray:
        """Every mask and length as one bool (B or 1, Nq or 1, Sq, Skv), True = hidden.

        A row with no key is shown key 0. It is zeroed, as is an unpaged key that no row sees, so
        that it disturbs nothing even if it held NaN.
        """
        call = self.call
        batch, heads = mask_axes(call)
        # A mask for each head must be one for each sequence too.
        if heads > 1 or not call.is_uniform:
            batch = call.batch
        shape = (batch, heads, call.queries.extent, call.keys.extent)
        require(np.prod(shape) <= MAX_MASK_BYTES, f"its dense mask, {shape}, would exceed 2 GiB")
        hidden = np.ones(shape, bool)
        for b in range(batch):
            hidden[b, :, : call.queries.lengths[b], : call.keys.lengths[b]] = ~call.visible(b)
        keyless, unseen = hidden.all(-1), hidden.all((1, 2))[:, None]
        hidden[..., 0] &= ~keyless
        blank = {"q": keyless, "dout": keyless}
        blank |= {} if call.keys.paged else {"k": unseen, "v": unseen}
        zeroed = {}
        for name in blank.keys() & call.arguments.keys():
            zeroed[name] = call[name].copy()
            rows = by_token(zeroed[name], call.place(name).layout)
            is_blank = np.broadcast_to(blank[name].swapaxes(1, 2), rows.shape[:3])
            rows[is_blank] = np.zeros((), rows.dtype)
        self._change(f"masks and lengths given as one dense mask {shape}", **zeroed)
        return hidden

    def block_table(self) -> np.ndarray:
        """The op may fetch entries that no length reaches, so they must name a block too."""
        keys = self.call.keys
        stray = (keys.table < 0) | (keys.table >= keys.pages)
        if stray.any():
            self.notes.append("unused block_table entries that name no block set to 0")
        return np.where(stray, 0, keys.table).astype(np.int32)

    def around(self, launch: Launch) -> Launch:
        """The launch of the repacked call, as one of the case."""
        return dataclasses.replace(
            launch, fetch=lambda result: self.restore(launch.fetch(result)), notes=self.notes
        )

    def restore(self, outputs: Arrays) -> Arrays:
        """The case's outputs: 0 in padding, and our -inf (or the sink) for Ascend's +inf LSE."""
        for undo in reversed(self._undo):
            outputs = outputs | undo(outputs)
        call = self.original
        outputs = outputs | _moved(outputs, _TENSORS["q"] + _TENSORS["kv"], call.place, call.place)
        places = call.queries.places()
        keyless = np.broadcast_to(~_has_key(call), (len(places[0]), call.heads))
        if self._fills_keyless_rows:
            token, head = keyless.nonzero()
            for name in outputs.keys() & {"out", "dq", "dq_rope"}:
                rows = by_token(outputs[name], call.place(name).layout)
                rows[places[0][token], places[1][token], head] = np.zeros((), rows.dtype)
        if "lse" in outputs:
            lse = by_token(outputs["lse"][..., None], call.layout_lse)[..., 0]
            marked = keyless & (self._fills_keyless_rows | np.isposinf(lse[places]))
            lse[places] = np.where(marked, call.arguments.get("sinks", -np.inf), lse[places])
            if "segment_ids" in call:
                lse[call["segment_ids"] < 0] = -np.inf
        if call["latent"] and "dv" in outputs:
            outputs["dk"] = np.array(as_float32(outputs["dk"]))
            outputs["dk"][..., : call.head_dim] += as_float32(outputs["dv"])
        return call.latent_gradients(outputs)


def _has_key(call: AttentionCall) -> np.ndarray:
    return np.concatenate([has_key(call, b) for b in range(call.batch)])


def _converted(array: np.ndarray, layout: str, wanted: str) -> np.ndarray:
    return np.ascontiguousarray(in_layout(by_token(array, layout), wanted))


def _transfer(
    array: np.ndarray, source: Sequences, target: Sequences, fill: float = 0
) -> np.ndarray:
    tokens = by_token(array, source.layout)
    moved = np.zeros((target.pages, target.page_size, *tokens.shape[2:]), array.dtype)
    if fill:
        moved[...] = fill
    moved[target.places()] = tokens[source.places()]
    return np.ascontiguousarray(in_layout(moved, target.layout))


def _moved(
    outputs: Arrays,
    names: tuple[str, ...],
    source: Callable[[str], Sequences],
    target: Callable[[str], Sequences],
) -> Arrays:
    return {
        name: _transfer(x[..., None], source(name), target(name), -np.inf)[..., 0]
        if name == "lse"
        else _transfer(x, source(name), target(name))
        for name, x in outputs.items()
        if name in names
    }


def _widened(array: np.ndarray, width: int) -> np.ndarray:
    wide = np.zeros((*array.shape[:-1], width), array.dtype)
    wide[..., : array.shape[-1]] = array
    return wide
