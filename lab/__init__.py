"""Runs backends on identical stored inputs and judges them against a float64 reference.

Its names load on first use, so that `python -m lab` imports nothing from the current folder.
"""

import importlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from lab import cases, reference
    from lab.checks import (
        BlindPassWarning,
        check_attention,
        check_gated_delta_rule,
        check_grouped_matmul,
        check_latent_attention,
        check_lightning_indexer,
        check_moe,
        check_op,
        check_route,
    )
    from lab.ports import tap
    from lab.ports.replay import replay

__all__ = [
    "BlindPassWarning",
    "cases",
    "check_attention",
    "check_gated_delta_rule",
    "check_grouped_matmul",
    "check_latent_attention",
    "check_lightning_indexer",
    "check_moe",
    "check_op",
    "check_route",
    "reference",
    "replay",
    "tap",
]
_HOMES = {"tap": "lab.ports", "replay": "lab.ports.replay"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'lab' has no attribute {name!r}")
    if name not in ("cases", "reference"):
        return getattr(importlib.import_module(_HOMES.get(name, "lab.checks")), name)
    return importlib.import_module(f"lab.{name}")
