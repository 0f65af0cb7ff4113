"""Attention cases with seeded random tensors, from sizes or from the tensors' shapes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from lab import room
from lab._math import cdiv
from lab.ops.attention import drawn_options
from lab.ops.attention.op import LATENT_OP, OP
from lab.ops.recipe import OPTIONAL, Recipe, checked
from lab.ops.values import Bernoulli, Distribution, Normal, Random, Uniform, float_dtype
from npu_runner.core.signature import Arguments
from npu_runner.ops.attention.layouts import AXES, logical_shape, resolve_kv_layout

type Lengths = int | Sequence[int]

_FLOAT32 = np.dtype(np.float32)


def attention(
    name: str,
    batch: int | None,
    heads: int,
    kv_heads: int | None,
    q_len: Lengths,
    kv_len: Lengths,
    head_dim: int,
    *,
    head_dim_v: int | None = None,
    layout: str = "BSND",
    layout_kv: str | None = None,
    block_size: int = 128,
    dense_mask: float | None = None,
    **options: Any,
) -> Recipe:
    """A case from its sizes, in any layout.

    A length is one number, or one for each sequence; `cu_seqlens`, `seqused` and a shuffled
    `block_table` follow from the layouts. `dense_mask` is the share of keys that a random mask
    keeps. `options` are those of `attention_of_shapes`.
    """
    from pallas_fa.attention import layouts

    layout = layouts.canonical_layout("layout", layout, layouts.QUERY_LAYOUTS)
    kv = layouts.canonical_layout("layout_kv", layout_kv or layout, layouts.KEY_LAYOUTS)
    if batch is None:
        batch = max(np.size(q_len), np.size(kv_len))
    if kv_heads is None:
        kv_heads = heads if options.get("rope_dim") is options.get("indices") is None else 1
    head_dim_v = head_dim if head_dim_v is None else head_dim_v
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "block_size": block_size}
    for argument, value in (sizes | {"head_dim": head_dim, "head_dim_v": head_dim_v}).items():
        if value < 1:
            raise ValueError(f"{argument}={value} must be 1 or more")
    if "NZ" in kv and (block_size % 16 or (kv == "PA_NZ" and (head_dim % 16 or head_dim_v % 16))):
        raise ValueError(
            f"layout_kv={kv!r} needs multiples of 16, but block_size={block_size}, "
            f"head_dim={head_dim} and head_dim_v={head_dim_v}"
        )
    q_tokens, kv_tokens = _total("q_len", q_len, batch), _total("kv_len", kv_len, batch)
    elements = q_tokens * heads * head_dim + kv_tokens * kv_heads * (head_dim + head_dim_v)
    room.require_memory(name, max(2 * elements, 8 * batch))

    derived: dict[str, Any] = {}
    shapes = []
    for side, form, lengths, n, dims in (
        ("q", layout, q_len, heads, [head_dim]),
        ("kv", kv, kv_len, kv_heads, [head_dim, head_dim_v]),
    ):
        each = np.broadcast_to(np.asarray(lengths, np.int64), batch)
        axes = {"B": batch, "N": n, "S": int(each.max()), "T": int(each.sum()), "16": 16}
        if form == "TND":
            derived[f"cu_seqlens_{side}"] = np.append(0, np.cumsum(each))
            derived[f"max_seqlen_{side}"] = axes["S"]
        elif form.startswith("PA_"):
            pages = cdiv(each, block_size)
            derived |= {"seqused_kv": each, "block_table_shape": (batch, max(int(pages.max()), 1))}
            axes |= {"blocks": int(pages.sum()) + 1, "block_size": block_size}
            axes["block_size/16"] = block_size // 16
        elif each.min() != each.max():
            derived[f"seqused_{side}"] = each
        for dim in dims:
            axes |= {"D": dim, "D/16": dim // 16}
            shapes.append(tuple(axes[axis] for axis in layouts.AXES[form]))
    if dense_mask is not None:
        if not 0 <= dense_mask <= 1:
            raise ValueError(f"dense_mask={dense_mask} must be a share, from 0 to 1")
        paged = derived.get("block_table_shape")
        width = paged[1] * block_size if paged else int(np.max(kv_len))
        shape = (batch, 1, int(np.max(q_len)), width)
        derived["mask"] = Random(shape, np.dtype(bool), Bernoulli(dense_mask))
    given = {key: value for key, value in options.items() if value is not None}
    q, k, v = shapes
    return attention_of_shapes(name, q, k, v, layout=layout, layout_kv=kv, **derived | given)


def attention_of_shapes(
    name: str,
    q_shape: Sequence[int],
    k_shape: Sequence[int],
    v_shape: Sequence[int],
    *,
    dtype: DTypeLike = "float16",
    values: Distribution | Sequence[Distribution] = Normal(),  # noqa: B008
    sinks: ArrayLike | Distribution | None = None,
    block_table_shape: Sequence[int] | None = None,
    grad: bool = False,
    lse_grad: bool = False,
    return_lse: bool | None = None,
    sharp: bool = False,
    seed: int = 0,
    source: Arguments | None = None,
    **keywords: Any,
) -> Recipe:
    """A case from the shapes of q, k and v. `keywords` are those of `flash_attention`.

    `values` is one distribution, or one each for q, k and v. `sinks` is an array, a distribution
    or True. A paged case with no `block_table` gets a shuffled one, of `block_table_shape` if that
    is given. `grad` adds a cotangent of the output, and `lse_grad` one of the LSE too.
    `sharp` replaces the values of q, k, v and the sinks by ones that show every standard fault.
    With no `return_lse`, backends are asked for the LSE, but only a strict comparison requires it.

    These draw an option's values: `bias="NQK"` (the axes that it has, of B, N, Q and K),
    `alibi_slopes=True`, `segment_ids=3` (documents), `dropout_rate` with no mask, `tree_mask=True`,
    and `kv_dtype` with `kv_scales` ("tensor", "head", "channel", "token" or "block"). `rope_dim`,
    which may be 0, makes it a case of `latent_attention`, whose cache is k. So does `indices`: an
    array, or the length of the lists to draw.
    """
    dtype = float_dtype(dtype)
    each = values if isinstance(values, Sequence) else [values] * 3
    tensors: dict[str, Any] = {
        key: Random(_shape(f"{key}_shape", shape), dtype, how)
        for key, shape, how in zip("qkv", (q_shape, k_shape, v_shape), each, strict=True)
    }
    room.require_memory(name, sum(tensor.nbytes for tensor in tensors.values()))
    layout = str(keywords.get("layout") or "BSND").upper()
    if isinstance(sinks := Normal() if sinks is True else sinks, Normal | Uniform):
        heads = tensors["q"].shape[2:3] if layout == "BSND" else tensors["q"].shape[1:2]
        tensors["sinks"] = Random(heads, _FLOAT32, sinks)
    elif sinks is not False:
        tensors["sinks"] = sinks
    if keywords.get("block_table") is None:
        keywords["block_table"] = _shuffled_table(tensors, keywords, block_table_shape, seed)
    keywords["return_lse"] = return_lse is None or return_lse or lse_grad
    if return_lse is None and not lse_grad:
        source = {**(source or {}), OPTIONAL: ["lse"]}
    wanted = drawn_options.pop_wanted(keywords)
    recipe = checked(OP, name, tensors, keywords, source, seed)
    if wanted:
        tensors, keywords = drawn_options.with_drawn(recipe, wanted), {}
        recipe = checked(
            LATENT_OP if "kv" in tensors else OP, name, tensors, keywords, source, seed
        )
    if not (grad or lse_grad):
        return recipe.sharpened() if sharp else recipe
    shapes = recipe.record.shapes(recipe.params | recipe.tensors)
    tensors["dout"] = Random(shapes["out"], dtype, Normal())
    if lse_grad:
        tensors["dlse"] = Random(shapes["lse"], _FLOAT32, Normal())
    recipe = checked(recipe.record, name, tensors, keywords, source, seed)
    return recipe.sharpened() if sharp else recipe


def _shape(argument: str, shape: Sequence[int]) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, list | tuple) else [None]
    if not all(isinstance(n, int | np.integer) and type(n) is not bool and n >= 0 for n in sizes):
        raise ValueError(f"{argument}={shape!r} must be a list of whole numbers, 0 or more")
    return tuple(map(int, shape))


def _total(argument: str, lengths: Lengths, batch: int) -> int:
    each = [int(n) for n in np.ravel(lengths)]
    if len(each) not in (1, batch) or min(each) < 0:
        raise ValueError(
            f"{argument}={lengths} must be one length, or one for each of the {batch} sequences, "
            "each 0 or more"
        )
    return sum(each) * (batch // len(each))


def _shuffled_table(
    tensors: Arguments, keywords: Arguments, shape: Sequence[int] | None, seed: int
) -> np.ndarray | None:
    """Distinct pages in random order; sequences share pages only if the cache is too small."""
    q, k, v = (tensors[name].shape for name in "qkv")
    layout = resolve_kv_layout(str(keywords.get("layout_kv")), k, v, q[-1] if q else 0)
    if not layout.startswith("PA_") or len(k) != len(AXES.get(layout, ())):
        return None
    blocks, block_size, _, _ = logical_shape(layout, k)
    used = keywords.get("seqused_kv")
    if used is None:
        raise ValueError(f"seqused_kv=None, but layout_kv={layout!r} needs each sequence's length")
    pages = cdiv(np.ravel(used).astype(np.int64), max(block_size, 1))
    if shape is None:
        shape = (len(pages), int(pages.max(initial=1)))
    shape = _shape("block_table_shape", shape)
    room.require_memory("block_table", 8 * math.prod(shape))
    table = np.zeros(shape, np.int32)
    if len(shape) == 2 and shape[0] == len(pages) and blocks:
        reached = np.arange(shape[1]) < pages[:, None]
        order = np.random.default_rng(abs(seed)).permutation(blocks)
        table[reached] = np.resize(order, int(reached.sum()))
    return table
