"""Checks the arguments of an attention call and reduces them to its description."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_fa import backends
from pallas_fa._memo import Memo
from pallas_fa.attention import layouts, operands
from pallas_fa.attention.lengths import (
    FullLengths,
    GivenLengths,
    Lengths,
    as_ints,
    check_block_table,
    check_lengths,
    check_side,
    is_int,
    known,
)
from pallas_fa.attention.options import Options
from pallas_fa.attention.problem import MAX_WINDOW_SIDE, PAGED_LAYOUTS, Ints, Operands, Shaped, Spec

DTYPES = ("float16", "bfloat16", "float32")
QUANTISED_DTYPES = ("int8", "float8_e4m3fn")
_FLOAT_MAX = float(np.finfo(np.float32).max)
_FLOAT_TINY = float(np.finfo(np.float32).tiny)
# Options whose values no check reads. A page that masks hide need not exist.
_UNREAD_IF_PAGED = {"sinks", "alibi_slopes", "tree_mask", "dropout_key", "dropout_mask"}
_UNREAD_IF_PAGED |= {"q_rope", "k_rope", "k_scale", "v_scale", "k_rope_scale"}
_UNREAD = _UNREAD_IF_PAGED | {"mask", "bias", "segment_ids", "indices"}
_checked = Memo[Spec]()


class AuxTensors(NamedTuple):
    """`Operands` before the lengths are clamped, which is best left until inside a jit."""

    lengths: Lengths
    arrays: dict[str, Any]  # the other operands that were given, by name

    def operands(self, spec: Spec) -> Operands:
        return Operands(self.lengths.sequences(spec), self.lengths, **self.arrays)


def describe(q: Any, k: Any, v: Any, **keywords: Any) -> tuple[Spec, Operands]:
    """What a backend sees of `flash_attention(q, k, v, **keywords)`.

    Any array but the lengths may be a ShapeDtypeStruct. The sequences are NumPy arrays
    exactly when no length, offset or prefix was given as an array.
    """
    spec, aux = check_arguments(q, k, v, Options(**keywords))
    return spec, aux.operands(spec)


def check_arguments(q: Any, k: Any, v: Any, options: Options) -> tuple[Spec, AuxTensors]:
    names = GivenLengths._fields[:-2]
    values = [getattr(options, name) for name in names]
    given = GivenLengths(*map(as_ints, names, values), *_window(options.window)[1])
    table = as_ints("block_table", options.block_table)
    used = {name: x for name, x in vars(options).items() if x is not None}
    unread = _UNREAD if table is None else _UNREAD_IF_PAGED
    arrays: dict[str, Any] = {}
    spec = _checked(
        lambda: _check(q, k, v, options, given, table, arrays),
        tuple(used),
        shapes=[q, k, v, *(x for name, x in used.items() if name in unread)],
        values=[x for name, x in used.items() if name not in unread],
    )
    arrays = arrays or _arrays(spec, k, v, options)
    arrays = arrays if table is None else {"block_table": table} | arrays

    lengths: Lengths = given
    full = all(x is None for x in values[:4]) and not spec.traced_window
    if full and all(x is None or is_int(x) for x in values[4:]):
        offset, shared = (int(x) if is_int(x) else None for x in values[4:])
        lengths = FullLengths(offset, shared or 0)
    return spec, AuxTensors(lengths, arrays)


def _check(
    q: Any,
    k: Any,
    v: Any,
    options: Options,
    given: GivenLengths,
    table: Any,
    arrays: dict[str, Any],
) -> Spec:
    """It puts the optional operands in `arrays`."""
    spec = _spec(q, k, v, options, given, table)
    if options.prefix is not None and not spec.causal:
        raise ValueError(f"prefix={options.prefix!r} needs causal=True: it widens the causal mask")
    check_lengths(spec, given)
    query_side = options.cu_seqlens_q, options.seqused_q
    check_side("q", spec.extent_q, spec.max_q, *query_side)
    check_side("kv", spec.extent_kv, spec.max_kv, options.cu_seqlens_kv, options.seqused_kv)
    has_rope = any(x is not None for x in (options.q_rope, options.k_rope, options.k_rope_scale))
    if has_rope or options.latent:
        if (heads := spec.heads_kv) != 1:
            raise ValueError(f"k has {heads} heads (shape {k.shape}); a latent cache has one")
        rope_dim = _rope_dim(spec, q, k, options.q_rope, options.k_rope) if has_rope else 0
        spec = dataclasses.replace(spec, rope_dim=rope_dim)
    arrays |= _arrays(spec, k, v, options)
    if "bias" in arrays:
        shape, dtype = arrays["bias"].shape, arrays["bias"].dtype
        spec = dataclasses.replace(spec, bias_shape=shape, bias_dtype=dtype, split_lse=True)
    if "k_scale" in arrays and len(arrays["k_scale"].shape) > 2:
        spec = dataclasses.replace(spec, scale_blocks=arrays["k_scale"].shape[-1])
    if "tree_mask" in arrays:
        windowed = (spec.left, spec.right) != (None, None)
        by_depth = spec.causal or windowed or "alibi_slopes" in arrays
        max_q = min(spec.max_q, arrays["tree_mask"].shape[-1])
        spec = dataclasses.replace(spec, max_q=max_q, by_depth=by_depth)
        check_side("q", spec.extent_q, max_q, *query_side, "tree_mask's M")
    check_block_table(spec, options.block_table, k.shape[0], given, _key_masks(spec, given, arrays))
    return spec


def _spec(q: Any, k: Any, v: Any, options: Options, given: GivenLengths, table: Any) -> Spec:
    """What follows from the tensors' shapes and the static options."""
    layout_q, layout_kv, layout_out = _layouts(
        options.layout, options.layout_kv, options.layout_out
    )
    _check_tensor("q", q, "layout", layout_q, DTYPES)
    _check_tensor("k", k, "layout_kv", layout_kv, (q.dtype.name, *QUANTISED_DTYPES))
    _check_tensor("v", v, "layout_kv", layout_kv, (k.dtype.name,))
    batch, extent_q, heads_q, head_dim = layouts.logical_shape(layout_q, q.shape)
    if layout_kv.startswith("PA_NZ"):
        layout_kv = layouts.nz_variant(layout_kv, head_dim, k, v)
    outer_kv, extent_kv, heads_kv, head_dim_v = _key_shape(layout_kv, heads_q, head_dim, k, v)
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
    (left, right), _ = _window(options.window)
    return Spec(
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
        max_q=_longest("max_seqlen_q", options.max_seqlen_q, extent_q),
        max_kv=_longest("max_seqlen_kv", options.max_seqlen_kv, extent_kv),
        page_size=page_size,
        scale=head_dim**-0.5 if options.scale is None else finite("scale", options.scale),
        causal=flag("causal", options.causal),
        left=left,
        right=right,
        traced_window=given.left is not None or given.right is not None,
        softcap=_softcap(options.softcap),
        return_lse=flag("return_lse", options.return_lse),
        deterministic=flag("deterministic", options.deterministic),
        dropout_rate=check_dropout(options.dropout_rate, options.dropout_key, options.dropout_mask),
        kv_dtype=None if k.dtype == q.dtype else np.dtype(k.dtype),
    )


