"""Attention on TPUs, in Pallas Mosaic TPU."""

from pallas_fa.attention.tpu.backward import backward
from pallas_fa.attention.tpu.forward import forward

__all__ = ["OPTIONS", "backward", "forward"]

OPTIONS = {"scale", "causal", "left", "right", "softcap", "return_lse", "deterministic"}
OPTIONS |= {"block_table", "mask", "sinks"}
