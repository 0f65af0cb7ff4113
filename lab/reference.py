"""The float64 NumPy reference. It shares no code with the kernels."""

from lab.ops.attention.reference import attention, latent_attention
from lab.ops.router.reference import route

__all__ = ["attention", "latent_attention", "route"]
