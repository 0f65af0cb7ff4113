"""torch_npu's layout names, each a string of axes in which H stands for N and D merged."""

from collections.abc import Collection

import jax

from pallas_fa.attention.layouts import QUERY_LAYOUTS
from pallas_fa.attention.lengths import is_int


def check_layout(layout: object, allowed: Collection[str]) -> str:
    if not isinstance(layout, str) or layout.upper() not in allowed:
        raise ValueError(f"input_layout={layout!r} must be one of {', '.join(allowed)}")
    return layout.upper()


def native(layout: str) -> str:
    """The library's layout that is nearest to `layout`."""
    return layout if layout in QUERY_LAYOUTS else "TND" if "T" in layout else "BSND"


def to_native(name: str, x: jax.Array, layout: str, heads: tuple[str, int]) -> jax.Array:
    """`x` in `native(layout)`. `heads` is the argument that counts its heads, with its value."""
    argument, count = heads
    if not is_int(count) or count < 1:
        raise ValueError(f"{argument}={count!r} must be an int, 1 or more")
    if x.ndim != len(layout):
        raise ValueError(f"{name} has shape {x.shape}; it must have the axes ({', '.join(layout)})")
    if "H" in layout and x.shape[-1] % count == 0:
        x = x.reshape(*x.shape[:-1], count, x.shape[-1] // count)
    elif "H" in layout or x.shape[layout.index("N")] != count:
        raise ValueError(f"{argument}={count} does not fit {name}, of shape {x.shape} as {layout}")
    return _transpose(x, layout.replace("H", "ND"), native(layout))


def from_native(x: jax.Array, layout: str) -> jax.Array:
    x = _transpose(x, native(layout), layout.replace("H", "ND"))
    return x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1]) if "H" in layout else x


def _transpose(x: jax.Array, source: str, target: str) -> jax.Array:
    return x if source == target else x.transpose([source.index(axis) for axis in target])
