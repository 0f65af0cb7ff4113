"""The mixture-of-experts router: `route`, and its three stages as pure functions."""

from pallas_fa.router.api import route
from pallas_fa.router.stages import finalize, score, select

__all__ = ["finalize", "route", "score", "select"]
