"""The router as one Pallas Mosaic TPU kernel."""

from pallas_fa.router.tpu.kernel import forward

__all__ = ["forward"]
