"""The expert layer and the grouped matmul as Pallas Mosaic GPU kernels for Hopper."""

from pallas_fa.moe.gpu.passes import backward, forward, matmul, matmul_backward

__all__ = ["backward", "forward", "matmul", "matmul_backward"]
