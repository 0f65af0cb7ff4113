"""Attention as an op that devices can share: by sequences and by heads."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_fa.attention import layouts
from pallas_fa.attention.arguments import AuxTensors
from pallas_fa.attention.problem import Spec
from pallas_fa.sharding import WHOLE, Op, Split, whole

_SCORE_SHAPED = ("mask", "bias", "dropout_mask")

# (spec, tensors, aux, plan) -> results. The tensors are q, k, v, and then lse, delta, dout.
type Step = Callable[[Spec, tuple[jax.Array, ...], AuxTensors, object], Any]


def as_op(
    step: Step,
    spec: Spec,
    tensors: tuple[jax.Array, ...],
    aux: AuxTensors,
    plan: object,
    tokens: str = WHOLE,
) -> Op:
    """`step` as an op. It gives `Results` for three tensors, and a backend's gradients for six.

    `tokens` labels the token axes, for a step that communicates along them.
    """
    backward = len(tensors) > 3
    ragged = spec.layout_q == "TND"
    batch = WHOLE if ragged else "b"  # ragged sequences do not end where shards would
    shared = str.maketrans({"b": batch, "q": tokens, "k": tokens})
    q, kv, out = (
        layouts.tensor_roles(*x).translate(shared)
        for x in ((spec.layout_q, "hq"), (spec.layout_kv, "Hk"), (spec.layout_out, "hq"))
    )
    rows = "h." if ragged else "bh" + tokens

    def operand_labels(name: str, shape: tuple[int, ...]) -> str:
        roles = layouts.operand_roles(spec, name, len(shape))
        roles = "".join(role if n != 1 else WHOLE for role, n in zip(roles, shape, strict=True))
        if name in _SCORE_SHAPED:  # a device has its own queries against all keys
            roles = roles.replace("k", WHOLE)
        return roles.translate(shared)

    labels = {name: operand_labels(name, x.shape) for name, x in aux.arrays.items()}
    aux_labels = AuxTensors(jax.tree.map(lambda x: batch * x.ndim, aux.lengths), labels)

    def on_shard(
        split: Split, tensors: tuple[jax.Array, ...], aux: AuxTensors, plan: object
    ) -> Any:
        if not split:
            return step(spec, tensors, aux, plan)
        queries, keys, values, *rest = tensors
        sequences, _, heads, _ = layouts.logical_shape(spec.layout_q, queries.shape)
        select = _kv_head_selector(spec, split, heads, keys.shape[kv.index("H")])

        def select_kv(*arrays: jax.Array) -> tuple[jax.Array, ...]:
            return tuple(select(x, kv) for x in arrays)

        local_kv = select_kv(keys, values)
        arrays = {name: select(x, labels[name]) for name, x in aux.arrays.items()}
        local = dataclasses.replace(
            spec,
            batch=spec.batch if ragged else sequences,
            heads_q=heads,
            heads_kv=local_kv[0].shape[kv.index("H")],
        )
        # A plan is for the whole call, so each shard makes its own.
        results = step(local, (queries, *local_kv, *rest), aux._replace(arrays=arrays), None)
        if not backward:
            return results
        return (
            results[0],
            *jax.linear_transpose(select_kv, keys, values)(results[1:3]),
            *results[3:],
        )

    inputs = (q, kv, kv, rows, rows, out)[: len(tensors)], aux_labels, whole(plan)
    others = (labels["bias"],) if spec.bias_grad else (q, kv) if spec.rope_dim else ()
    gradients = q, kv, kv, *others
    lse = rows if spec.return_lse else None
    return Op(
        on_shard, inputs, gradients if backward else (out, lse, lse if spec.split_lse else None)
    )


def _kv_head_selector(
    spec: Spec, split: Split, heads_q: int, heads_kv: int
) -> Callable[[jax.Array, str], jax.Array]:
    """Picks from a shard's `heads_kv` KV heads those that its `heads_q` query heads use.

    That is all of them, unless the query heads are cut finer than the KV heads could be.
    """
    if heads_kv == 1 or heads_q == heads_kv * spec.group:
        return lambda x, labels: x
    first = jax.lax.axis_index(split["h"]) * heads_q
    used = (first + jnp.arange(0, heads_q, math.gcd(heads_q, spec.group))) // spec.group % heads_kv
    return lambda x, labels: (
        jnp.take(x, used, labels.index("H"), mode="clip") if "H" in labels else x
    )
