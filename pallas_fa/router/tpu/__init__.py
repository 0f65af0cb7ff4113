"""The router as one Pallas Mosaic TPU kernel."""

from pallas_fa.router.tpu.kernel import choose_plan, forward

__all__ = ["choose_plan", "forward"]
