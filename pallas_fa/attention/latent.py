"""Multi-head latent attention (MLA), with the up-projections absorbed into q and the output."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jax.typing import ArrayLike

from pallas_fa.attention.api import run_attention
from pallas_fa.attention.arguments import renamed
from pallas_fa.attention.options import Window

if TYPE_CHECKING:
    from pallas_fa.attention.gpu.scheduler.plan import Plan


def latent_attention(
    q: ArrayLike,
    q_rope: ArrayLike | None,
    kv: ArrayLike,
    k_rope: ArrayLike | None,
    *,
    scale: float,
    causal: bool = False,
    window: Window | None = None,
    indices: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    tree_mask: ArrayLike | None = None,
    kv_scale: ArrayLike | None = None,
    k_rope_scale: ArrayLike | None = None,
    layout: str = "BSND",
    layout_kv: str | None = None,
    layout_out: str | None = None,
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_kv: ArrayLike | None = None,
    seqused_q: ArrayLike | None = None,
    seqused_kv: ArrayLike | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    block_table: ArrayLike | None = None,
    plan: Plan | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str = "auto",
    interpret: bool = False,
) -> Any:
    """softmax(scale * (q kv^T + q_rope k_rope^T)) kv, over all keys or over chosen ones.

    Args:
      q, q_rope: in `layout`, with the latent and the rotary dims (512 and 64 in DeepSeek's
        models). Nothing is rotated here. q_rope and k_rope may both be None.
      kv, k_rope: in `layout_kv`, with one head. Each has q's dtype, or is int8 or float8_e4m3fn.
      scale: required, since a model takes it from its head dim before the absorption.
      indices: int32 (B, Sq, K), or (T, K) for TND: each query's keys, as positions in its
        sequence, for all its heads. A negative entry, or one past the length, is unused and may
        stand anywhere. A position that is listed twice counts twice. Other masks still apply.
      kv_scale, k_rope_scale: for an 8-bit kv and k_rope, as `flash_attention`'s k_scale is for k.
        kv_scale may also be one for each token and block of channels: a last axis of 4, say.
      plan: from `plan_attention(q, kv, kv, q_rope=q_rope, k_rope=k_rope, latent=True, ...)`. A
        call with `indices` needs none.
      The rest are `flash_attention`'s.

    Returns:
      out, with kv's last axis and q's dtype; or (out, lse). Unless a cache is 8-bit, they have
      gradients for q, q_rope, kv, k_rope and sinks.
    """
    given = dict(locals())
    if scale is None:
        raise ValueError("scale=None, but latent_attention needs it")
    if (q_rope is None) != (k_rope is None):
        missing, other = ("q_rope", "k_rope") if q_rope is None else ("k_rope", "q_rope")
        raise ValueError(f"{missing}=None, but {other} was given; give both or neither")
    if k_rope is None and k_rope_scale is not None:
        raise ValueError("k_rope_scale was given, but k_rope is None")
    if indices is not None and plan is not None:
        raise ValueError("plan was given with indices; such a call plans itself at compile time")
    given["k"] = given["v"] = given.pop("kv")
    given["k_scale"] = given["v_scale"] = given.pop("kv_scale")
    with renamed(k="kv", v="kv", k_scale="kv_scale"):
        return run_attention("latent_attention", latent=True, **given)
