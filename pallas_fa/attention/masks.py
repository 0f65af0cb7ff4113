"""Structured masks as ranges: every query sees one interval of keys."""

from types import ModuleType
from typing import Any

import jax.numpy as jnp

from pallas_fa.attention.problem import Int, Spec

# Anything with the fields of `Sequences`, such as a kernel's work item.
type Sequence = Any
# An int, a NumPy array, a JAX array or a kernel's vector, and the results are of the same kind.
type Position = Any


def key_range(
    spec: Spec, position: Position, kv_len: Int, prefix: Int, xp: ModuleType = jnp
) -> tuple[Position, Position]:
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


def visible_keys(
    spec: Spec, sequence: Sequence, token: Position, tokens: Int, xp: ModuleType = jnp
) -> tuple[Position, Position]:
    """The keys [first, stop) that some query in [token, token + tokens) of a sequence sees."""
    last = xp.minimum(token + tokens, sequence.q_len) - 1
    first, _ = key_range(spec, token + sequence.offset, sequence.kv_len, sequence.prefix, xp)
    _, stop = key_range(spec, last + sequence.offset, sequence.kv_len, sequence.prefix, xp)
    return first, xp.where(last >= token, stop, 0)


def query_range(
    spec: Spec, sequence: Sequence, key: Position, xp: ModuleType = jnp
) -> tuple[Position, Position]:
    """The inverse of `key_range`: the queries [first, stop) of a sequence that see `key`."""
    own = key - sequence.offset  # the query that sits at this key
    first, stop = 0 * key, 0 * key + sequence.q_len
    if spec.causal:
        first = xp.where(key < sequence.prefix, first, xp.maximum(first, own))
    if spec.right is not None:
        first = xp.maximum(first, own - spec.right)
    if spec.left is not None:
        stop = xp.minimum(stop, own + spec.left + 1)
    return first, stop
