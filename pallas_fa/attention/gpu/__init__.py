"""Attention on Hopper GPUs, in Pallas Mosaic GPU."""

from pallas_fa.attention.gpu.passes import backward, forward

__all__ = ["backward", "forward"]
