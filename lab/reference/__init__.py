"""The float64 NumPy reference. It shares no code with the kernels."""

from lab.reference.attention_op import attention
from lab.reference.router_op import route

__all__ = ["attention", "route"]
