"""The arguments that say where sequences lie: checked when concrete, clamped when traced."""

import dataclasses
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from pallas_fa import backends
from pallas_fa.attention.masks import visible_keys
from pallas_fa.attention.problem import MAX_WINDOW_SIDE, Array, Ints, Sequences, Spec

MAX_OFFSET = 2**29
_INT32 = np.iinfo(np.int32)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class FullLengths:
    """Every sequence fills its array. Having no leaves, this stays concrete under any transform."""

    q_offset: int | None
    prefix: int

    def sequences(self, spec: Spec, xp: ModuleType = np) -> Sequences:
        offset = spec.extent_kv - spec.extent_q if self.q_offset is None else self.q_offset
        offset = min(max(offset, -MAX_OFFSET), MAX_OFFSET)
        fields = (0, spec.extent_q, 0, spec.extent_kv, offset, min(self.prefix, spec.extent_kv))
        window = MAX_WINDOW_SIDE, MAX_WINDOW_SIDE
        return Sequences(*(np.full(spec.batch, field, np.int32) for field in fields + window))

    def sequence(self, spec: Spec, index: jax.Array) -> Sequences:
        """One sequence's scalars, inside a kernel."""
        return Sequences(*(jnp.int32(field[0]) for field in self.sequences(spec)))


class GivenLengths(NamedTuple):
    """The caller's arrays, whose values may change without a recompile. None where not given."""

    cu_seqlens_q: Ints | None = None
    cu_seqlens_kv: Ints | None = None
    seqused_q: Ints | None = None
    seqused_kv: Ints | None = None
    q_offset: Ints | None = None
    prefix: Ints | None = None
    left: Ints | None = None  # the window's traced sides
    right: Ints | None = None

    def sequences(self, spec: Spec, xp: ModuleType = jnp) -> Sequences:
        def read(values: Ints, ahead: int) -> Ints:
            values = xp.asarray(values).astype(np.int32)
            return values[ahead : ahead + spec.batch] if values.ndim else values

        fields = self._clamped(spec, read, xp)
        return Sequences(*(xp.broadcast_to(field, (spec.batch,)) for field in fields))

    def sequence(self, spec: Spec, index: jax.Array) -> Sequences:
        """One sequence's scalars, inside a kernel. Here the arrays are Refs with one axis."""

        def read(ref: Ints, ahead: int) -> Ints:
            return ref[jnp.minimum(index + ahead, ref.shape[0] - 1)]

        return self._clamped(spec, read, jnp)

    def _clamped(self, spec: Spec, read: Callable[[Ints, int], Ints], xp: ModuleType) -> Sequences:
        def spans(
            extent: int, longest: int, cu_seqlens: Ints | None, seqused: Ints | None
        ) -> tuple[Ints, Ints]:
            start, length = xp.int32(0), xp.int32(longest)
            if cu_seqlens is not None:
                start, stop = (xp.clip(read(cu_seqlens, ahead), 0, extent) for ahead in (0, 1))
                length = xp.clip(stop - start, 0, longest)
            return start, length if seqused is None else xp.clip(read(seqused, 0), 0, length)

        q_start, q_len = spans(spec.extent_q, spec.max_q, self.cu_seqlens_q, self.seqused_q)
        kv_start, kv_len = spans(spec.extent_kv, spec.max_kv, self.cu_seqlens_kv, self.seqused_kv)
        offset = kv_len - q_len if self.q_offset is None else read(self.q_offset, 0)
        offset = xp.clip(offset, -MAX_OFFSET, MAX_OFFSET)
        prefix = xp.int32(0) if self.prefix is None else xp.clip(read(self.prefix, 0), 0, kv_len)
        widest = xp.int32(MAX_WINDOW_SIDE)

        def side(value: Ints) -> Ints:
            return xp.where(value < 0, widest, xp.minimum(value, widest))

        window = (widest if x is None else side(read(x, 0)) for x in (self.left, self.right))
        return Sequences(q_start, q_len, kv_start, kv_len, offset, prefix, *window)


type Lengths = FullLengths | GivenLengths


def is_int(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def as_array(argument: str, value: Any) -> Array:
    """`value` itself if it has a shape and a dtype; numbers and lists become arrays."""
    if isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        backends.refuse_symbolic(argument, value.shape)
        return value  # type: ignore[return-value]
    try:
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
        return jnp.asarray(value) if traced else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{argument}={value!r} must be an array") from error


def as_ints(argument: str, value: object, saturate: bool = True) -> Any:
    """An int32 array, or None. Wider values saturate, or else are refused if they are known."""
    if value is None:
        return None
    if is_int(value):
        value = min(max(int(value), -(2**63)), 2**63 - 1)
    array = as_array(argument, value)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise ValueError(f"{argument} has dtype {array.dtype}; it must be int32")
    if array.dtype == np.int32:
        return array
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape, np.int32)
    if (values := known(array)) is not None:
        if not saturate:
            wide = (values < _INT32.min) | (values > _INT32.max)
            _refuse_first(argument, values, wide, "must fit in int32")
        return np.asarray(np.clip(values.astype(np.float64), _INT32.min, _INT32.max), np.int32)
    if array.size and saturate:
        own = jnp.iinfo(array.dtype)
        array = jnp.clip(array, max(own.min, _INT32.min), min(own.max, _INT32.max))
    return array.astype(np.int32)


