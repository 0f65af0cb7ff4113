"""The `cudnn` backend, for NVIDIA GPUs that our kernels do not run on.

It takes only calls that cuDNN computes exactly as documented: no padding, which cuDNN may read, and
no row without a key. It cannot differentiate the LSE, so it does not offer it.
"""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_fa import _jax_compat, backends
from pallas_fa.attention.layouts import swap_lse_order
from pallas_fa.attention.lengths import Lengths, known
from pallas_fa.attention.problem import PADDED_LAYOUTS, Operands, Qkv, Saved, Spec

OPTIONS = {"scale", "causal", "left", "right"}
type Results = tuple[jax.Array, jax.Array | None]  # out, and the LSE for a backward pass

_LAYOUTS = {"BSND": "BTNH", "BNSD": "BNTH"}
# From each compute capability on, the first cuDNN with attention kernels for it.
_OLDEST_CUDNN = {(8, 0): (9, 0), (10, 0): (9, 7), (10, 3): (9, 11), (12, 0): (9, 7)}


def unsupported(spec: Spec, lengths: Lengths) -> str | None:
    widest = 256 if backends.available("gpu") else 128  # only on Hopper has 256 a backward pass
    if backends.available("cudnn") and (reason := _too_old()):
        return reason
    if spec.layout_kv not in PADDED_LAYOUTS:
        return f"it does not take layout_kv={spec.layout_kv!r}"
    if spec.head_dim != spec.head_dim_v or spec.head_dim % 8 or spec.head_dim > widest:
        return f"it takes one head dim for q, k and v, a multiple of 8 up to {widest}"
    if spec.scale <= 0:
        return f"it does not take scale={spec.scale}"
    if spec.extent_kv % 2 and not (_masked(spec) and spec.extent_kv > 1):
        return "it takes an odd number of keys only under a causal mask"
    if spec.right or (spec.left is not None and not _causal(spec)):
        return "it takes a window only if that ends at the query"
    if _masked(spec) and spec.extent_q != spec.extent_kv:
        return "it takes a causal mask or a window only with as many queries as keys"
    return _unsupported_lengths(spec, lengths)


def _too_old() -> str | None:
    capability = backends.compute_capability()
    needed = _OLDEST_CUDNN[max(first for first in _OLDEST_CUDNN if first <= capability)]
    try:
        version = _jax_compat.cudnn_attention().check_cudnn_version()
    except RuntimeError:
        return "cuDNN is not installed"
    if (installed := divmod(version // 100, 100)) >= needed:
        return None
    return "compute capability {}.{} needs cuDNN {}.{}, and {}.{} is installed".format(
        *capability, *needed, *installed
    )


def _unsupported_lengths(spec: Spec, lengths: Lengths) -> str | None:
    if all(known(x) is not None for x in jax.tree.leaves(lengths)):
        given = jax.tree.map(known, lengths).sequences(spec, np)
        whole = (given.q_len == spec.extent_q) & (given.kv_len == spec.extent_kv)
        aligned = (given.offset == spec.extent_kv - spec.extent_q) & (given.prefix == 0)
        if whole.all() and (aligned.all() or not _causal(spec)):
            return None
    return "it does not take seqused_q, seqused_kv, q_offset or prefix"


def _causal(spec: Spec) -> bool:
    return spec.causal or spec.right == 0


def _masked(spec: Spec) -> bool:
    """Whether any key is hidden. The causal mask of a lone query hides none."""
    return spec.left is not None or (_causal(spec) and spec.extent_q > 1)


def forward(spec: Spec, qkv: Qkv, *_: object) -> Results:
    def convert(x: jax.Array, layout: str) -> jax.Array:
        return x if layout == spec.layout_q else x.swapaxes(1, 2)

    cudnn, (q, k, v) = _jax_compat.cudnn_attention(), qkv
    windowed = spec.left is not None and spec.left + 1 < spec.extent_kv
    results = cudnn.dot_product_attention(
        q,
        convert(k, spec.layout_kv),
        convert(v, spec.layout_kv),
        scale=spec.scale,
        mask_type=cudnn.MaskType.CAUSAL if _masked(spec) else cudnn.MaskType.NO_MASK,
        sliding_window_length=(spec.left or 0) + 1 if windowed else None,
        qkv_layout=_LAYOUTS[spec.layout_q],
        return_residual=spec.return_lse,
    )
    out, lse = results if spec.return_lse else (results, None)
    return convert(out, spec.layout_out), lse


def backward(
    spec: Spec, saved: Saved[jax.Array], operands: Operands, interpret: bool
) -> tuple[jax.Array, ...]:
    def even(x: jax.Array, layout: str) -> jax.Array:
        return jnp.pad(x, [(0, n % 2 * (a == "S")) for a, n in zip(layout, x.shape, strict=True)])

    def padded(*qkv: jax.Array) -> jax.Array:
        """JAX's binding differentiates only even lengths. The causal mask hides an added key."""
        out, _ = forward(spec, (*map(even, qkv, (spec.layout_q, spec.layout_kv, spec.layout_kv)),))
        return jax.lax.slice_in_dim(out, 0, spec.extent_q, axis=spec.layout_out.index("S"))

    q, k, v, dout, lse, _ = saved
    # A NaN in `lse` marks a row whose probs cuDNN would rebuild wrongly too.
    dout = jnp.where(swap_lse_order(spec.layout_out, jnp.isnan(lse))[..., None], jnp.nan, dout)
    # cuDNN wants the output in place of delta, so this runs the forward pass again. XLA drops the
    # repeat where both are in one computation.
    return jax.vjp(padded, q, k, v)[1](dout)
