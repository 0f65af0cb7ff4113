"""Checks the arguments of an attention call and reduces them to its description."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_fa.attention import layouts
from pallas_fa.attention.lengths import (
    FullLengths,
    GivenLengths,
    Lengths,
    as_array,
    as_ints,
    check_block_table,
    check_lengths,
    is_int,
)
from pallas_fa.attention.problem import PAGED_LAYOUTS, Array, Ints, Operands, Shaped, Spec

DTYPES = ("float16", "bfloat16", "float32")
MAX_HEAD_DIM = 256
PAGE_SIZES = range(16, 1024 + 1, 16)
MAX_WINDOW_SIDE = 2**30
_FLOAT_MAX = float(np.finfo(np.float32).max)
_FLOAT_TINY = float(np.finfo(np.float32).tiny)


class Extras(NamedTuple):
    """`Operands` before the lengths are clamped, which is best left until inside a jit."""

    lengths: Lengths
    arrays: dict[str, Any]  # the other operands that were given, by name

    def operands(self, spec: Spec) -> Operands:
        return Operands(self.lengths.sequences(spec), **self.arrays)


def describe(q: Any, k: Any, v: Any, **keywords: Any) -> tuple[Spec, Operands]:
    """What a backend sees of `flash_attention(q, k, v, **keywords)`.

    q, k, v, block_table, mask and sinks may be ShapeDtypeStructs. The sequences are NumPy arrays
    exactly when no length, offset or prefix was given as an array.
    """
    spec, extras = check_arguments(q, k, v, **keywords)
    return spec, extras.operands(spec)


def check_arguments(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    q_offset: ArrayLike | None = None,
    prefix: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    softcap: float | None = None,
    layout: str = "BSND",
    layout_kv: str | None = None,
    layout_out: str | None = None,
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_kv: ArrayLike | None = None,
    seqused_q: ArrayLike | None = None,
    seqused_kv: ArrayLike | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    block_table: ArrayLike | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
) -> tuple[Spec, Extras]:
    layout_q, layout_kv, layout_out = _layouts(layout, layout_kv, layout_out)
    _check_tensor("q", q, "layout", layout_q)
    for name, tensor in (("k", k), ("v", v)):
        _check_tensor(name, tensor, "layout_kv", layout_kv)
        if tensor.dtype != q.dtype:
            raise ValueError(f"{name} has dtype {tensor.dtype}; it must be {q.dtype}, like q")
    batch, extent_q, heads_q, head_dim = layouts.logical_shape(layout_q, q.shape)
    if layout_kv.startswith("PA_NZ"):
        layout_kv = layouts.nz_variant(layout_kv, head_dim, k.shape, v.shape)
    outer_kv, extent_kv, heads_kv, head_dim_v = _key_shape(layout_kv, heads_q, head_dim, k, v)

    values = (cu_seqlens_q, cu_seqlens_kv, seqused_q, seqused_kv, q_offset, prefix)
    given = GivenLengths(*map(as_ints, GivenLengths._fields, values))
    table = as_ints("block_table", block_table)
    _check_presence(layout_q, layout_kv, given, table)
    if given.cu_seqlens_q is not None:
        batch = _ragged_batch(given.cu_seqlens_q)
    page_size = None
    if layout_kv in PAGED_LAYOUTS:
        page_size = extent_kv
        extent_kv = _paged_extent(batch, page_size, table, k.shape)
        extent_kv *= outer_kv > 0  # a cache with no pages has no keys, whatever the table says
    elif layout_kv != "TND" and outer_kv != batch:
        raise ValueError(f"k has batch size {outer_kv} (shape {k.shape}); it must be q's, {batch}")

    left, right = _window(window)
    spec = Spec(
        batch=batch,
        heads_q=heads_q,
        heads_kv=heads_kv,
        head_dim=head_dim,
        head_dim_v=head_dim_v,
        dtype=np.dtype(q.dtype),
        layout_q=layout_q,
        layout_kv=layout_kv,
        layout_out=layout_out,
        extent_q=extent_q,
        extent_kv=extent_kv,
        max_q=_longest("max_seqlen_q", max_seqlen_q, extent_q),
        max_kv=_longest("max_seqlen_kv", max_seqlen_kv, extent_kv),
        page_size=page_size,
        scale=head_dim**-0.5 if scale is None else finite("scale", scale),
        causal=flag("causal", causal),
        left=left,
        right=right,
        softcap=_softcap(softcap),
        return_lse=flag("return_lse", return_lse),
        deterministic=flag("deterministic", deterministic),
    )
    if prefix is not None and not spec.causal:
        raise ValueError(f"prefix={prefix!r} needs causal=True: it widens the causal mask")
    check_lengths(spec, given)
    if page_size is not None:
        check_block_table(table, given.seqused_kv, outer_kv, page_size)

    lengths: Lengths = given
    if all(x is None for x in values[:4]) and all(x is None or is_int(x) for x in values[4:]):
        offset, shared = (int(x) if is_int(x) else None for x in values[4:])
        lengths = FullLengths(offset, shared or 0)
    arrays = {"block_table": table, "mask": _mask(spec, mask), "sinks": _sinks(spec, sinks)}
    return spec, Extras(lengths, {name: x for name, x in arrays.items() if x is not None})


def _layouts(layout: str, layout_kv: str | None, layout_out: str | None) -> tuple[str, str, str]:
    q = kv = out = layouts.canonical_layout("layout", layout, layouts.QUERY_LAYOUTS)
    if layout_kv is not None:
        kv = layouts.canonical_layout("layout_kv", layout_kv, layouts.KEY_LAYOUTS)
    if layout_out is not None:
        out = layouts.canonical_layout("layout_out", layout_out, layouts.QUERY_LAYOUTS)
    matching = "TND" if q == "TND" else "BSND or BNSD"
    if kv not in PAGED_LAYOUTS and (kv == "TND") != (q == "TND"):
        raise ValueError(
            f"layout_kv={layout_kv!r} must be {matching}, or paged, with layout={layout!r}"
        )
    if (out == "TND") != (q == "TND"):
        raise ValueError(f"layout_out={layout_out!r} must be {matching} with layout={layout!r}")
    return q, kv, out


def _check_tensor(name: str, tensor: object, argument: str, layout: str) -> None:
    if not isinstance(tensor, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        raise ValueError(f"{name} is a {type(tensor).__name__}; it must be a JAX or NumPy array")
    axes = layouts.AXES[layout]
    if len(tensor.shape) != len(axes):
        raise ValueError(
            f"{name} has shape {tensor.shape}; with {argument}={layout!r} it must have "
            f"{len(axes)} axes, ({', '.join(axes)})"
        )
    if tensor.dtype.name not in DTYPES:
        raise ValueError(f"{name} has dtype {tensor.dtype}; it must be one of {', '.join(DTYPES)}")


def _key_shape(
    layout: str, heads_q: int, head_dim: int, k: Shaped, v: Shaped
) -> tuple[int, int, int, int]:
    """v's logical shape, once k and v are known to fit q and each other."""
    keys, values = (layouts.logical_shape(layout, x.shape) for x in (k, v))
    if keys[3] != head_dim:
        raise ValueError(f"k has head dim {keys[3]} (shape {k.shape}); it must be q's, {head_dim}")
    if values[:3] != keys[:3]:
        raise ValueError(
            f"v has shape {v.shape}; it must match k's, {k.shape}, on every axis but the head dim"
        )
    for name, size in (("q", head_dim), ("v", values[3])):
        if not 1 <= size <= MAX_HEAD_DIM:
            raise ValueError(f"{name} has head dim {size}; it must be from 1 to {MAX_HEAD_DIM}")
    if not heads_q or not keys[2] or heads_q % keys[2]:
        raise ValueError(
            f"q has {heads_q} heads and k has {keys[2]} (shape {k.shape} as {layout}); "
            "q's heads must be a positive multiple of k's"
        )
    return values


