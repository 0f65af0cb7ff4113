"""`top_k` as a Pallas Mosaic TPU kernel."""

from pallas_fa.topk.tpu.kernel import forward, top_k

__all__ = ["forward", "top_k"]
