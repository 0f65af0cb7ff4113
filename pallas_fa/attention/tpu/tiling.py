"""The shape of a tile of work. It affects speed, and never which keys a query sees.

The general kernels' sizes are the best in results/tpu_attention_probe.md.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pallas_fa.attention.problem import MAX_HEAD_DIM, PADDED_LAYOUTS, Operands, Spec

LANES = 128
ROW_STEP = 16  # rows of 16-bit values in a vector register
FEW_ROWS = 64  # up to here a step is bound by latency, so it takes all its heads at once
MASK_KEYS = 32 * LANES  # keys of a dense mask in one register of bits
# v4 has 16 MiB of VMEM a core, and later chips give a kernel at least that by default.
_VMEM_BYTES = 14 << 20
_PREFILL_TILE = 512  # rows of a KV head, and keys
_DECODE_BYTES = 4 << 20  # of K and V in a block
_STEP_SCORES = 2 << 20  # a step of a prefill is straight-line code, and more takes long to compile


@dataclasses.dataclass(frozen=True)
class Tiling:
    block_m: int  # rows in a tile; a power of two
    block_n: int  # keys in a block; a power of two
    packed: int = 1  # query heads of one KV head that are interleaved in a tile's rows (GQA)
    heads: int = 1  # KV heads that a tile takes together
    token_major: bool = False  # K and V are read as (tokens, heads, D), and transposed in VMEM
    narrow: int = 0  # rows that are computed for a sequence with few in the tile; 0 for all
    vmem_limit: int | None = None  # in bytes, if the compiler's default is too low


def unsupported(spec: Spec, lengths: object) -> str | None:
    if spec.rope_dim is not None and (spec.head_dim > 512 or spec.rope_dim > 128):
        return "the kernel takes up to 512 latent and 128 rotary dims"
    if (widest := max(spec.head_dim, spec.head_dim_v)) > MAX_HEAD_DIM and not spec.latent:
        return f"it has head dim {widest}, and the kernels take from 1 to {MAX_HEAD_DIM}"
    if spec.page_size is not None and spec.page_size not in range(16, 1025, 16):
        return f"it has block size {spec.page_size}, and the kernel takes 16, 32, ... 1024"
    return None


def tree_period(spec: Spec) -> int:
    """A tree's bits are stored for the keys modulo this, in which its own keys all differ."""
    return _power_of_two(spec.max_q, LANES)


