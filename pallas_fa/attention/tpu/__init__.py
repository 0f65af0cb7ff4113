"""Attention on TPUs, in Pallas Mosaic TPU."""

from pallas_fa.attention.tpu.backward import backward
from pallas_fa.attention.tpu.forward import forward

__all__ = ["backward", "forward"]
