"""Integer arithmetic. Importing `pallas_fa`'s would load JAX, and no reference may share it."""

from typing import Any


def cdiv(a: Any, b: Any) -> Any:
    """a / b, rounded up."""
    return -(-a // b)
