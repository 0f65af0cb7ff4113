"""Arithmetic on Python numbers and on NumPy and JAX arrays alike."""

import math
from typing import Any

LOG2_E = math.log2(math.e)


def cdiv(a: Any, b: Any) -> Any:
    """a / b, rounded up. Unlike `pl.cdiv`, it needs no import of Pallas."""
    return -(-a // b)
