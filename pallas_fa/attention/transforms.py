"""Attention as an `Op`: its passes, its vmap rule and its gradient, for every backend."""

from __future__ import annotations

import dataclasses
import functools
import math
from types import MappingProxyType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import custom_vjp_primal_tree_values

from pallas_fa import _op, backends
from pallas_fa._op import Call, Launch
from pallas_fa.attention import shards
from pallas_fa.attention.arguments import AuxTensors
from pallas_fa.attention.layouts import operand_roles, swap_lse_order
from pallas_fa.attention.problem import MAX_HEAD_DIM, PADDED_LAYOUTS, Operands, Saved, Spec

BACKENDS = MappingProxyType(
    {
        "gpu": "pallas_fa.attention.gpu.passes",
        "tpu": "pallas_fa.attention.tpu",
        "cudnn": "pallas_fa.attention.cudnn",
        "xla": "pallas_fa.attention.xla",
    }
)

CHECKPOINT_NAMES = ("pallas_fa_out", "pallas_fa_lse")
checkpoint_policy = jax.checkpoint_policies.save_only_these_names(
    *CHECKPOINT_NAMES, "pallas_fa_moe_out", "pallas_fa_moe_hidden"
)
_BATCH_MAY_BE_1 = ("mask", "bias", "alibi_slopes", "dropout_seeds", "dropout_mask", "tree_mask")
# What "gpu" takes with wide heads.
_WIDE_OPTIONS = {"scale", "causal", "left", "right", "softcap", "return_lse", "deterministic"}
_WIDE_OPTIONS |= {"block_table", "sinks", "tree_mask", "traced_window"}
_WIDE_OPTIONS |= {"kv_dtype", "k_scale", "v_scale"}
_LARGEST_SINK = 1e38  # that a kernel is given: it stays finite when converted to base 2
# From here on, the rounding of an LSE that is one number can change a kernel's probs by 1%.
_LARGEST_LSE = 2.0**16

type Tensors = tuple[jax.Array, ...]  # q, k, v; and for the backward pass lse, delta, dout
# out; the LSE if the call returns it; and then, with `spec.split_lse`, what rounding took from it
type Results = tuple[jax.Array, Any, Any]


@functools.cache
def attention(name: str) -> _op.Op:
    """The op of a public function. Its arrays are (tensors, aux, plan)."""
    # cuDNN has no latent attention, nor the backward pass from a given LSE that a ring needs.
    has_cudnn = name in ("flash_attention", "dot_product_attention")
    table = {key: module for key, module in BACKENDS.items() if key != "cudnn" or has_cudnn}
    return _op.Op(name, table, _FORWARD, vjp=(_attend_fwd, _attend_bwd))


def _has_wide_heads(spec: Spec) -> bool:
    return max(spec.head_dim, spec.head_dim_v) > MAX_HEAD_DIM and not spec.latent


def unsupported(
    backend: str, spec: Spec, tensors: object, aux: AuxTensors, *_: object
) -> str | None:
    """Why `backend` cannot run the call, if it cannot."""
    if backend != "xla" and spec.dtype == jnp.float32:
        return "q has dtype float32, and the kernels take float16 and bfloat16"
    module = backends.load(BACKENDS, backend)
    options = dict.fromkeys((*spec.options, *aux.arrays))
    if lacking := [option for option in options if option not in module.OPTIONS]:
        return f"it does not take {', '.join(lacking)}"
    others = [option for option in options if option not in _WIDE_OPTIONS]
    if backend == "gpu" and others and _has_wide_heads(spec):
        return f"with a head dim over {MAX_HEAD_DIM} it does not take {', '.join(others)}"
    return module.unsupported(spec, aux.lengths) if hasattr(module, "unsupported") else None


