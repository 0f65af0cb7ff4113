"""Attention as an op that devices can share: by sequences and by heads."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from pallas_fa.attention import layouts
from pallas_fa.attention.arguments import Extras
from pallas_fa.attention.problem import OPERAND_AXES, Spec
from pallas_fa.sharding import WHOLE, Op, Split, whole

# (spec, tensors, extras, plan) -> results. The tensors are q, k, v, and then lse, delta, dout.
type Step = Callable[[Spec, tuple[jax.Array, ...], Extras, object], Any]


def _tensor_labels(layout: str, tokens: str) -> str:
    """A cache's pages are whole, since any sequence may name any page."""
    labels = {"B": "b", "N": "h", "S": tokens}
    return "".join(labels.get(axis, WHOLE) for axis in layouts.AXES[layout])


def _operand_labels(name: str, shape: tuple[int, ...], batch: str) -> str:
    labels = OPERAND_AXES[name].replace("b", batch).ljust(len(shape), WHOLE)
    return "".join(label if size > 1 else WHOLE for label, size in zip(labels, shape, strict=True))


def as_op(
    step: Step,
    spec: Spec,
    tensors: tuple[jax.Array, ...],
    extras: Extras,
    plan: object,
    tokens: str = WHOLE,
) -> Op:
    """`step` as an op. It gives (out, lse) for three tensors, and (dq, dk, dv) for six.

    `tokens` labels the token axes, for a step that communicates along them.
    """
    backward = len(tensors) > 3
    ragged = spec.layout_q == "TND"
    batch = WHOLE if ragged else "b"  # ragged sequences do not end where shards would
    q, kv, out = (
        _tensor_labels(x, tokens) for x in (spec.layout_q, spec.layout_kv, spec.layout_out)
    )
    kv = kv.replace("h", "H")
    rows = "h." if ragged else "bh" + tokens
    extra_labels = Extras(
        jax.tree.map(lambda x: batch * x.ndim, extras.lengths),
        {name: _operand_labels(name, x.shape, batch) for name, x in extras.arrays.items()},
    )

    def on_shard(split: Split, tensors: tuple[jax.Array, ...], extras: Extras, plan: object) -> Any:
        if not split:
            return step(spec, tensors, extras, plan)
        queries, keys, values, *rest = tensors
        sequences, _, heads, _ = layouts.logical_shape(spec.layout_q, queries.shape)
        select = _kv_head_selector(spec, split, heads, keys.shape[kv.index("H")])
        own = select((keys, values))
        local = dataclasses.replace(
            spec,
            batch=spec.batch if ragged else sequences,
            heads_q=heads,
            heads_kv=own[0].shape[kv.index("H")],
        )
        # A plan is for the whole call, so each shard makes its own.
        results = step(local, (queries, *own, *rest), extras, None)
        if not backward:
            return results
        return results[0], *jax.linear_transpose(select, (keys, values))(results[1:])[0]

    inputs = (q, kv, kv, rows, rows, out)[: len(tensors)], extra_labels, whole(plan)
    return Op(
        on_shard, inputs, (q, kv, kv) if backward else (out, rows if spec.return_lse else None)
    )


def _kv_head_selector(
    spec: Spec, split: Split, heads_q: int, heads_kv: int
) -> Callable[[Any], Any]:
    """Picks from a shard's `heads_kv` KV heads those that its `heads_q` query heads use.

    That is all of them, unless the query heads are cut finer than the KV heads could be.
    """
    if heads_kv == 1 or heads_q == heads_kv * spec.group:
        return lambda tensors: tensors
    first = jax.lax.axis_index(split["h"]) * heads_q
    used = (first + jnp.arange(0, heads_q, math.gcd(heads_q, spec.group))) // spec.group % heads_kv
    axis = layouts.AXES[spec.layout_kv].index("N")
    return lambda tensors: tuple(jnp.take(x, used, axis, mode="clip") for x in tensors)
