"""The delta rule as an `Op`: its passes, their sharding and vmap rules, and its gradient.

The arrays of a pass are (tokens, lengths, initial state), and backwards also the checkpoints and
the results' gradients. The results are (out, state, checkpoints).
"""

import dataclasses
import functools
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from pallas_fa import _op, backends, sharding
from pallas_fa.delta_rule.problem import Lengths, Spec, Tokens

BACKENDS = {"gpu": "pallas_fa.delta_rule.gpu.passes", "xla": "pallas_fa.delta_rule.xla"}
# The axes before the channels, as `sharding.Op` labels them. Tokens are never sharded.
LAYOUTS = {"BSND": "b.h", "BNSD": "bh.", "TND": ".h"}


@dataclasses.dataclass(frozen=True)
class Options:
    """What is the same on every shard."""

    layout: str
    scale: float
    normalize_qk: bool
    return_state: bool
    segment: int | None = None


def describe(options: Options, tokens: Tokens[Any], lengths: Lengths[Any], initial: Any) -> Spec:
    axes, ragged = LAYOUTS[options.layout], options.layout == "TND"
    q, v = (dict(zip(axes + "d", x.shape, strict=True)) for x in (tokens.q, tokens.v))
    return Spec(
        sequences=v["b"] if lengths.cu_seqlens is None else lengths.cu_seqlens.shape[0] - 1,
        extent=v["."],
        heads_k=q["h"],
        heads_v=v["h"],
        dim_k=q["d"],
        dim_v=v["d"],
        per_channel=tokens.g.shape[len(axes) :] not in ((), (1,)),
        heads_first=options.layout == "BNSD",
        scale=options.scale,
        normalize_qk=options.normalize_qk,
        return_state=options.return_state,
        ragged=ragged,
        pool=None if lengths.slots is None else initial.shape[0],
        segment=options.segment,
    )


def _with_four_axes(options: Options, x: jax.Array) -> jax.Array:
    x = x[None] if options.layout == "TND" else x
    return x if x.ndim == 4 else x[..., None]


def _forward(
    module: ModuleType, options: Options, tokens: Tokens[jax.Array], *rest: Any, interpret: bool
) -> tuple[jax.Array, jax.Array | None, jax.Array | None]:
    own = jax.tree.map(functools.partial(_with_four_axes, options), tokens)
    out, *states = module.forward(describe(options, tokens, *rest), own, *rest, interpret)
    return out.reshape(tokens.v.shape), *states


def _backward(
    module: ModuleType, options: Options, *arrays: Any, interpret: bool
) -> tuple[Tokens[jax.Array], jax.Array | None]:
    tokens, lengths, initial, checkpoints, dout, dstate = arrays
    spec = describe(options, tokens, lengths, initial)
    own, dout = jax.tree.map(functools.partial(_with_four_axes, options), (tokens, dout))
    gradients, dinitial = module.backward(
        spec, own, lengths, initial, checkpoints, dout, dstate, interpret
    )
    return jax.tree.map(
        lambda dx, x: dx.reshape(x.shape).astype(x.dtype), gradients, tokens
    ), dinitial


def _unsupported(backend: str, options: Options, *arrays: Any) -> str | None:
    module, gradient = backends.load(BACKENDS, backend), len(arrays) > 3
    return module.unsupported(describe(options, *arrays[:3]), arrays[0], gradient)


def _shard(launch: _op.Launch, options: Options, *arrays: Any) -> sharding.Op:
    tokens, lengths, initial, *cotangents = arrays
    spec = describe(options, tokens, lengths, initial)
    # Ragged sequences do not end where shards would, and any sequence may own any slot of a pool.
    batch = sharding.WHOLE if spec.ragged or spec.pool is not None else "b"
    axes = LAYOUTS[options.layout].replace("b", batch)
    keys, values, state = axes.replace("h", "H") + ".", axes + ".", batch + "h.."
    own = Tokens(keys, keys, values, values[: tokens.g.ndim], axes)
    first, last = None if initial is None else state, state if options.return_state else None

    def on_shard(split: sharding.Split, tokens: Tokens[jax.Array], *rest: Any) -> Any:
        axis = axes.index("h")
        heads_k, heads_v = tokens.k.shape[axis], tokens.v.shape[axis]
        if heads_k == 1 or heads_v == heads_k * spec.group:
            return launch(options, tokens, *rest)
        # The value heads are cut finer than the key heads could be, so a shard picks its own.
        heads = jax.lax.axis_index(split["h"]) * heads_v + jnp.arange(
            0, heads_v, math.gcd(heads_v, spec.group)
        )

        def pick(x: Tokens[jax.Array]) -> Tokens[jax.Array]:
            q, k = (jnp.take(y, heads // spec.group % heads_k, axis, mode="clip") for y in x[:2])
            return x._replace(q=q, k=k)

        results = launch(options, pick(tokens), *rest)
        return (
            (*jax.linear_transpose(pick, tokens)(results[0]), results[1]) if cotangents else results
        )

    inputs = own, jax.tree.map(lambda _: batch, lengths), first
    checkpoints = batch + ".h.." if spec.segment else None
    if cotangents:
        return sharding.Op(on_shard, (*inputs, checkpoints, values, last), (own, first))
    return sharding.Op(on_shard, inputs, (values, last, checkpoints))


def _vmap(launch: _op.Launch, options: Options, size: int, mapped: Any, *arrays: Any) -> Any:
    """A mapped axis is just more sequences, unless they are ragged or share a pool."""
    if options.layout == "TND" or arrays[1].slots is not None or not size:
        return _op.loop(launch, options, size, mapped, *arrays)

    def fold(x: jax.Array, is_mapped: bool) -> jax.Array:
        return jax.lax.collapse(x if is_mapped else jax.lax.broadcast(x, (size,)), 0, 2)

    results = launch(options, *jax.tree.map(fold, arrays, tuple(mapped)))
    return jax.tree.map(lambda x: x.reshape(size, len(x) // size, *x.shape[1:]), results)


_FORWARD, _BACKWARD = (_op.Pass(_shard, _unsupported, run, _vmap) for run in (_forward, _backward))


def _fwd(call: _op.Call, *primals: Any) -> tuple[Any, Any]:
    arrays = custom_vjp_primal_tree_values(primals)
    spec = describe(call.spec, *arrays)
    # The kernels resume from checkpoints. "xla" makes its own in its backward pass.
    own = call if call.backend == "xla" else call.with_spec(segment=spec.choose_segment())
    out, state, checkpoints = own.differentiable(*arrays)
    return (out, state, checkpoints if spec.segment else None), (*arrays, checkpoints)


def _bwd(call: _op.Call, arrays: Any, cotangents: Any) -> Any:
    dout, dstate, _ = cotangents
    if arrays[3] is not None:
        call = call.with_spec(segment=describe(call.spec, *arrays[:3]).choose_segment())
    if isinstance(dstate, SymbolicZero) and arrays[1].slots is None:
        call, dstate = call.with_spec(return_state=False), None
    arrays = (*arrays, *_op.instantiate((dout, dstate)))
    if call.backend != "auto":
        call.resolve(_BACKWARD, *arrays)  # which raises if that backend has no gradient for this
    gradients, dinitial = call.launch(_BACKWARD, *arrays)
    return gradients, None, dinitial


OP = _op.Op("gated_delta_rule", BACKENDS, _FORWARD, vjp=(_fwd, _bwd))
