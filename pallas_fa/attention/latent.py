"""Multi-head latent attention (MLA), with the up-projections absorbed into q and the output."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from jax.typing import ArrayLike

from pallas_fa.attention.api import run_attention
from pallas_fa.attention.arguments import renamed

if TYPE_CHECKING:
    from pallas_fa.attention.gpu.scheduler.plan import Plan


def latent_attention(
    q: ArrayLike,
    q_rope: ArrayLike,
    kv: ArrayLike,
    k_rope: ArrayLike,
    *,
    scale: float,
    causal: bool = False,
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
    """softmax(scale * (q kv^T + q_rope k_rope^T)) kv: DeepSeek's decode. It has no gradient.

    Args:
      q, q_rope: in `layout`, with the latent and the rotary dims (512 and 64 in DeepSeek's
        models). Nothing is rotated here.
      kv, k_rope: in `layout_kv`, with one head. Each has q's dtype, or is int8 or float8_e4m3fn.
      scale: required, since a model takes it from its head dim before the absorption.
      kv_scale, k_rope_scale: for an 8-bit kv and k_rope, as `flash_attention`'s k_scale is for k.
      plan: from `plan_attention(q, kv, kv, q_rope=q_rope, k_rope=k_rope, ...)`.
      The rest are `flash_attention`'s.

    Returns:
      out, with kv's last axis and q's dtype; or (out, lse).
    """
    given = dict(locals())
    for name in ("q_rope", "k_rope", "scale"):
        if given[name] is None:
            raise ValueError(f"{name}=None, but latent_attention needs it")
    given["k"] = given["v"] = given.pop("kv")
    given["k_scale"] = given["v_scale"] = given.pop("kv_scale")
    with renamed(k="kv", v="kv", k_scale="kv_scale"):
        return run_attention("latent_attention", **given)
