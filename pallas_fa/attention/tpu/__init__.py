"""Attention on TPUs, in Pallas Mosaic TPU."""

from pallas_fa.attention.problem import COMMON_OPTIONS
from pallas_fa.attention.tpu.backward import backward
from pallas_fa.attention.tpu.forward import forward
from pallas_fa.attention.tpu.tiling import unsupported

__all__ = ["OPTIONS", "backward", "forward", "unsupported"]

OPTIONS = COMMON_OPTIONS