def known(array: object) -> np.ndarray | None:
    """The values, if this process can see them now."""
    if array is None or isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct):
        return None
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        return None
    return np.asarray(array)


def _refuse_first(argument: str, values: np.ndarray, bad: np.ndarray, rule: str) -> None:
    if bad.any():
        index = tuple(int(i) for i in np.argwhere(bad)[0])
        where = f"[{', '.join(map(str, index))}]" if index else ""
        raise ValueError(f"{argument}{where}={values[index]} {rule}")


def _stated(value: object) -> np.ndarray | None:
    """The values as the caller wrote them, however wide, if they are known."""
    return None if value is None else known(as_array("", value))


def check_side(
    side: str, extent: int, longest: int, cu_seqlens: object, seqused: object, bound: str = ""
) -> None:
    """The values that place one side's sequences, `side` being "q" or "kv".

    `bound` names the argument that `longest` comes from, if that is not max_seqlen.
    """
    bounds, used = _stated(cu_seqlens), _stated(seqused)
    room: int | np.ndarray = extent
    if bounds is not None:
        name = f"cu_seqlens_{side}"
        _refuse_first(name, bounds, bounds[:1] != 0, "must be 0: the running totals start there")
        falls = np.append(False, bounds[1:] < bounds[:-1])
        _refuse_first(name, bounds, falls, "must be at least the running total before it")
        _refuse_first(name, bounds, bounds > extent, f"must be at most T={extent}, the token count")
        room = np.diff(bounds)
    if used is not None:
        bad = (used < 0) | (used > room)
        if bad.any():
            limit = np.broadcast_to(room, used.shape)[bad.argmax()]
            rule = f"must be from 0 to {limit}, the tokens that this sequence has room for"
            _refuse_first(f"seqused_{side}", used, bad, rule)
        actual = used
    elif seqused is None and (cu_seqlens is None or bounds is not None):
        actual = np.asarray(room)
    else:
        return
    if actual.size and actual.max() > longest:
        bound = bound or f"max_seqlen_{side}"
        raise ValueError(f"{bound}={longest} must be at least {actual.max()}, the longest sequence")


def check_lengths(spec: Spec, given: GivenLengths) -> None:
    for argument, array in given._asdict().items():
        if array is None:
            continue
        if isinstance(array, jax.ShapeDtypeStruct):
            raise ValueError(f"{argument}={array} must be an array with values")
        size = spec.batch + argument.startswith("cu_")
        scalar_allowed = argument in ("q_offset", "prefix", "left", "right")
        if array.shape != (size,) and not (scalar_allowed and array.shape == ()):
            raise ValueError(
                f"{argument} has shape {array.shape}; for a batch of {spec.batch} it must be "
                f"{'an int or ' if scalar_allowed else ''}({size},)"
            )
    if (prefix := known(given.prefix)) is not None:
        _refuse_first("prefix", prefix, prefix < 0, "must be 0 or more")


def check_block_table(
    spec: Spec, table: object, pages: int, given: GivenLengths, masks: Iterable[object]
) -> None:
    """Entries that a query can see must name a page. The others may hold anything.

    `masks` are bool (B or 1, ..., Skv or 1), and False where they hide a key.
    """
    entries, lengths = _stated(table), jax.tree.leaves(given)
    if entries is None or spec.page_size is None or any(known(x) is None for x in lengths):
        return
    first, stop = visible_keys(spec, given.sequences(spec, np), 0, spec.max_q, np)
    edges = np.arange(entries.shape[1]) * spec.page_size
    seen = np.maximum(edges, first[:, None]) < np.minimum(edges + spec.page_size, stop[:, None])
    bad = seen & ((entries < 0) | (entries >= pages))
    for mask in masks if bad.any() else ():
        if (keys := known(mask)) is None:
            return
        keys = keys.reshape(len(keys), -1, keys.shape[-1]).any(1)
        bad &= keys if keys.shape[1] == 1 else keys.reshape(len(keys), -1, spec.page_size).any(2)
    rule = f"must be from 0 to {pages - 1}: k and v hold {pages} blocks"
    _refuse_first("block_table", entries, bad, rule)
