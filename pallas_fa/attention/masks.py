"""Structured masks as ranges: every query sees one interval of keys."""

import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax.numpy as jnp

from pallas_fa.attention.problem import MAX_WINDOW_SIDE, Int, Spec

# Anything with the fields of `Sequences`, such as a kernel's work item.
type Sequence = Any
# An int, a NumPy array, a JAX array or a kernel's vector, and the results are of the same kind.
type Position = Any


def _window(spec: Spec, sequence: Sequence) -> tuple[Position, Position]:
    """The sides, as constants unless they are traced. None is unbounded."""
    if not spec.traced_window:
        return spec.left, spec.right
    left = sequence.left if spec.left == MAX_WINDOW_SIDE else spec.left
    return left, sequence.right if spec.right == MAX_WINDOW_SIDE else spec.right


def key_range(
    spec: Spec, sequence: Sequence, position: Position, xp: ModuleType = jnp
) -> tuple[Position, Position]:
    """The keys [first, stop) seen by a query that sits at key `position`; none if stop <= first.

    Neither bound falls as the position rises, so a block of rows is bounded by its end rows.
    """
    left, right = _window(spec, sequence)
    first = 0 * position if left is None else xp.maximum(position - left, 0)
    stop = 0 * position + sequence.kv_len
    if spec.causal:
        stop = xp.minimum(stop, xp.maximum(position + 1, sequence.prefix))
    if right is not None:
        stop = xp.minimum(stop, position + right + 1)
    return first, stop


def sees(spec: Spec, sequence: Sequence, position: Position, key: Position) -> Position:
    """The same rule for one query and one key, which may sit before 0."""
    left, right = _window(spec, sequence)
    seen = True if left is None else key >= position - left
    if spec.causal:
        seen &= (key <= position) | (key >= 0) & (key < sequence.prefix)
    return seen if right is None else seen & (key <= position + right)


def slot_range(
    spec: Spec, sequence: Sequence, row: Position, xp: ModuleType = jnp
) -> tuple[Position, Position]:
    """`key_range` of a sequence's query `row`, or with `spec.by_depth` of one at that depth.

    A draft's slot is not its position, so the range then has all drafts or none, and
    `tree.visible_drafts` chooses among them.
    """
    first, stop = key_range(spec, sequence, row + sequence.offset, xp)
    if not spec.by_depth:
        return first, stop
    cached = sequence.kv_len - sequence.q_len
    return xp.minimum(first, xp.maximum(cached, 0)), xp.where(stop > cached, sequence.kv_len, stop)


def visible_keys(
    spec: Spec, sequence: Sequence, token: Position, tokens: Int, xp: ModuleType = jnp
) -> tuple[Position, Position]:
    """The keys [first, stop) that some query in [token, token + tokens) of a sequence sees."""
    last = xp.minimum(token + tokens, sequence.q_len) - 1
    rows = (0 * token, 0 * token + sequence.q_len - 1) if spec.by_depth else (token, last)
    first, stop = (
        slot_range(spec, sequence, rows[0], xp)[0],
        slot_range(spec, sequence, rows[1], xp)[1],
    )
    return first, xp.where(last >= token, stop, 0)


def n_block_range(
    spec: Spec,
    sequence: Sequence,
    token: Position,
    tokens: Int,
    block_n: int,
    xp: ModuleType = jnp,
    divide: Callable[[Position, int], Position] = operator.floordiv,
) -> tuple[Position, Position]:
    """n_block_min and n_block_max: the blocks that hold `visible_keys`, or (0, 0)."""
    first, stop = visible_keys(spec, sequence, token, tokens, xp)
    blocks = divide(first, block_n), divide(stop + block_n - 1, block_n)
    return xp.where(stop > first, blocks[0], 0), xp.where(stop > first, blocks[1], 0)


def query_range(
    spec: Spec, sequence: Sequence, key: Position, xp: ModuleType = jnp
) -> tuple[Position, Position]:
    """The inverse of `key_range`: the queries [first, stop) of a sequence that see `key`."""
    own = key - sequence.offset  # the query that sits at this key
    first, stop = 0 * key, 0 * key + sequence.q_len
    if spec.causal:
        first = xp.where(key < sequence.prefix, first, xp.maximum(first, own))
    left, right = _window(spec, sequence)
    if right is not None:
        first = xp.maximum(first, own - right)
    if left is not None:
        stop = xp.minimum(stop, own + left + 1)
    return first, stop
