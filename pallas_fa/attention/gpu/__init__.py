"""Attention on Hopper GPUs, in Pallas Mosaic GPU."""

import importlib

__all__ = ["backward", "forward"]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that making a plan does not import Mosaic GPU.
    if name in __all__ or name in ("OPTIONS", "unsupported"):
        return getattr(importlib.import_module(f"{__name__}.passes"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
