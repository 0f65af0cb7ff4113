"""Attention on TPUs, in Pallas Mosaic TPU."""

from pallas_fa.attention.tpu.backward import backward
from pallas_fa.attention.tpu.forward import forward
from pallas_fa.attention.tpu.tiling import unsupported

__all__ = ["OPTIONS", "backward", "forward", "unsupported"]

OPTIONS = {"scale", "causal", "left", "right", "softcap", "return_lse", "deterministic"}
OPTIONS |= {"block_table", "mask", "sinks", "bias", "bias_grad", "alibi_slopes", "tree_mask"}
OPTIONS |= {"q_segment_ids", "kv_segment_ids", "dropout_rate", "dropout_seeds", "dropout_mask"}
OPTIONS |= {"kv_dtype", "k_scale", "v_scale", "q_rope", "k_rope", "k_rope_scale"}
