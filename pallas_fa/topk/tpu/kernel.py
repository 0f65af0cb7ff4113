"""The top-k kernel: values become keys, a method selects, and the keys become values again."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

from pallas_fa.topk import keys
from pallas_fa.topk.keys import MAX_WIDTH, Pair
from pallas_fa.topk.tpu import plans


def top_k(x: jax.Array, k: int, method: str, interpret: bool) -> Pair:
    """Of a wide row, the top k of each chunk and then the top k of those. Ties stay in order."""
    rows, width = x.shape
    if width <= MAX_WIDTH:
        return forward(x, k, method, interpret)
    # As integers throughout, because XLA may quieten a NaN that it only moves.
    padding = (0, 0), (0, -width % MAX_WIDTH)
    padded = jnp.pad(keys.encode(x, x.dtype), padding, constant_values=keys.MIN_KEY)
    candidates, columns = forward(padded.reshape(-1, MAX_WIDTH), k, method, interpret)
    best, slots = top_k(candidates.reshape(rows, -1), k, method, interpret)
    columns = jnp.take_along_axis(columns.reshape(rows, -1), slots, 1)
    return keys.decode(best, x.dtype, x.dtype), slots // best.shape[1] * MAX_WIDTH + columns


def forward(
    x: jax.Array, k: int, method: str, interpret: bool, plan: plans.Plan | None = None
) -> Pair:
    chosen = plan or plans.choose(method, len(x), x.shape[1], k)
    stored = keys.storage(x.dtype) if x.dtype == jnp.float16 else x.dtype  # Mosaic loads no float16

    def select(block: jax.Array) -> Pair:
        best, indices = chosen.select(chosen.orient(keys.encode(block, x.dtype)), k)
        if chosen.axis == 0 and x.dtype.itemsize == 4:  # fewer registers before transposing back
            return keys.decode(best, x.dtype, stored).T, indices.T
        return keys.decode(chosen.restore(best), x.dtype, stored), chosen.restore(indices)

    values, indices = map_row_blocks(
        select,
        lax.bitcast_convert_type(x, stored),
        (),
        [(k, stored), (k, jnp.int32)],
        rows=chosen.rows,
        name="top_k",
        interpret=interpret,
    )
    return lax.bitcast_convert_type(values, x.dtype), indices


def map_row_blocks(
    function: Callable[..., Sequence[jax.Array]],
    x: jax.Array,
    constants: Sequence[jax.Array | None],
    results: Sequence[tuple[int, DTypeLike]],
    *,
    rows: int,
    name: str,
    interpret: bool,
) -> list[jax.Array]:
    """Calls `function(block of x, *constants)` for every `rows` rows.

    `constants` stay whole in VMEM, and `results` gives each result's columns and dtype.
    Rows must not affect each other: past the end of x, the last block holds anything.
    """
    rows = min(rows, len(x))
    whole, tree = jax.tree.flatten(constants)

    def kernel(block: jax.Ref, *refs: jax.Ref) -> None:
        loaded = jax.tree.unflatten(tree, [ref[...] for ref in refs[: len(whole)]])
        values = function(block[...], *loaded)
        for ref, value in zip(refs[len(whole) :], values, strict=True):
            ref[...] = value

    def block_of(columns: int) -> pl.BlockSpec:
        return pl.BlockSpec((rows, columns), lambda i: (i, i * 0))

    def all_of(array: jax.Array) -> pl.BlockSpec:
        return pl.BlockSpec(array.shape, lambda i: (i * 0,) * array.ndim)

    return pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct((len(x), columns), dtype) for columns, dtype in results],
        grid=(pl.cdiv(len(x), rows),),
        in_specs=[block_of(x.shape[1]), *map(all_of, whole)],
        out_specs=[block_of(columns) for columns, _ in results],
        compiler_params=pltpu.CompilerParams(
            None if interpret else ("parallel",),  # the interpreter fails on these under vmap
            disable_bounds_checks=True,  # no address depends on the data
        ),
        interpret=pltpu.InterpretParams(detect_races=True) if interpret else False,
        name=name,
    )(x, *whole)
