"""The router as one Pallas Mosaic GPU kernel."""

from pallas_fa.router.gpu.kernel import forward

__all__ = ["forward"]