def _arrays(spec: Spec, k: Shaped, v: Shaped, options: Options) -> dict[str, Any]:
    """The optional operands, by their names in `Operands`."""
    arrays = {}
    for name in ("mask", "sinks", "bias", "alibi_slopes", "dropout_mask", "tree_mask", "indices"):
        if (value := getattr(options, name)) is not None:
            arrays[name] = getattr(operands, name)(spec, value)
    if spec.dropout_rate and options.dropout_key is not None:
        drawn = (1, 1) if options.broadcast_dropout else (spec.batch, spec.heads_q)
        arrays["dropout_seeds"] = operands.dropout_seeds(drawn, options.dropout_key)
    if options.segment_ids is not None:
        ids = operands.segment_ids(spec, options.segment_ids)
        arrays["q_segment_ids"], arrays["kv_segment_ids"] = ids
    if spec.rope_dim:
        arrays |= {"q_rope": options.q_rope, "k_rope": options.k_rope}
    for name, stored in (("k_scale", k), ("v_scale", v), ("k_rope_scale", options.k_rope)):
        if (value := getattr(options, name)) is not None:
            in_blocks = spec.latent and name != "k_rope_scale"
            arrays[name] = operands.scale(name, value, stored, spec.layout_kv, in_blocks)
    return arrays


def _key_masks(
    spec: Spec, given: GivenLengths, arrays: dict[str, Any]
) -> Iterator[np.ndarray | None]:
    """False where an operand hides a key, or None for one whose values are not known."""
    for name, hidden_from in (("mask", False), ("bias", -np.inf), ("kv_segment_ids", -1)):
        if name in arrays:
            yield None if (x := known(arrays[name])) is None else ~(x <= hidden_from)
    if "indices" in arrays:
        yield None if (x := known(arrays["indices"])) is None else _listed(spec, given, x)


