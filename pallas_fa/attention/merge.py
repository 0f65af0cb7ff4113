"""Combines attention over disjoint ranges of keys by their LSEs, as split-KV does."""

import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_fa.attention.layouts import AXES, QUERY_LAYOUTS, canonical_layout, swap_lse_order


def merge_attention(
    outs: Sequence[jax.Array] | jax.Array,
    lses: Sequence[jax.Array] | jax.Array,
    *,
    layout: str = "BSND",
) -> tuple[jax.Array, jax.Array]:
    """The (out, lse) of attention over all the parts' keys together. Differentiable.

    Args:
      outs: the parts' outputs in `layout`: a sequence, or one array stacked on a new first axis.
      lses: their LSEs, (B, Nq, Sq) each, or (Nq, T) for TND. A part whose LSE is -inf (or +inf,
        as Ascend marks an empty row) adds nothing to that row, whatever its output holds. Give
        `sinks` to one part only.
      layout: "BSND", "BNSD" or "TND".
    """
    layout = canonical_layout("layout", layout, QUERY_LAYOUTS)
    outs, lses = _as_list("outs", outs), _as_list("lses", lses)
    _check_parts(layout, outs, lses)
    return _merge(layout, outs, lses)


def _as_list(argument: str, parts: object) -> list[jax.Array]:
    if not isinstance(parts, Iterable) or getattr(parts, "ndim", 1) == 0:
        raise ValueError(f"{argument}={parts!r} must be a sequence of arrays, one for each part")
    parts = list(parts)
    for number, part in enumerate(parts):
        if not isinstance(part, jax.Array | np.ndarray):
            raise ValueError(
                f"{argument}[{number}] is a {type(part).__name__}; it must be an array. For a list "
                "of (out, lse) pairs, call merge_attention(*zip(*pairs))"
            )
    return parts


def _check_parts(layout: str, outs: list[jax.Array], lses: list[jax.Array]) -> None:
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs has {len(outs)} parts and lses has {len(lses)}; they must have the same "
            "number, 1 or more"
        )
    first, axes = outs[0], AXES[layout]
    if first.ndim != len(axes) or not jnp.issubdtype(first.dtype, jnp.floating):
        raise ValueError(
            f"outs[0] is {first.dtype}{list(first.shape)}; with layout={layout!r} it must be a "
            f"floating-point array ({', '.join(axes)})"
        )
    order = "NT" if layout == "TND" else "BNS"
    rows = tuple(first.shape[axes.index(axis)] for axis in order)
    for part, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        if (out.shape, out.dtype) != (first.shape, first.dtype):
            raise ValueError(
                f"outs[{part}] is {out.dtype}{list(out.shape)}; it must be "
                f"{first.dtype}{list(first.shape)}, like outs[0]"
            )
        if lse.shape != rows:
            raise ValueError(
                f"lses[{part}] has shape {lse.shape}; with layout={layout!r} it must be "
                f"({', '.join(order)}) = {rows}"
            )


@functools.partial(jax.jit, static_argnums=0)
def _merge(
    layout: str, outs: list[jax.Array], lses: list[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    lse = jnp.stack(lses).astype(jnp.float32)
    lse = jnp.where(lse == jnp.inf, -jnp.inf, lse)
    row_max = jax.lax.stop_gradient(lse.max(0))
    empty = row_max == -jnp.inf
    # Both branches of each `where` stay finite, so that no gradient meets 0 * inf.
    rescales = jnp.exp(lse - jnp.where(empty, 0, row_max)[None])
    row_sum = jnp.where(empty, 1, rescales.sum(0))
    shares = swap_lse_order(layout, jnp.where(lse == -jnp.inf, 0, rescales / row_sum[None]))[
        ..., None
    ]
    terms = [
        jnp.where(share == 0, 0, share * jnp.where(share == 0, 0, out).astype(jnp.float32))
        for share, out in zip(shares, outs, strict=True)
    ]
    merged = functools.reduce(jnp.add, terms).astype(outs[0].dtype)
    return merged, jnp.where(empty, -jnp.inf, row_max + jnp.log(row_sum))
