"""Faults in reading the tensors and in forming the scores."""

import math
from collections.abc import Iterator

import numpy as np

from lab.ops.attention.explain.trial import Trial
from lab.verdicts.findings import Cause

# Each layout with its token and head axes exchanged.
_SWAPPED = {"BSND": "BNSD", "BNSD": "BSND", "TND": "NTD"}
_SWAPPED |= {"PA_BBND": "PA_BNBD", "PA_BNBD": "PA_BBND"}


def _misread(array: np.ndarray) -> np.ndarray:
    """The tensor that this memory holds if it is read with the token and head axes exchanged."""
    return array.reshape(array.swapaxes(-3, -2).shape).swapaxes(-3, -2)


def layout(trial: Trial) -> Iterator[Trial]:
    call = trial.call
    fix = "transpose, do not reshape; or pass the layout that the tensors really have"
    for names in (
        ("q", "k", "v", "out"),
        ("q", "k", "v"),
        ("k", "v"),
        ("q", "out"),
        ("q",),
        ("out",),
    ):
        real = call.place(names[0]).layout
        if any(call.place(name).layout not in _SWAPPED for name in names):
            continue
        both = [*names, *(f"d{name}" for name in names)]
        changes = {name: _misread(call[name]) for name in both if name in call}
        outputs = {name: _misread(trial.outputs[name]) for name in both if name in trial.outputs}
        what = f"the memory of {', '.join(names)} is taken as {_SWAPPED[real]}, and it is {real}"
        yield trial.suppose(Cause("layout-misread", what, fix), outputs, **changes)
    if {call.layout, call.layout_kv, call.layout_out} in ({"BSND"}, {"BNSD"}):
        other = _SWAPPED[call.layout]
        cause = Cause(
            "layout-misread",
            f"the {call.layout} tensors are taken as {other}, so heads and tokens change roles",
            f"pass layout={call.layout!r}, or transpose: PyTorch takes BNSD, and JAX BSND",
        )
        lse = {name: x.swapaxes(1, 2) for name, x in trial.outputs.items() if name == "lse"}
        yield trial.suppose(cause, lse, layout=other, layout_kv=other, layout_out=other)
    if call.layout_kv.startswith("PA_NZ"):
        yield from _nz(trial)
    if call["k"].shape == call["v"].shape:
        cause = Cause("k-v-swapped", "k and v are exchanged", "pass q, k, v in that order")
        swapped = {
            a: trial.outputs[b] for a, b in (("dk", "dv"), ("dv", "dk")) if b in trial.outputs
        }
        yield trial.suppose(cause, swapped, k=call["v"], v=call["k"])


def _nz(trial: Trial) -> Iterator[Trial]:
    call, page = trial.call, trial.call.page_size
    for other in ("PA_NZ", "PA_NZ_TOKENS", "PA_BNBD"):
        changes = {}
        for name in "kv":
            dim = call.head_dim if name == "k" else call.head_dim_v
            inner = {"PA_NZ": (-1, page, 16), "PA_NZ_TOKENS": (-1, dim, 16), "PA_BNBD": (page, dim)}
            if other != call.layout_kv and (other != "PA_NZ" or dim % 16 == 0):
                changes[name] = call[name].reshape(*call[name].shape[:2], *inner[other])
        cause = Cause(
            "layout-misread",
            f"the {call.layout_kv} cache is taken as {other}",
            "a head's page is (D/16, block_size, 16) in PA_NZ, and (block_size/16, D, 16) in "
            "PA_NZ_TOKENS",
        )
        if len(changes) == 2:
            yield trial.suppose(cause, layout_kv=other, **changes)


