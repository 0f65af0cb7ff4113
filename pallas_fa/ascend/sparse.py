"""torch_npu's `sparse_mode` and its lists of lengths, as keywords of `flash_attention`."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_fa import backends
from pallas_fa.ascend import arguments
from pallas_fa.attention.layouts import logical_shape
from pallas_fa.attention.lengths import as_ints, known
from pallas_fa.attention.problem import Int, Ints

DEFAULT, DENSE, TOP_LEFT, BOTTOM_RIGHT, BAND, PREFIX, PREFIX_TEMPLATE = range(7)
TREE = 9
UNBOUNDED = 2**31 - 1
_PREFIX_TEMPLATE_SHAPE = (3072, 2048)
# The library's names, and torch_npu's.
NAMES = {
    "q": "query",
    "k": "key",
    "v": "value",
    "mask": "atten_mask",
    "layout": "input_layout",
    "cu_seqlens_q": "(0, *actual_seq_qlen)",
    "cu_seqlens_kv": "(0, *actual_seq_kvlen)",
    "seqused_q": "actual_seq_qlen",
    "seqused_kv": "actual_seq_kvlen",
}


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


def tree_keywords(atten_mask: jax.Array, cu_seqlens_q: Ints | None) -> dict[str, Any]:
    """Mode 9's mask is (B, Sq, Sq); in TND, each sequence's square, flattened and joined."""
    keep = arguments.keep_mask("atten_mask", atten_mask)
    if cu_seqlens_q is None:
        return {"tree_mask": keep[:, 0] if keep.ndim == 4 and keep.shape[1] == 1 else keep}
    lengths, size = cu_seqlens_q[1:] - cu_seqlens_q[:-1], math.isqrt(keep.size)
    needed = keep.size
    if (values := known(lengths)) is not None:
        size, needed = int(values.max(initial=1)), int(np.square(values).sum())
    if keep.ndim != 1 or keep.size < max(needed, 1):
        raise ValueError(
            f"atten_mask has shape {np.shape(atten_mask)}; with sparse_mode={TREE} in TND it must "
            "be flat, and hold an Lq by Lq square for each sequence"
        )
    lengths = lengths[:, None, None]
    starts = (lengths**2).cumsum(0) - lengths**2
    index = starts + np.arange(size)[None, :, None] * lengths + np.arange(size)[None, None]
    return {"tree_mask": jnp.take(keep, index, mode="clip"), "max_seqlen_q": size}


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


def warn_ignored(mode: int, band: dict[str, int], why: str) -> None:
    stated = ", ".join(f"{name}={side}" for name, side in band.items())
    backends.warn(
        f"sparse_mode={mode}, {stated} have no effect, as on Ascend, because {why}; "
        "pallas_fa.flash_attention applies `causal` and `window` in every case"
    )


def extent_kv(k: jax.Array, keywords: dict[str, Any]) -> int:
    tokens = logical_shape(keywords.get("layout_kv", keywords["layout"]), k.shape)[1]
    return tokens * np.shape(keywords["block_table"])[-1] if "block_table" in keywords else tokens


def diagonal_of(q: jax.Array, k: jax.Array, keywords: dict[str, Any]) -> Any:
    """Lkv - Lq: an int, or one for each sequence."""

    def lengths(side: str, extent: int) -> Any:
        totals, used = keywords.get(f"cu_seqlens_{side}"), keywords.get(f"seqused_{side}")
        return totals[1:] - totals[:-1] if totals is not None else extent if used is None else used

    keys = lengths("kv", extent_kv(k, keywords))
    queries = lengths("q", logical_shape(keywords["layout"], q.shape)[1])
    if np.ndim(keys) and np.ndim(queries) and len(keys) != len(queries):
        raise ValueError(
            f"actual_seq_kvlen has {len(keys)} lengths; it must have {len(queries)}, "
            "like actual_seq_qlen"
        )
    return keys - queries
