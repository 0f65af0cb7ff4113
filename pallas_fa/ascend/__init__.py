"""Ascend's attention and router calls, with their own signatures, on our kernels.

Each also takes the library's `backend` and `interpret`.
"""

from pallas_fa.ascend.arguments import UnsupportedArgument
from pallas_fa.ascend.flash import Metadata, flash_attn, flash_attn_grad, flash_attn_metadata
from pallas_fa.ascend.fused import npu_fusion_attention
from pallas_fa.ascend.gating import npu_moe_gating_top_k, npu_moe_gating_top_k_softmax
from pallas_fa.ascend.infer import (
    npu_fused_infer_attention_score,
    npu_fused_infer_attention_score_v2,
)
from pallas_fa.ascend.sparse_attention import npu_lightning_indexer, npu_sparse_flash_attention

__all__ = [
    "Metadata",
    "UnsupportedArgument",
    "flash_attn",
    "flash_attn_grad",
    "flash_attn_metadata",
    "npu_fused_infer_attention_score",
    "npu_fused_infer_attention_score_v2",
    "npu_fusion_attention",
    "npu_lightning_indexer",
    "npu_moe_gating_top_k",
    "npu_moe_gating_top_k_softmax",
    "npu_sparse_flash_attention",
]