def _listed(spec: Spec, given: GivenLengths, indices: np.ndarray) -> np.ndarray:
    """bool (B, Skv): the keys that some query of each sequence lists."""
    listed, own = np.zeros((spec.batch, spec.extent_kv), bool), given.sequences(spec, np)
    for sequence, (start, length) in enumerate(zip(own.q_start, own.q_len, strict=True)):
        keys = (indices if spec.layout_q == "TND" else indices[sequence])[start : start + length]
        listed[sequence, keys[(keys >= 0) & (keys < spec.extent_kv)]] = True
    return listed


def _rope_dim(spec: Spec, q: Shaped, k: Shaped, q_rope: Shaped, k_rope: Shaped) -> int:
    _check_tensor("q_rope", q_rope, "layout", spec.layout_q, (q.dtype.name,))
    _check_tensor("k_rope", k_rope, "layout_kv", spec.layout_kv, (q.dtype.name, *QUANTISED_DTYPES))
    if q_rope.shape[:-1] != q.shape[:-1] or not q_rope.shape[-1]:
        raise ValueError(
            f"q_rope has shape {q_rope.shape}; it must match q's, {q.shape}, on every axis but "
            "the head dim"
        )
    keys, rope = (layouts.logical_shape(spec.layout_kv, x.shape) for x in (k, k_rope))
    tiled = not spec.layout_kv.startswith("PA_NZ") or layouts.has_nz_tiles(k_rope)
    if rope != (*keys[:3], q_rope.shape[-1]) or not tiled:
        raise ValueError(
            f"k_rope has shape {k_rope.shape}; as {spec.layout_kv} it must match the latent "
            f"cache's, {k.shape}, but for q_rope's head dim, {q_rope.shape[-1]}"
        )
    return rope[3]


def check_dropout(rate: object, key: object, mask: object) -> float:
    rate = _static("dropout_rate", rate)
    if not (is_int(rate) or isinstance(rate, float)) or not 0 <= rate < 1:
        raise ValueError(f"dropout_rate={rate!r} must be a number from 0 to below 1")
    if rate and (key is None) == (mask is None):
        raise ValueError(f"dropout_rate={rate} needs exactly one of dropout_key and dropout_mask")
    if mask is not None and not rate:
        raise ValueError(
            "dropout_mask was given with dropout_rate=0; give the rate it was drawn at"
        )
    return float(rate)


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


def _check_tensor(
    name: str, tensor: object, argument: str, layout: str, dtypes: tuple[str, ...]
) -> None:
    if not isinstance(tensor, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        raise ValueError(f"{name} is a {type(tensor).__name__}; it must be a JAX or NumPy array")
    axes = layouts.AXES[layout]
    if len(tensor.shape) != len(axes):
        raise ValueError(
            f"{name} has shape {tensor.shape}; with {argument}={layout!r} it must have "
            f"{len(axes)} axes, ({', '.join(axes)})"
        )
    if tensor.dtype.name not in dtypes:
        allowed = (
            f"one of {', '.join(dtypes)}"
            if dtypes[1:]
            else f"{dtypes[0]}, like {'q' if name[0] == 'q' else 'k'}"
        )
        raise ValueError(f"{name} has dtype {tensor.dtype}; it must be {allowed}")
    backends.refuse_symbolic(name, tensor.shape)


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
        if not size:
            raise ValueError(f"{name} has head dim 0; it must be 1 or more")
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
    if not page_size:
        raise ValueError(f"k has block size 0 (shape {k}); it must be 1 or more")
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


def _window(window: Any) -> tuple[list[int | None], list[Ints | None]]:
    """The most that each side can be; and each as an int32 scalar if it is traced, else None."""
    if window is None:
        return [None, None], [None, None]
    complaint = f"window={window!r} must be (left, right), each 0 or more, or None for unbounded"
    shape = (len(window),) if isinstance(window, tuple | list) else getattr(window, "shape", ())
    if shape != (2,):
        raise ValueError(complaint)
    bounds, traced = list[int | None](), list[Ints | None]()
    for side in window:
        is_traced = isinstance(side, jax.core.Tracer)
        if is_traced and side.size != 1:
            raise ValueError(f"window has a side of shape {side.shape}; each must be one int")
        widest = MAX_WINDOW_SIDE if is_traced else side
        bounds.append(_count("window", widest, MAX_WINDOW_SIDE, complaint))
        traced.append(as_ints("window", side.reshape(())) if is_traced else None)
    return bounds, traced


@contextlib.contextmanager
def renamed(**names: str) -> Iterator[None]:
    """Rewrites the library's errors so that they name the arguments that the caller wrote."""
    try:
        yield
    except ValueError as error:
        pattern = rf"(?<![\w'])({'|'.join(names)})(?==|\[| has | is | was )"
        error.args = (re.sub(pattern, lambda match: names[match[1]], str(error)),)
        raise
