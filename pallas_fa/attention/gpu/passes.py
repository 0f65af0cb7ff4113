"""Which kernels a forward or a backward pass launches."""

import jax

from pallas_fa.attention import xla
from pallas_fa.attention.gpu import bias, decode, flash_bwd_dbias, latent, tensors
from pallas_fa.attention.gpu.flash_bwd import bwd_dkdv, computes_dq
from pallas_fa.attention.gpu.flash_bwd_dq import bwd_dq
from pallas_fa.attention.gpu.flash_fwd import flash_fwd
from pallas_fa.attention.gpu.latent_bwd import latent_bwd
from pallas_fa.attention.gpu.latent_producer import LATENT_DIM, PARTS, ROPE_DIM
from pallas_fa.attention.gpu.scheduler.plan import Plan
from pallas_fa.attention.gpu.scheduler.tiling import dequantises_kv, is_wide
from pallas_fa.attention.gpu.sparse import sparse_fwd
from pallas_fa.attention.layouts import lse_shape
from pallas_fa.attention.problem import COMMON_OPTIONS, Lse, Operands, Qkv, Saved, Spec

OPTIONS = COMMON_OPTIONS | {"indices", "scale_blocks"}


def unsupported(spec: Spec, lengths: object) -> str | None:
    dims = spec.head_dim, spec.rope_dim
    if spec.latent and dims not in ((LATENT_DIM, ROPE_DIM), (LATENT_DIM, 0)):
        return (
            f"it has latent and rotary dims {dims}, and the kernel takes {LATENT_DIM} with "
            f"{ROPE_DIM} or 0"
        )
    if (widest := max(spec.head_dim, spec.head_dim_v)) > LATENT_DIM:
        return f"it has head dim {widest}, and the kernels take from 1 to {LATENT_DIM}"
    if is_wide(spec) and dequantises_kv(spec) and min(spec.head_dim, spec.head_dim_v) < LATENT_DIM:
        return (
            f"with head dim {widest}, the kernel takes 8-bit keys, PA_NZ and pages that are no "
            f"multiple of 16 only if q's and v's are both {LATENT_DIM}"
        )
    if PARTS % spec.scale_blocks:
        return f"its scale has {spec.scale_blocks} blocks of channels, and the kernel takes 2 or 4"
    return None


def _for_kernel(spec: Spec, *qkv: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(map(tensors.for_kernel, qkv, (spec.layout_q, spec.layout_kv, spec.layout_kv)))


def forward(
    spec: Spec, qkv: Qkv, operands: Operands, plan: Plan | None, interpret: bool
) -> tuple[jax.Array, Lse | None]:
    if operands.indices is not None:
        return sparse_fwd(spec, qkv[0], qkv[1], operands, interpret)
    if is_wide(spec):
        out, lse = latent.latent_fwd(spec, plan, qkv, operands, interpret)
    elif plan is None and (splits := decode.choose_splits(spec, operands, interpret)):
        out, lse = decode.decode(spec, splits, _for_kernel(spec, *qkv), operands, interpret)
    else:
        out, lse = flash_fwd(spec, plan, qkv, operands, interpret)
    lse = jax.tree.map(lambda x: x.reshape(lse_shape(spec)), lse)
    return tensors.from_kernel(out, spec.layout_out, spec.head_dim_v), lse


def backward(
    spec: Spec, given: Saved[jax.Array], operands: Operands, interpret: bool
) -> tuple[jax.Array, ...]:
    """One kernel of five matmuls, or two kernels for wide heads or when the bits must repeat."""
    if spec.latent and spec.deterministic:  # the kernel's atomics add in any order
        return xla.backward(spec, given, operands, False)
    if spec.latent:
        return latent_bwd(spec, given, operands, interpret)
    matrices = *_for_kernel(spec, *given[:3]), tensors.for_kernel(given.dout, spec.layout_out)
    saved = Saved(*matrices, *map(tensors.row_stats_for_kernel, (given.lse, given.delta)))
    apart = spec.bias_grad and flash_bwd_dbias.suits(spec, operands, interpret)
    # Otherwise the kernels sum a broadcast bias's gradient with atomics, whose order varies.
    by_xla = spec.bias_grad and spec.deterministic and bias.is_broadcast(spec)
    dbias = bias.new_gradient(spec) if spec.bias_grad and not (apart or by_xla) else None
    own = dbias if computes_dq(spec) else None
    dq, dk, dv = bwd_dkdv(spec, saved, operands, own, interpret)
    if dq is None:
        dq = bwd_dq(spec, saved, operands, dbias, interpret)
    gradients = (
        tensors.from_kernel(dq, spec.layout_q, spec.head_dim),
        tensors.from_kernel(dk, spec.layout_kv, spec.head_dim),
        tensors.from_kernel(dv, spec.layout_kv, spec.head_dim_v),
    )
    if apart:
        return *gradients, flash_bwd_dbias.bwd_dbias(spec, saved, operands, interpret)
    if by_xla:
        return *gradients, xla.backward(spec, given, operands, False)[3]
    return gradients if dbias is None else (*gradients, bias.finish_gradient(spec, dbias))
