"""The expert layer's own faults. It also has those of `grouped_matmul.misrouting`."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from lab.faults import Fault
from lab.ops.grouped_matmul import misrouting
from npu_runner.core.signature import Arguments
from npu_runner.ops.moe import ACTIVATION


def listed(given: Arguments) -> Iterator[Fault]:
    yield from _of_activation(given)
    yield from _of_weights(given["weights"].astype(np.float32))
    yield from _of_padding(given["indices"], given["weights"], len(given["w_in"]))
    for name in ("b_in", "b_out"):
        if (bias := given.get(name)) is not None:
            fix = f"add each expert's {name} to its product, before the weights"
            yield Fault("bias-ignored", f"{name} is left out", fix, {name: 0 * bias}, name)
            if len(bias) > 1:
                first = {name: np.broadcast_to(bias[0], bias.shape)}
                yield Fault("wrong-bias", f"the first expert's {name} serves all", fix, first, name)
    for name in ("w_in_scale", "w_out_scale"):
        yield from misrouting.of_scale(name, given.get(name))
    yield from misrouting.lost_channels(given["x"], given["x"].shape[1])
    for kept, tile in misrouting.whole_tiles(given["w_out"].shape[1]).items():
        what = f"an expert's units past the last whole tile of {tile} are left out of the sum"
        yield misrouting.lost_tile(what, changes={"units": kept})


def _of_activation(given: Arguments) -> Iterator[Fault]:
    columns = np.arange(given["w_in"].shape[2])
    fix = "the gate is w_in's first half. Ascend's swiglu_quant ops need activate_left=True"
    swapped = {"order": np.roll(columns, len(columns) // 2)}
    yield Fault("gate-up-swapped", "gate and up are swapped", fix, swapped, "swapped gate and up")
    if len(columns) > 2:
        what, fix = "gate and up are taken as interleaved", "they are w_in's two halves"
        fix += "; gpt-oss's checkpoint interleaves them, and so does npu_clipped_swiglu by default"
        yield Fault("gate-up-interleaved", what, fix, {"order": columns.reshape(-1, 2).T.ravel()})
    name, *numbers = ACTIVATION
    own = given.get(name.name, name.default)
    fault = partial(Fault, "wrong-activation", fix="follow the formula in docs/kernels/moe.md")
    for other in filter(own.__ne__, name.choices):
        # The two GELUs differ by less than 16 bits can show.
        blind_to = "the activation" * ("silu" in (own, other))
        yield fault(f"the gate is a {other}", changes={name.name: other}, blind_to=blind_to)
    used = [row for row in numbers if given.get(row.name, row.default) != row.default]
    for row in used:
        yield fault(f"{row.name} is ignored", changes={row.name: row.default}, blind_to=row.name)
    if len(used) > 1:
        yield fault("the activation is a plain SwiGLU", changes={x.name: x.default for x in used})


def _of_weights(weights: np.ndarray) -> Iterator[Fault]:
    fault = partial(Fault, fix="multiply each expert's output by its weight, once")
    for name, what, changes, blind_to in (
        ("weights-twice", "are applied twice", {"weights": weights**2}, "weights applied twice"),
        ("weights-dropped", "are left out", {"weights": np.ones_like(weights)}, "the weights"),
        ("weights-on-input", "multiply x", {"weighs_input": True}, ""),
    ):
        yield fault(name, f"the weights {what}", changes=changes, blind_to=blind_to)
    with np.errstate(all="ignore"):
        shares = {"weights": weights / weights.sum(axis=1, keepdims=True)}
    yield fault("weights-renormalized", "the weights are divided by their sum", changes=shares)
    if (slots := weights.shape[1]) > 1:
        fault = partial(Fault, "weights-misplaced", fix="slot j of token t has weights[t, j]")
        what, changes = "a token's weights are in reverse order", {"weights": weights[:, ::-1]}
        yield fault(what, changes=changes, blind_to="the order of the weights")
        what = "slots are numbered j * T + t in one step, and t * k + j in another"
        for across in (weights.reshape(slots, -1).T, weights.T.reshape(-1, slots)):
            yield fault(what, changes={"weights": across})


def _of_padding(indices: np.ndarray, weights: np.ndarray, count: int) -> Iterator[Fault]:
    is_taken, clamped = misrouting.present(indices, count), indices.clip(0, count - 1)
    fault = partial(Fault, "padding-used", fix="select 0 for an index outside 0..E-1")
    if not is_taken.all():
        for what, used in (("is clamped", clamped), ("wraps around", indices % count)):
            yield fault(f"a padding index {what}", changes={"indices": used}, blind_to="padding")
        masked = {"indices": clamped, "weights": weights.astype(np.float32) * is_taken}
        yield fault("padding is multiplied by 0, which leaves its NaN", changes=masked)
    if indices.shape[1] > 1:
        fix = "add up all of a token's slots; a plain scatter keeps only one"
        last = np.where(indices == np.where(is_taken, indices, -1).max(1)[:, None], indices, -1)
        what = "only a token's highest expert counts"
        yield Fault("combine-overwrites", what, fix, {"indices": last})
