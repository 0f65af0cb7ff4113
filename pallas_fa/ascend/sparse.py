"""torch_npu's `sparse_mode` and its lists of lengths, as keywords of `flash_attention`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_fa.ascend import arguments
from pallas_fa.attention.lengths import as_ints, known
from pallas_fa.attention.problem import Int, Ints

DEFAULT, DENSE, TOP_LEFT, BOTTOM_RIGHT, BAND, PREFIX, PREFIX_TEMPLATE = range(7)
UNBOUNDED = 2**31 - 1
_PREFIX_TEMPLATE_SHAPE = (3072, 2048)


def running_totals(name: str, totals: Ints | None) -> Ints:
    """`cu_seqlens` from totals that lack the leading 0. Zeros at the end are unused sequences."""
    totals = _list(name, totals)
    if (values := known(totals)) is None:
        return jax.lax.cummax(jnp.pad(totals.astype(jnp.int32), (1, 0)))
    used = np.trim_zeros(np.append(0, values), "b")
    if (np.diff(used) < 0).any():
        raise ValueError(f"{name}={values.tolist()} must be running totals, which never fall")
    return np.maximum.accumulate(np.append(0, values)).astype(np.int32)


def per_sequence(name: str, lengths: Ints | None, batch: int) -> Ints | None:
    """`seqused` from one length for all, or from a list of at least `batch`."""
    if lengths is None:
        return None
    lengths = _list(name, lengths)
    if len(lengths) != 1 and len(lengths) < batch:
        raise ValueError(f"{name} has {len(lengths)} lengths; it must have 1, or {batch} or more")
    return lengths.repeat(batch) if len(lengths) == 1 else lengths[:batch]


def _list(name: str, values: object) -> Ints:
    array = as_ints(name, values)
    if array is None or array.ndim != 1:
        raise ValueError(f"{name}={values!r} must be a list of ints for this layout")
    return array


def mask_keywords(
    mode: int, atten_mask: jax.Array, band: dict[str, int], diagonal: Int, prefix: object = None
) -> dict[str, Any]:
    """`band` holds the two token counts by name, left first. `diagonal` is Lkv - Lq."""
    keywords: dict[str, Any] = {}
    if mode in (DEFAULT, DENSE, PREFIX):
        keywords["mask"] = arguments.keep_mask("atten_mask", atten_mask)
    else:
        template = _PREFIX_TEMPLATE_SHAPE if mode == PREFIX_TEMPLATE else arguments.TEMPLATE_SHAPE
        shape = np.shape(atten_mask)
        if shape[-2:] != template or any(n != 1 for n in shape[:-2]):
            raise ValueError(
                f"atten_mask has shape {shape}; with sparse_mode={mode} it must be the fixed "
                f"{template} template. A dense mask goes with sparse_mode=0 or 1"
            )
    if mode == DEFAULT:
        return keywords | _band(band, 0, top_left=True)
    if mode == BAND:
        return _band(band, diagonal, top_left=False)
    if mode in (PREFIX, PREFIX_TEMPLATE):
        keywords["prefix"] = _list("prefix", prefix)
    return keywords | {"causal": mode != DENSE, "q_offset": 0 if mode == TOP_LEFT else None}


def _band(band: dict[str, int], diagonal: Int, top_left: bool) -> dict[str, Any]:
    """A negative side moves the band off the diagonal; our windows move by `q_offset`."""
    left, right = band.values()
    if not all(isinstance(side, int | np.integer) for side in (left, right)) or left + right < 0:
        stated = " and ".join(f"{name}={side!r}" for name, side in band.items())
        raise ValueError(f"{stated} must be ints whose sum is 0 or more, or the band is empty")
    shift = min(right, 0) - min(left, 0)
    window = (
        None if left >= UNBOUNDED else left + shift,
        None if right >= UNBOUNDED else right - shift,
    )
    if window == (None, None):
        return {}
    return {"window": window, "q_offset": diagonal + shift if shift or top_left else None}
