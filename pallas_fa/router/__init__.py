"""The mixture-of-experts router. Its three stages are also pure functions."""

from pallas_fa.router.stages import finalize, score, select

__all__ = ["finalize", "score", "select"]
