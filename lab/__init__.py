"""Runs backends on identical stored inputs and judges them against a float64 reference."""

from lab import cases, reference
from lab.checks import check_attention, check_latent_attention, check_op, check_route

__all__ = [
    "cases",
    "check_attention",
    "check_latent_attention",
    "check_op",
    "check_route",
    "reference",
]
