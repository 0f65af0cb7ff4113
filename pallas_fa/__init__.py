"""Flash attention and a mixture-of-experts router as JAX/Pallas kernels."""

from pallas_fa import ascend
from pallas_fa.attention.api import flash_attention, plan_attention
from pallas_fa.attention.append import append_kv
from pallas_fa.attention.drop_in import dot_product_attention
from pallas_fa.attention.latent import latent_attention
from pallas_fa.attention.merge import merge_attention
from pallas_fa.attention.parallel.context import context_parallel_attention, zigzag_order
from pallas_fa.attention.transforms import checkpoint_policy
from pallas_fa.delta_rule.api import gated_delta_rule
from pallas_fa.indexer.api import lightning_indexer
from pallas_fa.moe.api import grouped_matmul, moe
from pallas_fa.router.api import route
from pallas_fa.topk.api import top_k

__all__ = [
    "append_kv",
    "ascend",
    "checkpoint_policy",
    "context_parallel_attention",
    "dot_product_attention",
    "flash_attention",
    "gated_delta_rule",
    "grouped_matmul",
    "latent_attention",
    "lightning_indexer",
    "merge_attention",
    "moe",
    "plan_attention",
    "route",
    "top_k",
    "zigzag_order",
]