def _no_gradient(
    backend: str, spec: Spec, tensors: object, aux: AuxTensors, *_: object
) -> str | None:
    """Why `backend` cannot run the call's backward pass, if it cannot."""
    if spec.latent and spec.layout_kv.startswith("PA_NZ"):
        return "no gradient for a latent cache in an NZ layout"
    if backend != "xla" and spec.paged:
        return f"no gradient for layout_kv={spec.layout_kv!r}, only for BSND, BNSD and TND keys"
    if backend != "xla" and "tree_mask" in aux.arrays:
        return "no gradient for tree_mask, only for a dense mask"
    if backend != "xla" and _has_wide_heads(spec):
        return f"no gradient for a head dim over {MAX_HEAD_DIM}"
    if backend == "tpu" and spec.latent:
        return "no gradient for latent attention"
    return unsupported(backend, spec, tensors, aux)


def _cannot_save(backend: str, spec: Spec, *arrays: Any) -> str | None:
    """`unsupported`, for a forward pass that returns the LSE only to the backward pass."""
    return unsupported(backend, dataclasses.replace(spec, return_lse=False), *arrays)


def _prepare(module: ModuleType, spec: Spec, aux: AuxTensors) -> tuple[Spec, Operands]:
    """What the backend of one launch sees."""
    operands = aux.operands(spec)
    if operands.bias is not None:  # vmap and sharding change its shape
        spec = dataclasses.replace(spec, bias_shape=operands.bias.shape)
    if operands.sinks is not None and module.__name__ != BACKENDS["xla"]:
        operands = operands._replace(sinks=jnp.minimum(operands.sinks, _LARGEST_SINK))
    return spec, operands


def _forward(
    module: ModuleType, spec: Spec, tensors: Tensors, aux: AuxTensors, plan: object, interpret: bool
) -> Results:
    spec, operands = _prepare(module, spec, aux)
    out, lse = module.forward(spec, tensors, operands, plan, interpret)
    if not spec.return_lse:
        return out, None, None
    lse, remainder = add_exactly(*lse) if spec.split_lse else (lse, None)
    if operands.sinks is not None:
        sinks = aux.arrays["sinks"][:, None]
        lse = jnp.where((sinks > _LARGEST_SINK) & (lse != -jnp.inf), jnp.maximum(lse, sinks), lse)
        if operands.q_segment_ids is not None:  # padding has no sink
            lse = jnp.where(operands.q_segment_ids[:, None] < 0, -jnp.inf, lse)
    return out, lse, remainder


