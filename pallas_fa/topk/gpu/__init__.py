"""`top_k` as a Pallas Mosaic GPU kernel."""

from pallas_fa.topk.gpu.kernel import top_k

__all__ = ["top_k"]
