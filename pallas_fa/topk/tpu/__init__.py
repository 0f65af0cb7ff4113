"""`top_k` as a Pallas Mosaic TPU kernel."""

from pallas_fa.topk.tpu.kernel import forward

__all__ = ["forward"]