def head_pairing(trial: Trial) -> Iterator[Trial]:
    call = trial.call
    if call.kv_heads == 1:
        return
    fix = f"pair query head h with KV head h // {call.group}: repeat_interleave, not repeat or tile"
    if call.group > 1:
        # Putting the query heads in this order makes the right pairing the backend's.
        order = np.argsort(np.arange(call.heads) % call.kv_heads, kind="stable")
        outputs = {
            name: x.take(order, call.head_axis(name) - 4 * (name == "dbias"))
            for name, x in trial.outputs.items()
            if name in trial.well_shaped(name) and "Nq" in call.axes(name)
            if name != "dbias" or x.shape[-3:-2] == (call.heads,)
        }
        what = f"query head h uses KV head h % {call.kv_heads}"
        yield trial.suppose(Cause("gqa-pairing", what, fix), outputs, **call.take("Nq", order))
    first = {
        name: np.broadcast_to(call[name].take([0], call.head_axis(name)), call[name].shape)
        for name in "kv"
    }
    yield trial.suppose(Cause("gqa-first-head", "every query head uses KV head 0", fix), **first)


def wrong_scale(trial: Trial, value: float, how: str) -> Trial:
    right = trial.call.scale
    fix = f"pass scale={right:.9g}"
    if value == 1.0:
        fix += ". Ascend's softmax_scale defaults to 1.0; PyTorch's and JAX's to 1/sqrt(D)"
    what = f"the scale is {value:.6g} ({how}), not {right:.6g}"
    return trial.suppose(Cause("wrong-scale", what, fix), scale=value)


def scale(trial: Trial) -> Iterator[Trial]:
    call = trial.call
    right, dim = call.scale, call.head_dim
    seen = [right]
    for value, how in (
        (1.0, "no scaling"),
        (dim**-0.5, "the default, 1/sqrt(D)"),
        (right**2, "applied twice"),
        (right * dim**-0.5, "applied on top of 1/sqrt(D)"),
        (right * math.log(2), "exp2 without the factor log2(e)"),
        (right / math.log(2), "the factor log2(e) with exp, not exp2"),
        (call.head_dim_v**-0.5, "from v's head dim"),
        (2.0 ** (-math.ceil(math.log2(dim)) / 2), "from a padded head dim"),
        ((dim * call.heads) ** -0.5, "from the hidden size"),
        (1 / right if right else 0.0, "divided by, not multiplied"),
        (0.0, "0 taken literally"),
        (float(np.asarray(right, call["q"].dtype)), f"rounded to {call['q'].dtype}"),
    ):
        if not any(math.isclose(value, other, rel_tol=1e-6) for other in seen):
            seen.append(value)
            yield wrong_scale(trial, value, how)


def softcap(trial: Trial) -> Iterator[Trial]:
    if cap := trial.call["softcap"]:
        fix = f"make the scores {cap:g} * tanh(scale * q.k / {cap:g}), then mask them"
        yield trial.suppose(Cause("softcap-ignored", "softcap is ignored", fix), softcap=None)
        cause = Cause("softcap-before-scale", "the softcap is applied before the scale", fix)
        yield trial.suppose(cause, softcap=cap * abs(trial.call.scale))


def sinks(trial: Trial) -> Iterator[Trial]:
    call = trial.call
    if "sinks" not in call:
        return
    values = np.asarray(call["sinks"], np.float64)
    fix = "add exp(sinks[h]) to the softmax denominator once, unscaled"
    yield trial.suppose(Cause("sinks-dropped", "sinks are ignored", fix), sinks=None)
    for count in (2, 3, 4, 8, 16):
        cause = Cause(
            "sinks-counted-twice",
            f"each sink is counted {'twice' if count == 2 else f'{count} times'}",
            "when the keys are split and merged, give the sinks to one part only",
        )
        yield trial.suppose(cause, sinks=values + math.log(count))
    for factor, what in (
        (call.scale, "sinks are multiplied by the softmax scale"),
        (math.log(2), "sinks go into exp2 without the factor log2(e)"),
    ):
        yield trial.suppose(Cause("sinks-scaled", what, fix), sinks=values * factor)
    if call.group > 1:
        cause = Cause("sinks-by-key-head", "sinks are indexed by KV head", "index by query head")
        yield trial.suppose(cause, sinks=values[np.arange(call.heads) // call.group])
