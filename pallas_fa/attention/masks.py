"""Structured masks as ranges: every query sees one interval of keys."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import jax.numpy as jnp

from pallas_fa.attention.problem import Spec


def key_range(
    spec: Spec, position: Any, kv_len: Any, prefix: Any, xp: ModuleType = jnp
) -> tuple[Any, Any]:
    """The keys [first, stop) seen by a query that sits at key `position`; none if stop <= first.

    Neither bound falls as the position rises, so a block of rows is bounded by its end rows.
    """
    first = 0 * position if spec.left is None else xp.maximum(position - spec.left, 0)
    stop = 0 * position + kv_len
    if spec.causal:
        stop = xp.minimum(stop, xp.maximum(position + 1, prefix))
    if spec.right is not None:
        stop = xp.minimum(stop, position + spec.right + 1)
    return first, stop


def position_range(
    spec: Spec, key: Any, prefix: Any, everything: tuple[Any, Any], xp: ModuleType = jnp
) -> tuple[Any, Any]:
    """The inverse of `key_range`: the positions [first, stop) that see `key`, within `everything`."""
    first, stop = (0 * key + bound for bound in everything)
    if spec.causal:
        first = xp.where(key < prefix, first, xp.maximum(first, key))
    if spec.right is not None:
        first = xp.maximum(first, key - spec.right)
    if spec.left is not None:
        stop = xp.minimum(stop, key + spec.left + 1)
    return first, stop
