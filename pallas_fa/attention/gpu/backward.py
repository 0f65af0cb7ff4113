"""The backward pass: one kernel of five products, or two kernels when the bits must repeat."""

from __future__ import annotations

import jax

from pallas_fa.attention.gpu import tensors
from pallas_fa.attention.gpu.backward_keys import key_major_gradients
from pallas_fa.attention.gpu.backward_queries import query_gradient
from pallas_fa.attention.problem import Operands, Spec


def backward(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    operands: Operands,
    lse: jax.Array,
    delta: jax.Array,
    dout: jax.Array,
    interpret: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    saved = tensors.Saved(
        q=tensors.for_kernel(q, spec.layout_q),
        k=tensors.for_kernel(k, spec.layout_kv),
        v=tensors.for_kernel(v, spec.layout_kv),
        dout=tensors.for_kernel(dout, spec.layout_out),
        lse=tensors.statistic_for_kernel(lse),
        delta=tensors.statistic_for_kernel(delta),
    )
    dq, dk, dv = key_major_gradients(spec, saved, operands, interpret)
    if dq is None:
        dq = query_gradient(spec, saved, operands, interpret)
    return (
        tensors.from_kernel(dq, spec.layout_q, spec.head_dim),
        tensors.from_kernel(dk, spec.layout_kv, spec.head_dim),
        tensors.from_kernel(dv, spec.layout_kv, spec.head_dim_v),
    )
