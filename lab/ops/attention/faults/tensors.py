"""Faults in reading q, k and v: their layout, their heads, and an 8-bit or latent cache."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np

from lab.ops.attention.faults.fault import Fault, Outputs, mapped, only, scaled
from lab.ops.attention.reference.head import Head
from npu_runner.ops.attention.call import AttentionCall

# Each layout with its token and head axes exchanged.
_SWAPPED = {"BSND": "BNSD", "BNSD": "BSND", "TND": "NTD"}
_SWAPPED |= {"PA_BBND": "PA_BNBD", "PA_BNBD": "PA_BBND"}


def _misread(array: np.ndarray) -> np.ndarray:
    """The tensor that this memory holds if it is read with the token and head axes exchanged."""
    return array.reshape(array.swapaxes(-3, -2).shape).swapaxes(-3, -2)


def _misread_outputs(names: list[str], outputs: Outputs) -> Outputs:
    return {name: _misread(x) if name in names else x for name, x in outputs.items()}


def layout(call: AttentionCall) -> Iterator[Fault]:
    misread = partial(Fault, "layout-misread")
    fix = "transpose, do not reshape; or pass the layout that the tensors really have"
    for names in map(str.split, ("q k v out", "q k v", "k v", "q out", "q", "out")):
        if all(call.place(name).layout in _SWAPPED for name in names):
            real, both = call.place(names[0]).layout, [*names, *(f"d{name}" for name in names)]
            what = (
                f"the memory of {', '.join(names)} is taken as {_SWAPPED[real]}, and it is {real}"
            )
            changes = mapped(_misread, *(name for name in both if name in call))
            yield misread(what, fix, changes, arrange=partial(_misread_outputs, both))
    if {call.layout, call.layout_kv, call.layout_out} in ({"BSND"}, {"BNSD"}):
        other = _SWAPPED[call.layout]
        yield misread(
            f"the {call.layout} tensors are taken as {other}, so heads and tokens change roles",
            f"pass layout={call.layout!r}, or transpose: PyTorch takes BNSD, and JAX BSND",
            dict.fromkeys(("layout", "layout_kv", "layout_out"), other),
            arrange=lambda got: {n: x.swapaxes(1, 2) if n == "lse" else x for n, x in got.items()},
        )
    fix = (
        "a head's page is (D/16, block_size, 16) in PA_NZ, and (block_size/16, D, 16) in "
        "PA_NZ_TOKENS"
    )
    for other in ("PA_NZ", "PA_NZ_TOKENS", "PA_BNBD") if "NZ" in call.layout_kv else ():
        if other != call.layout_kv:
            what = f"the {call.layout_kv} cache is taken as {other}"
            yield misread(what, fix, partial(_cache_taken_as, other))
    if call["k"].shape == call["v"].shape and not call["latent"]:
        swap = {"dk": "dv", "dv": "dk"}
        yield Fault(
            *("k-v-swapped", "k and v are exchanged", "pass q, k, v in that order"),
            {"k": call["v"], "v": call["k"]},
            arrange=lambda got: {swap.get(name, name): x for name, x in got.items()},
        )


def _cache_taken_as(layout: str, call: AttentionCall) -> dict[str, object]:
    page, changes = call.page_size, {}
    for name, dim in (("k", call.head_dim), ("v", call.head_dim_v)):
        inner = {"PA_NZ": (-1, page, 16), "PA_NZ_TOKENS": (-1, dim, 16), "PA_BNBD": (page, dim)}
        changes[name] = call[name].reshape(*call[name].shape[:2], *inner[layout])
    return changes | {"layout_kv": layout}


def head_pairing(call: AttentionCall) -> Iterator[Fault]:
    if call.kv_heads == 1:
        return
    # Putting the query heads in this order makes the right pairing the backend's.
    order = np.argsort(np.arange(call.heads) % call.kv_heads, kind="stable")

    def reordered(name: str, x: np.ndarray) -> np.ndarray:
        if "Nq" not in (axes := call.axes(name)):
            return x
        axis = axes.index("Nq") - len(axes)
        return x.take(order, axis) if x.ndim >= -axis and x.shape[axis] == call.heads else x

    def first(call: AttentionCall) -> dict[str, np.ndarray]:
        heads = {name: call[name].take([0], call.head_axis(name)) for name in "kv"}
        return {name: np.broadcast_to(x, call[name].shape) for name, x in heads.items()}

    def next_head(head: Head) -> Head:
        kv_head = (int(head.terms.head[0]) // call.group + 1) % call.kv_heads
        keys = head.stored_keys(kv_head, len(head.keys.k))
        return only(replace(head, keys=keys), head.rows.n_keys > 0)

    fix = f"pair query head h with KV head h // {call.group}: repeat_interleave, not repeat or tile"
    if call.group > 1:
        yield Fault(
            *("gqa-pairing", f"query head h uses KV head h % {call.kv_heads}", fix),
            lambda call: call.take("Nq", order),
            arrange=lambda got: {name: reordered(name, x) for name, x in got.items()},
        )
    yield Fault("gqa-first-head", "every query head uses KV head 0", fix, first)
    yield Fault(blind_to="head-pairing", plant=next_head, least_keys=1)


def quantised_cache(call: AttentionCall) -> Iterator[Fault]:
    if call["k"].itemsize > 1:
        return
    fix = "real = stored * scale, with k_scale for k and v_scale for v"
    given = tuple(name for name in ("k_scale", "v_scale", "k_rope_scale") if name in call)
    for names in filter(None, dict.fromkeys([given, *zip(given)])):
        for kind, how, change in (
            ("ignored", "is ignored", lambda x: np.float32(1)),
            ("inverted", "divides, and should multiply", lambda x: 1 / np.float32(x)),
            ("broadcast", "is read as one number, its first", lambda x: x.flat[0]),
        ):
            what = f"{' and '.join(names)}: the scale {how}"
            yield Fault(f"cache-scale-{kind}", what, fix, mapped(change, *names))
    if call["latent"] and np.shape(call["k_scale"])[-1:] > (1,):
        what = "a token's first scale is used for all its channels"
        first = mapped(lambda x: x[..., :1], "k_scale", "v_scale")
        yield Fault("cache-scale-blocks", what, "give each block of channels its own", first)
    swapped = {"k_scale": call["v_scale"], "v_scale": call["k_scale"]}
    yield Fault("cache-scales-swapped", "k_scale and v_scale are exchanged", fix, swapped)
    others = (np.uint8,) if call["k"].dtype == np.int8 else (ml_dtypes.float8_e4m3fnuz, np.int8)
    for dtype in map(np.dtype, others):
        what, read = f"the cache is read as {dtype}", {n: call[n].view(dtype) for n in "kv"}
        yield Fault("cache-dtype", what, f"it is {call['k'].dtype}", read)


def rope(call: AttentionCall) -> Iterator[Fault]:
    fix = "the score is scale * (q.kv + q_rope.k_rope)"
    ways = ("ignored", "left out", 0.0), ("unscaled", "not scaled", 1 / (call.scale or 1))
    for name, how, factor in ways if "k_rope" in call else ():
        what = f"the rotary part of the score is {how}"
        yield Fault(f"rope-{name}", what, fix, scaled("q_rope", factor))