def forward_tiling(spec: Spec, dense_mask: bool, operands: Operands | None = None) -> Tiling:
    packed = _packed(spec, operands)
    measure = functools.partial(_with_operands, _forward_bytes, operands)
    rows, keys = _largest(spec, packed)
    decode = rows <= FEW_ROWS
    token_major = _lies_token_major(spec) and (spec.paged or decode)
    token_major &= packed == spec.group
    heads = 1
    if token_major:
        heads = min(spec.heads_kv, 8)
    elif (spec.paged or decode) and packed == spec.group:  # one DMA brings several heads
        heads = max(n for n in range(1, 9) if spec.heads_kv % n == 0)
    if decode and not spec.deterministic:
        keys = min(_power_of_two(spec.max_kv, LANES), max(2048 // _power_of_two(heads, 1), 256))
        if not dense_mask and (
            larger := _long_decode(spec, Tiling(rows, keys, packed, heads, token_major), measure)
        ):
            return larger
    tiling = _shrink(spec, Tiling(rows, keys, packed, heads, token_major), dense_mask, measure)
    longer = dataclasses.replace(tiling, block_n=2 * tiling.block_n)
    if _is_long(spec, tiling) and not dense_mask and measure(spec, longer) <= _VMEM_BYTES:
        tiling = longer
    narrow = pl.cdiv(packed, ROW_STEP) * ROW_STEP
    if ROW_STEP % packed and packed % ROW_STEP:
        narrow += ROW_STEP  # a token's rows may start anywhere in a register
    mixed = spec.layout_q == "TND" or spec.paged or spec.deterministic
    if mixed and narrow <= FEW_ROWS < tiling.block_m:
        return dataclasses.replace(tiling, narrow=narrow)
    return tiling


def _long_decode(
    spec: Spec, tiling: Tiling, measure: Callable[[Spec, Tiling], int]
) -> Tiling | None:
    """Larger blocks where VMEM has room, so that a DMA's fixed cost matters less."""
    room = vmem_bytes()
    for factor in (4, 2):
        larger = dataclasses.replace(tiling, block_n=factor * tiling.block_n, vmem_limit=room)
        block_bytes = 2 * larger.heads * larger.block_n * sum(_widths(spec)[:2])
        is_long = spec.max_kv >= 2 * larger.block_n and larger.block_n <= MASK_KEYS
        if is_long and block_bytes <= _DECODE_BYTES and measure(spec, larger) <= room * 7 // 8:
            return larger
    return None


def prefill_tiling(spec: Spec) -> Tiling | None:
    """For the kernel of `prefill.py`. None where the general one is faster, or it does not fit."""
    dims = spec.head_dim, spec.head_dim_v
    usual_length = spec.extent_q // spec.batch if spec.layout_q == "TND" else spec.max_q
    if spec.paged or usual_length < LANES or any(dim % ROW_STEP for dim in dims):
        return None
    sides = (
        (spec.layout_q, spec.heads_q),
        (spec.layout_kv, spec.heads_kv),
        (spec.layout_out, spec.heads_q),
    )
    token_major = any(stored_order(*side, dim) == "SND" for side in sides for dim in dims)
    heads = max(n for n in range(1, 9) if spec.heads_kv % n == 0)
    if token_major and heads not in (8, spec.heads_kv):
        return None
    if heads * spec.group == 1 and not any(dim % LANES for dim in dims):
        return None  # a step would have no second head to overlap with, and nothing is copied
    room = vmem_bytes()
    sizes = _PREFILL_TILE, _PREFILL_TILE // 2
    # With half the columns, which is all that a v4 has room for, long rows are better off copied.
    for columns, keys in itertools.product(sizes if spec.max_kv <= 2048 else sizes[:1], sizes):
        tokens = min(_power_of_two(n, LANES) for n in (columns // spec.group, spec.max_q))
        keys = min(max(keys, LANES), _power_of_two(spec.max_kv, LANES))
        tiling = Tiling(tokens * spec.group, keys, spec.group, heads, vmem_limit=room)
        most_scores = _STEP_SCORES * (1 if keys > _PREFILL_TILE // 2 else 2)
        # The compiler has taken up to a tenth more than this count.
        fits = 1.2 * _prefill_bytes(spec, tiling) <= room
        if fits and heads * tiling.block_m * keys <= most_scores:
            return tiling
    return None


def stored_order(layout: str, heads: int, dim: int) -> str:
    """The order in which XLA stores a tensor's axes after the batch. It avoids padding."""
    if dim % LANES:
        return "NDS"
    return "SND" if layout != "BNSD" and (heads in (2, 4) or heads % 8 == 0) else "NSD"


def vmem_bytes() -> int:
    """What a kernel may ask for on the chip that is being compiled for."""
    try:
        return max(pltpu.get_tpu_info().vmem_capacity_bytes * 3 // 4, _VMEM_BYTES + (2 << 20))
    except ValueError:  # no chip is named, so any must do
        return _VMEM_BYTES + (2 << 20)


def _prefill_bytes(spec: Spec, tiling: Tiling) -> int:
    column = 6 * spec.head_dim + 12 * spec.head_dim_v + 128  # q, out and two states
    key = 6 * (spec.head_dim + spec.head_dim_v)
    spills = tiling.block_m * (12 * tiling.block_n + tiling.heads * 2 * spec.head_dim_v)
    return tiling.heads * (tiling.block_m * column + tiling.block_n * key) + spills


def backward_tiling(spec: Spec, dense_mask: bool, operands: Operands | None = None) -> Tiling:
    packed = 1 if spec.bias_grad else _packed(spec, operands)
    measure = functools.partial(_with_operands, _backward_bytes, operands)
    rows, keys = _largest(spec, packed)
    return _shrink(spec, Tiling(max(rows, LANES), keys, packed), dense_mask, measure)


def _lies_token_major(spec: Spec) -> bool:
    """Left alone, XLA stores other shapes with their axes in another order, to avoid padding.

    Pages cannot be read in that order, so a paged cache is taken to be pinned row-major.
    """
    heads_fit = spec.heads_kv in (2, 4) or spec.heads_kv % 8 == 0
    dims_fit = spec.head_dim % LANES == spec.head_dim_v % LANES == 0
    return spec.layout_kv in ("BSND", "TND", "PA_BBND") and heads_fit and (dims_fit or spec.paged)


def _packed(spec: Spec, operands: Operands | None) -> int:
    """Packing reads K and V once for the group, but costs a copy of a q that is head-major."""
    for x in (operands.bias, operands.dropout_mask) if operands else ():
        if x is not None and x.shape[1:3] not in ((1, 1), (spec.heads_q, spec.extent_q)):
            return 1  # packing would expand it
    long = spec.layout_q == "BNSD" and spec.max_q >= 512
    return 1 if long and not (spec.paged or spec.deterministic) else spec.group


def _largest(spec: Spec, packed: int) -> tuple[int, int]:
    if spec.deterministic:  # the order of every sum must not follow the batch's shape
        return 256, 256
    rows, keys = 1024, 512
    if spec.causal and packed == 1 and spec.max_q < 8192:
        rows = keys  # more tokens than a block has keys would waste more beyond the diagonal
    if spec.layout_q == "TND" and spec.extent_q <= spec.batch:  # a token each
        rows = min(rows, _power_of_two(packed, ROW_STEP))
    if spec.left is not None and (spec.causal or spec.right is not None):
        band = _power_of_two((spec.left + (spec.right or 0)) // 2, 256)
        rows, keys = min(rows, band * _power_of_two(packed, 1)), min(keys, band)
    rows = min(rows, _power_of_two(spec.max_q * packed, ROW_STEP))
    return rows, min(keys, _power_of_two(spec.max_kv, LANES))


def _is_long(spec: Spec, tiling: Tiling) -> bool:
    """Whether rows have enough unmasked steps for blocks of 1024 keys to outweigh their waste."""
    all_see_many = spec.layout_kv in PADDED_LAYOUTS and spec.left is None and spec.max_kv >= 4096
    return all_see_many and tiling.block_m == 1024 and (tiling.packed == 1 or not spec.causal)


def _power_of_two(size: int, least: int) -> int:
    """The smallest power of two that is at least both."""
    return max(1 << max(size - 1, 0).bit_length(), least)


def _shrink(
    spec: Spec, tiling: Tiling, dense_mask: bool, measure: Callable[[Spec, Tiling], int]
) -> Tiling:
    """Halves the longer side until the buffers fit, and then the rows until a mask fits too."""
    while measure(spec, tiling) > _VMEM_BYTES and max(tiling.block_m, tiling.block_n) > LANES:
        side = "block_n" if tiling.block_n > max(tiling.block_m, LANES) else "block_m"
        tiling = dataclasses.replace(tiling, **{side: getattr(tiling, side) // 2})
    while tiling.block_m > ROW_STEP and (
        measure(spec, tiling) + dense_mask * _mask_bytes(spec, tiling) > _VMEM_BYTES
    ):
        tiling = dataclasses.replace(tiling, block_m=tiling.block_m // 2)
    return tiling


def _widths(spec: Spec) -> tuple[int, int, int]:
    """The lanes that a key and a value take, and the bfloat16 terms of each number."""
    key, value = (pl.cdiv(dim, LANES) * LANES for dim in (spec.head_dim, spec.head_dim_v))
    key += pl.cdiv(spec.rope_dim or 0, LANES) * LANES
    return key, value, 2 if spec.dtype.name == "float16" else 1


def _forward_bytes(spec: Spec, tiling: Tiling) -> int:
    key, value, terms = _widths(spec)
    row = (
        4 * key * terms + 4 * value * (1 + terms) + 16 * LANES
    )  # q, out, its accumulator, row stats, sinks
    copies = 3 if tiling.token_major else 2
    buffers = tiling.heads * (tiling.block_m * row + tiling.block_n * (key + value) * 2 * copies)
    at_once = tiling.heads if tiling.block_m <= FEW_ROWS or tiling.token_major else 1
    spills = terms * tiling.block_n * (6 * tiling.block_m + at_once * key * 4)
    return buffers + spills + tiling.block_m * (4 * value + 12 * LANES)


def _backward_bytes(spec: Spec, tiling: Tiling) -> int:
    key, value, terms = _widths(spec)
    row = (key + value) * (4 + 6 * terms) + 4 * key * (1 + terms) + 16 * LANES
    spills = (8 + 4 * terms) * tiling.block_m * tiling.block_n
    return tiling.block_m * row + tiling.block_n * (key + value) * (20 + 4 * terms) + spills


def _with_operands(
    measure: Callable[[Spec, Tiling], int], operands: Operands | None, spec: Spec, tiling: Tiling
) -> int:
    """`measure`, and what the optional operands add to it."""
    if operands is None:
        return measure(spec, tiling)
    slopes, seeds, tree = operands.alibi_slopes, operands.dropout_seeds, operands.tree_mask
    by_row = slopes, slopes, seeds, seeds, tree, operands.q_segment_ids
    columns = sum(x is not None for x in (*by_row, operands.k_scale, operands.k_rope_scale))
    columns += 2 * spec.by_depth
    row = 4 * LANES * (columns + 2 * (columns > 0)) * tiling.heads
    row += 0 if tree is None else 8 * LANES * pl.cdiv(tree_period(spec), MASK_KEYS)
    streams = sum(x is not None for x in (operands.bias, operands.dropout_mask))
    spills = 8 * (spec.dropout_rate > 0) + 4 * (columns + streams > 0)
    score = 8 * streams * tiling.heads + 12 * spec.bias_grad + spills
    return measure(spec, tiling) + tiling.block_m * (row + tiling.block_n * score)


def _mask_bytes(spec: Spec, tiling: Tiling) -> int:
    return 2 * tiling.heads * tiling.block_m * pl.cdiv(spec.extent_kv, MASK_KEYS) * LANES * 4
