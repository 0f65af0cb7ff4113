"""Attention's keyword arguments, as one value that a public function hands to the checks."""

import dataclasses
from typing import Any

from jax.typing import ArrayLike

type Window = tuple[ArrayLike | None, ArrayLike | None] | ArrayLike


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """As the caller gave them, and not yet checked. `flash_attention` says what each means."""

    scale: float | None = None
    causal: bool = False
    window: Window | None = None
    q_offset: ArrayLike | None = None
    prefix: ArrayLike | None = None
    mask: ArrayLike | None = None
    sinks: ArrayLike | None = None
    softcap: float | None = None
    bias: ArrayLike | None = None
    alibi_slopes: ArrayLike | None = None
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None
    dropout_rate: float = 0.0
    dropout_key: ArrayLike | None = None
    dropout_mask: ArrayLike | None = None
    k_scale: ArrayLike | None = None
    v_scale: ArrayLike | None = None
    tree_mask: ArrayLike | None = None
    broadcast_dropout: bool = False  # Flax's: all sequences and heads drop alike
    latent: bool = False  # implied by a rotary part
    indices: ArrayLike | None = None
    q_rope: Any = None
    k_rope: Any = None
    k_rope_scale: ArrayLike | None = None
    layout: str = "BSND"
    layout_kv: str | None = None
    layout_out: str | None = None
    cu_seqlens_q: ArrayLike | None = None
    cu_seqlens_kv: ArrayLike | None = None
    seqused_q: ArrayLike | None = None
    seqused_kv: ArrayLike | None = None
    max_seqlen_q: int | None = None
    max_seqlen_kv: int | None = None
    block_table: ArrayLike | None = None
    return_lse: bool = False
    deterministic: bool = False