def _check_presence(
    layout_q: str, layout_kv: str, given: GivenLengths, block_table: Ints | None
) -> None:
    q_side, kv_side = f"layout={layout_q!r}", f"layout_kv={layout_kv!r}"
    paged = layout_kv in PAGED_LAYOUTS
    for argument, value, needed, side, owner in (
        ("block_table", block_table, paged, kv_side, f"paged layouts ({', '.join(PAGED_LAYOUTS)})"),
        ("cu_seqlens_q", given.cu_seqlens_q, layout_q == "TND", q_side, "TND"),
        ("cu_seqlens_kv", given.cu_seqlens_kv, layout_kv == "TND", kv_side, "TND"),
    ):
        if needed and value is None:
            raise ValueError(f"{argument}=None, but {side} needs it, as an int32 array")
        if not needed and value is not None:
            raise ValueError(f"{argument} was given with {side}; it is only for {owner}")
    if paged and given.seqused_kv is None:
        raise ValueError(f"seqused_kv=None, but {kv_side} needs each sequence's length, int32 (B,)")


def _ragged_batch(cu_seqlens_q: Ints) -> int:
    if len(cu_seqlens_q.shape) != 1 or not cu_seqlens_q.size:
        raise ValueError(f"cu_seqlens_q has shape {cu_seqlens_q.shape}; it must be (B + 1,)")
    return int(cu_seqlens_q.size) - 1


