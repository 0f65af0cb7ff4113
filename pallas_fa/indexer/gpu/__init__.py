"""`lightning_indexer` as Pallas Mosaic GPU kernels."""

from pallas_fa.indexer.gpu.chunks import choose_keys

__all__ = ["choose_keys"]