def add_exactly(row_max: jax.Array, log_sum: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The LSE, and what rounding took from it."""
    lse = row_max + log_sum
    return lse, jnp.where(jnp.isfinite(lse), log_sum - (lse - row_max), 0)


def _backward(
    module: ModuleType, spec: Spec, tensors: Tensors, aux: AuxTensors, plan: None, interpret: bool
) -> Tensors:
    spec, operands = _prepare(module, spec, aux)
    q, k, v, lse, delta, dout = tensors
    if not spec.split_lse and module.__name__ != BACKENDS["xla"]:
        # Such a row's probs cannot be rebuilt. NaN says so, where any number would mislead.
        lost = (jnp.abs(lse) > _LARGEST_LSE) & (lse != -jnp.inf)
        if operands.sinks is not None:  # a row that is all sink has probs of 0
            lost &= aux.arrays["sinks"][:, None] < lse
        lse = jnp.where(lost, jnp.nan, lse)
    gradients = module.backward(spec, Saved(q, k, v, dout, lse, delta), operands, interpret)
    return tuple(gradients[: 3 + spec.bias_grad + 2 * bool(spec.rope_dim)])


def _vmap(launch: Launch, spec: Spec, size: int, mapped: Any, *arrays: Any) -> Any:
    tensors, aux, plan = arrays
    foldable = all(_folds(spec, name, aux, m) for name, m in mapped[1].arrays.items())
    if size and spec.layout_kv in PADDED_LAYOUTS and plan is None and all(mapped[0]) and foldable:
        return _fold_into_batch(launch, spec, size, tensors, aux, mapped[1])
    return _op.loop(launch, spec, size, mapped, *arrays)


_FORWARD = _op.Pass(shards.as_op, unsupported, _forward, _vmap)
_SAVING = _op.Pass(shards.as_op, _cannot_save, _forward, _vmap)
# It gives dq, dk, dv[, dbias]. The LSE may cover more keys, and these keys' share is returned.
BACKWARD = _op.Pass(shards.as_op, _no_gradient, _backward, _vmap)


def _folds(spec: Spec, name: str, aux: AuxTensors, mapped: bool) -> bool:
    """Whether an operand lets the mapped axis join the batch. A bias is never expanded for it."""
    shape = aux.arrays[name].shape[mapped:]
    if name == "bias":
        return shape[0] == spec.batch if mapped else shape[0] == 1 and not spec.bias_grad
    return not mapped or operand_roles(spec, name, len(shape))[0] == "b"


def _fold_into_batch(
    launch: Launch, spec: Spec, size: int, tensors: Tensors, aux: AuxTensors, mapped: AuxTensors
) -> Any:
    """One launch, with the mapped axis folded into the batch axis."""
    batch = spec.batch

    def fold(x: jax.Array, is_mapped: bool = True) -> jax.Array:
        x = x if is_mapped else x[None]
        x = x[:, None] if x.ndim == 1 else x  # one offset or prefix for the whole batch
        return jnp.broadcast_to(x, (size, batch, *x.shape[2:])).reshape(size * batch, *x.shape[2:])

    lengths, arrays = jax.tree.map(fold, aux.lengths, mapped.lengths), dict(aux.arrays)
    for name, x in arrays.items():
        shared = x.shape[0] == 1 and name in _BATCH_MAY_BE_1
        if mapped.arrays[name] or (operand_roles(spec, name, x.ndim)[0] == "b" and not shared):
            arrays[name] = fold(x, mapped.arrays[name])
    folded = dataclasses.replace(spec, batch=size * batch)
    results = launch(folded, tuple(map(fold, tensors)), AuxTensors(lengths, arrays), None)
    return jax.tree.map(lambda x: x.reshape(size, batch, *x.shape[1:]), results)


def check_gradient(call: Call, aux: AuxTensors) -> None:
    spec = call.spec
    rope = aux.arrays.get("k_rope")
    if stored := spec.kv_dtype or (rope is not None and rope.dtype != spec.dtype and rope.dtype):
        raise NotImplementedError(f"keys of {stored} have no gradient; train with 16-bit ones")
    if call.backend != "auto" and (reason := _no_gradient(call.backend, spec, None, aux)):
        raise NotImplementedError(
            f"backend={call.backend!r} cannot differentiate this call: {reason}; use backend='xla'"
        )


def wants_bias_grad(primals: dict[str, Any]) -> tuple[None, ...]:
    """Empty if the bias is a constant. A residual can carry a static flag only as its structure."""
    return (None,) * ("bias" in primals and primals["bias"].perturbed)


def save(results: Results) -> tuple[Results, Results]:
    """The results, and them as residuals, named so that `checkpoint_policy` saves them.

    The LSE is kept as its bits, or `jax_debug_infs` would stop at the -inf of a padding row.
    """
    out, lse, remainder = results
    bits = jax.lax.bitcast_convert_type(lse, jnp.int32)
    out = checkpoint_name(out, CHECKPOINT_NAMES[0])
    bits, remainder = checkpoint_name((bits, remainder), CHECKPOINT_NAMES[1])
    return (out, jax.lax.bitcast_convert_type(bits, jnp.float32), remainder), (out, bits, remainder)


def backward_rows(spec: Spec, saved: Results, cotangents: Results) -> Tensors:
    """The lse, delta and dout of a backward pass, which takes exp(score - lse) for the probs.

    Where rounding has cut the LSE, a row's probs are all too large by one factor. Its gradients
    are linear in its cotangents, so those are divided by it.
    """
    (out, bits, remainder), (dout, dlse, _) = saved, _op.instantiate(cotangents)
    lse = jax.lax.bitcast_convert_type(bits, jnp.float32)
    if remainder is not None:
        # Under an LSE that was rounded far up, 16-bit probs would underflow.
        lower = jnp.where(remainder < -1, jnp.nextafter(lse, -jnp.inf), lse)
        factor = jnp.exp(jnp.where(remainder < -1, lower - lse, 0) - remainder)
        scaled = dout.astype(jnp.float32) * swap_lse_order(spec.layout_out, factor)[..., None]
        # Delta must see dout as the kernel does, but XLA may skip a conversion's rounding.
        own = jnp.finfo(dout.dtype)
        dout = jax.lax.reduce_precision(scaled, 8, own.nmant).astype(dout.dtype)
        lse, dlse = lower, None if dlse is None else dlse * factor
    return lse, row_deltas(spec, out, lse, dout, dlse), dout


def _attend_fwd(call: Call, *primals: Any) -> Any:
    tensors, aux, plan = custom_vjp_primal_tree_values(primals)
    bias_grad = wants_bias_grad(primals[1].arrays)
    check_gradient(call.with_spec(bias_grad=bool(bias_grad)), aux)
    step = _FORWARD if call.spec.return_lse else _SAVING
    results, saved = save(call.with_spec(return_lse=True).launch(step, tensors, aux, plan))
    results = results if call.spec.return_lse else (results[0], None, None)
    return results, (tensors, aux, saved, bias_grad)


def _attend_bwd(call: Call, residuals: Any, cotangents: Results) -> Any:
    tensors, aux, saved, bias_grad = residuals
    lse, delta, dout = backward_rows(call.spec, saved, cotangents)
    call = call.with_spec(bias_grad=bool(bias_grad))
    gradients = call.launch(BACKWARD, (*tensors, lse, delta, dout), aux, None)
    darrays = operand_gradients(aux.arrays, gradients[3:], lse, delta)
    return gradients[:3], AuxTensors(None, darrays), None  # type: ignore[arg-type]


def row_deltas(
    spec: Spec, out: jax.Array, lse: jax.Array, dout: jax.Array, dlse: jax.Array | None
) -> jax.Array:
    """rowsum(out * dout) - dlse, shaped like the LSE: FlashAttention's D."""
    terms = out.astype(jnp.float32) * dout.astype(jnp.float32)
    if spec.deterministic:
        sums = jax.lax.platform_dependent(terms, cuda=_coalesced_sum, default=_pairwise_sum)
    else:
        sums = terms.sum(-1)
    if spec.latent:  # XLA would fuse the sum into later transposes, which is several times slower
        sums = jax.lax.optimization_barrier(sums)
    delta = swap_lse_order(spec.layout_out, sums)
    # Padding and empty rows are dropped by selection: their cotangents may be NaN.
    return jnp.where(lse != -jnp.inf, delta if dlse is None else delta - dlse, 0)


def _pairwise_sum(x: jax.Array) -> jax.Array:
    """Over the last axis, in a fixed order. XLA's follows the shape and its autotuner."""
    if (width := x.shape[-1]) == 1:
        return x[..., 0]
    pairs = x[..., : width // 2] + x[..., -(width // 2) :]
    return _pairwise_sum(pairs) + x[..., width // 2] if width % 2 else _pairwise_sum(pairs)


def _coalesced_sum(x: jax.Array) -> jax.Array:
    """In a fixed order too. As one fusion, each thread would read a whole row, 6 times slower."""
    vector = math.gcd(x.shape[-1], 8)  # 16 bytes of a 16-bit tensor
    vectors = x.reshape(*x.shape[:-1], x.shape[-1] // vector, vector)
    return _pairwise_sum(jax.lax.optimization_barrier(_pairwise_sum(vectors)))


def operand_gradients(
    arrays: dict[str, jax.Array], others: Tensors, lse: jax.Array, delta: jax.Array
) -> dict[str, jax.Array | None]:
    """`others` is what the backend returned after dv."""
    gradients: dict[str, jax.Array | None] = dict.fromkeys(arrays)
    if "q_rope" in arrays:
        gradients["q_rope"], gradients["k_rope"] = others
    elif others:
        gradients["bias"] = others[0].astype(arrays["bias"].dtype)
    if (sinks := arrays.get("sinks")) is not None:
        by_row = jax.lax.broadcast_in_dim(sinks, lse.shape, (lse.ndim - 2,))
        exponent = jnp.where(by_row >= lse, 0, by_row - lse)  # both may be infinite
        terms = jnp.where(lse != -jnp.inf, -jnp.exp(exponent) * delta, 0)
        gradients["sinks"] = terms.sum(-1).reshape(-1, len(sinks)).sum(0)
    return gradients