def _paged_extent(batch: int, page_size: int, block_table: Ints, k: tuple[int, ...]) -> int:
    if page_size not in PAGE_SIZES:
        raise ValueError(
            f"k has block size {page_size} (shape {k}); it must be a multiple of "
            f"{PAGE_SIZES.step} from {PAGE_SIZES[0]} to {PAGE_SIZES[-1]}"
        )
    if len(block_table.shape) != 2 or block_table.shape[0] != batch:
        raise ValueError(
            f"block_table has shape {block_table.shape}; for a batch of {batch} it must be "
            f"({batch}, max_blocks)"
        )
    return int(block_table.shape[1]) * page_size


def _static(argument: str, value: object) -> object:
    """A Python scalar in place of a concrete one-element array."""
    if isinstance(value, jax.core.Tracer):
        raise ValueError(
            f"{argument} is traced ({value.aval}); it must be a Python value, fixed at compile "
            "time: list it in static_argnames, and compute it with math or NumPy, not jax.numpy"
        )
    is_scalar = isinstance(value, jax.Array | np.ndarray | np.generic) and value.size == 1
    return np.asarray(value).item() if is_scalar else value


def flag(argument: str, value: object) -> bool:
    value = _static(argument, value)
    if not isinstance(value, int) or value not in (0, 1):
        raise ValueError(f"{argument}={value!r} must be True or False")
    return bool(value)


def finite(argument: str, value: object) -> float:
    value = _static(argument, value)
    if not (is_int(value) or isinstance(value, float)) or not abs(value) <= _FLOAT_MAX:
        raise ValueError(f"{argument}={value!r} must be a finite number in float32, or None")
    return float(value)


def _softcap(softcap: object) -> float | None:
    if softcap is None:
        return None
    if (cap := finite("softcap", softcap)) < _FLOAT_TINY:
        raise ValueError(f"softcap={softcap!r} must be above 0 in float32, or None for no cap")
    return cap


def _count(argument: str, value: object, most: int, complaint: str) -> int | None:
    value = _static(argument, value)
    if value is None:
        return None
    if not is_int(value) or value < 0:
        raise ValueError(complaint)
    return min(int(value), most)


def _longest(argument: str, bound: object, extent: int) -> int:
    complaint = f"{argument}={bound!r} must be an int, 0 or more, or None"
    longest = _count(argument, bound, extent, complaint)
    return extent if longest is None else longest


def _window(window: object) -> tuple[int | None, int | None]:
    if window is None:
        return None, None
    complaint = f"window={window!r} must be (left, right), each 0 or more, or None for unbounded"
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise ValueError(complaint)
    left, right = (_count("window", side, MAX_WINDOW_SIDE, complaint) for side in window)
    return left, right


def _mask(spec: Spec, mask: object) -> Shaped | None:
    if mask is None:
        return None
    if spec.layout_q == "TND":
        raise ValueError("mask was given with layout='TND'; a dense mask needs BSND or BNSD")
    mask = as_array("mask", mask)
    if mask.dtype != np.bool_:
        raise ValueError(f"mask has dtype {mask.dtype}; it must be bool, with True = attend")
    full = (spec.batch, spec.heads_q, spec.extent_q, spec.extent_kv)
    shape = (1,) * (len(full) - len(mask.shape)) + tuple(mask.shape)
    if len(shape) > len(full) or any(n not in (1, m) for n, m in zip(shape, full, strict=True)):
        raise ValueError(
            f"mask has shape {mask.shape}; it must broadcast to (B, Nq, Sq, Skv) = {full}"
        )
    if isinstance(mask, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, mask.dtype)
    return mask.reshape(shape)


def _sinks(spec: Spec, sinks: object) -> Array | None:
    if sinks is None:
        return None
    sinks = as_array("sinks", sinks)
    if sinks.dtype == np.float64:  # what NumPy and Python lists give by default
        sinks = sinks.astype(jnp.float32)
    if sinks.dtype != np.float32:
        raise ValueError(f"sinks has dtype {sinks.dtype}; it must be float32")
    if sinks.shape != (spec.heads_q,):
        raise ValueError(
            f"sinks has shape {sinks.shape}; it must be ({spec.heads_q},), one for each query head"
        )
    return sinks
