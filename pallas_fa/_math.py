"""Integer arithmetic on Python ints and on NumPy and JAX arrays alike."""

from typing import Any


def cdiv(a: Any, b: Any) -> Any:
    """a / b, rounded up. Unlike `pl.cdiv`, it needs no import of Pallas."""
    return -(-a // b)
