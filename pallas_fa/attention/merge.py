"""Combines attention over disjoint ranges of keys by their LSEs, as split-KV does."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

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
    outs, lses = _as_parts("outs", outs), _as_parts("lses", lses)
    _check_parts(layout, _types(outs), _types(lses))
    return _merge(layout, outs, lses)


def _as_parts(argument: str, parts: object) -> Any:
    """A list, or a stacked array as it is: outside a jit, taking it apart would copy it."""
    if not isinstance(parts, Iterable) or getattr(parts, "ndim", 1) == 0:
        raise ValueError(f"{argument}={parts!r} must be a sequence of arrays, one for each part")
    if isinstance(parts, jax.Array | np.ndarray):
        return parts
    parts = list(parts)
    for number, part in enumerate(parts):
        if not isinstance(part, jax.Array | np.ndarray):
            raise ValueError(
                f"{argument}[{number}] is a {type(part).__name__}; it must be an array. For a list "
                "of (out, lse) pairs, call merge_attention(*zip(*pairs))"
            )
    return parts


def _types(parts: Any) -> list[Any]:
    if isinstance(parts, list):
        return parts
    return [jax.ShapeDtypeStruct(parts.shape[1:], parts.dtype)] * len(parts)


def _check_parts(layout: str, outs: list[Any], lses: list[Any]) -> None:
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
def _merge(layout: str, outs: Any, lses: Any) -> tuple[jax.Array, jax.Array]:
    # Part by part: stacked, the LSEs would take XLA a launch for each step.
    lses = [jnp.where(x == jnp.inf, -jnp.inf, x.astype(jnp.float32)) for x in lses]
    row_max = jax.lax.stop_gradient(functools.reduce(jnp.maximum, lses))
    empty = row_max == -jnp.inf
    # Both branches of each `where` stay finite, so that no gradient meets 0 * inf.
    rescales = [jnp.exp(lse - jnp.where(empty, 0, row_max)) for lse in lses]
    row_sum = jnp.where(empty, 1, functools.reduce(jnp.add, rescales))

    def term(out: jax.Array, lse: jax.Array, rescale: jax.Array) -> jax.Array:
        share = swap_lse_order(layout, jnp.where(lse == -jnp.inf, 0, rescale / row_sum))[..., None]
        return jnp.where(share == 0, 0, share * jnp.where(share == 0, 0, out).astype(jnp.float32))

    merged = functools.reduce(jnp.add, map(term, outs, lses, rescales)).astype(outs[0].dtype)
    return merged, jnp.where(empty, -jnp.inf, row_max + jnp.log(row_sum))
