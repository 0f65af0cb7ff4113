"""jit, grad, vmap and sharding, written once for every backend."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_fa import backends, sharding
from pallas_fa.attention.arguments import Extras
from pallas_fa.attention.layouts import swap_lse_order
from pallas_fa.attention.parallel import shards
from pallas_fa.attention.problem import OPERAND_AXES, PADDED_LAYOUTS, Spec

BACKENDS = MappingProxyType(
    {
        "gpu": "pallas_fa.attention.gpu",
        "tpu": "pallas_fa.attention.tpu",
        "xla": "pallas_fa.attention.xla",
    }
)

type Tensors = tuple[jax.Array, ...]  # q, k, v; and for the backward pass lse, delta, dout
type Results = tuple[jax.Array, jax.Array | None]  # out, and the LSE if the call returns it
type Step = Callable[..., Any]  # (call, tensors, extras, plan) -> a tuple of arrays


class Call(NamedTuple):
    """All that is fixed at compile time."""

    spec: Spec
    backend: str
    interpret: bool

    @property
    def module(self) -> ModuleType:
        return backends.load(BACKENDS, self.backend)

    def with_spec(self, **changes: Any) -> Call:
        return self._replace(spec=dataclasses.replace(self.spec, **changes))


def _forward(call: Call, tensors: Tensors, extras: Extras, plan: object) -> Results:
    operands = extras.operands(call.spec)
    out, lse = call.module.forward(call.spec, *tensors, operands, plan, call.interpret)
    return out, lse if call.spec.return_lse else None


def _backward(call: Call, tensors: Tensors, extras: Extras, plan: None) -> Tensors:
    operands = extras.operands(call.spec)
    return tuple(
        call.module.backward(call.spec, *tensors[:3], operands, *tensors[3:], call.interpret)
    )


def _as_op(function: Step, call: Call, *arguments: Any) -> sharding.Op:
    """`function(call, *arguments)`, as an op that is given the call of one shard."""
    return shards.as_op(
        lambda spec, *own: function(call._replace(spec=spec), *own), call.spec, *arguments
    )


def _on_devices(step: Step, call: Call, *arguments: Any) -> Any:
    op = _as_op(functools.partial(_launch, step), call, *arguments)
    return sharding.over_auto_axes(op, *arguments)


def _launch(step: Step, call: Call, *arguments: Any) -> Any:
    """`step(call, *arguments)`, with a batching rule that asks nothing of the backend."""
    run = jax.custom_batching.custom_vmap(functools.partial(step, call))

    @run.def_vmap
    def rule(size: int, mapped: Any, *arguments: Any) -> Any:
        tensors, extras, plan = arguments
        padded = call.spec.layout_kv in PADDED_LAYOUTS
        by_batch = all(OPERAND_AXES[name][0] == "b" for name, m in mapped[1].arrays.items() if m)
        if size and padded and plan is None and all(mapped[0]) and by_batch:
            results = _fold_into_batch(step, call, size, tensors, extras, mapped[1])
        else:
            results = _loop_over(step, call, arguments, jax.tree.leaves(mapped))
        return results, jax.tree.map(lambda _: True, results)

    with backends.own_settings():
        return run(*arguments)


def _fold_into_batch(
    step: Step, call: Call, size: int, tensors: Tensors, extras: Extras, mapped: Extras
) -> Any:
    """One launch, with the mapped axis folded into the batch axis."""
    batch = call.spec.batch

    def fold(x: jax.Array, is_mapped: bool = True) -> jax.Array:
        x = x if is_mapped else x[None]
        x = x[:, None] if x.ndim == 1 else x  # one offset or prefix for the whole batch
        return jnp.broadcast_to(x, (size, batch, *x.shape[2:])).reshape(size * batch, *x.shape[2:])

    lengths, arrays = jax.tree.map(fold, extras.lengths, mapped.lengths), dict(extras.arrays)
    for name, x in arrays.items():
        if mapped.arrays[name] or (OPERAND_AXES[name][0] == "b" and x.shape[0] != 1):
            arrays[name] = fold(x, mapped.arrays[name])
    folded = call.with_spec(batch=size * batch)
    results = _launch(step, folded, tuple(map(fold, tensors)), Extras(lengths, arrays), None)
    return jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), results)


def _loop_over(step: Step, call: Call, arguments: Any, mapped: list[bool]) -> Any:
    """A loop of launches, which share what is not mapped (a cache, say) without copying it."""
    leaves, tree = jax.tree.flatten(arguments)

    def one(slices: list[Any]) -> Any:
        merged = [whole if x is None else x for x, whole in zip(slices, leaves, strict=True)]
        return _launch(step, call, *jax.tree.unflatten(tree, merged))

    return jax.lax.map(one, [x if m else None for x, m in zip(leaves, mapped, strict=True)])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(call: Call, tensors: Tensors, extras: Extras, plan: object) -> Results:
    return _on_devices(_forward, call, tensors, extras, plan)


def _attend_fwd(call: Call, tensors: Tensors, extras: Extras, plan: object) -> Any:
    if call.spec.paged and call.backend != "xla":
        raise NotImplementedError(
            f"backend={call.backend!r} has no gradient for layout_kv={call.spec.layout_kv!r}; "
            "use BSND, BNSD or TND keys, or backend='xla'"
        )
    out, lse = _on_devices(_forward, call.with_spec(return_lse=True), tensors, extras, plan)
    return (out, lse if call.spec.return_lse else None), (tensors, extras, out, lse)


def _attend_bwd(call: Call, residuals: Any, cotangents: Results) -> Any:
    tensors, extras, out, lse = residuals
    dout, dlse = cotangents
    delta = row_deltas(call.spec.layout_out, out, lse, dout, dlse)
    gradients = tensor_gradients(call, (*tensors, lse, delta, dout), extras)
    darrays = dict.fromkeys(extras.arrays)
    if "sinks" in darrays:
        darrays["sinks"] = sink_gradient(extras.arrays["sinks"], lse, delta)
    return gradients, Extras(None, darrays), None  # type: ignore[arg-type]


_attend.defvjp(_attend_fwd, _attend_bwd)


def row_deltas(
    layout_out: str, out: jax.Array, lse: jax.Array, dout: jax.Array, dlse: jax.Array | None
) -> jax.Array:
    """rowsum(out * dout) - dlse, shaped like the LSE: FlashAttention's D."""
    terms = out.astype(jnp.float32) * dout.astype(jnp.float32)
    delta = swap_lse_order(layout_out, terms.sum(-1))
    # Padding and empty rows are dropped by selection: their cotangents may be NaN.
    return jnp.where(lse != -jnp.inf, delta if dlse is None else delta - dlse, 0)


def tensor_gradients(call: Call, tensors: Tensors, extras: Extras) -> Tensors:
    """dq, dk and dv. The LSE may cover more keys than these, and the result is then their share."""
    return _on_devices(_backward, call, tensors, extras, None)


def sink_gradient(sinks: jax.Array, lse: jax.Array, delta: jax.Array) -> jax.Array:
    by_row = jax.lax.broadcast_in_dim(sinks, lse.shape, (lse.ndim - 2,))
    terms = jnp.where(lse != -jnp.inf, -jnp.exp(by_row - lse) * delta, 0)
    return terms.sum(-1).reshape(-1, len(sinks)).sum(0)


@functools.partial(jax.jit, static_argnums=0)
def attend(call: Call, tensors: Tensors, extras: Extras, plan: object) -> Results:
    """(out, lse), the LSE being None unless the call asks for it."""
    op = _as_op(_attend, call, tensors, extras, plan)
    return sharding.over_explicit_axes(op, tensors, extras, plan)
