"""The `xla` backend: blockwise attention in plain JAX, for any device, in linear memory.

Three nested loops with run-time bounds go over the sequences, each one's real query rows, and the
keys that those rows can see. Tiles are gathered from the arrays where they lie, so no layout is
converted and no sequence is padded.
"""

from pallas_fa.attention.xla.passes import OPTIONS, backward, forward

__all__ = ["OPTIONS", "backward", "forward"]
