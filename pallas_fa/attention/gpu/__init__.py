"""Attention on Hopper GPUs, in Pallas Mosaic GPU."""

from pallas_fa.attention.gpu.backward import backward
from pallas_fa.attention.gpu.forward import forward

__all__ = ["backward", "forward"]
