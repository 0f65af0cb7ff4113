"""Smaller versions of a case, from its signature's axes. What is kept keeps its values."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from npu_runner.core.signature import Arguments, Signature, terms

# A case's tensors and parameters -> smaller ones, which the library may still refuse
type Shrinker = Callable[[Arguments], Iterator[Arguments]]

MOST_LEFT_OUT_SINGLY = 32


def axes_of(signature: Signature) -> list[str]:
    rows = (*signature.options.values(), *signature.results.values())
    listed = [axis for row in rows for axis in (row.axes or "").split()]
    return list(dict.fromkeys(name for axis in listed for _, name in terms(axis) if name))


def of(signature: Signature) -> list[Shrinker]:
    """The first axis, which is the batch, then the options, then every other axis."""
    first, *others = (
        functools.partial(_fewer_leading, signature)
        if axis == "..."
        else functools.partial(shorter, signature, axis)
        for axis in axes_of(signature)
    )
    return [first, functools.partial(fewer_options, signature), *others]


def portions(count: int) -> Iterator[range]:
    """Runs of `range(count)` to keep, shortest first: what is left when either end is cut off."""
    cut = count // 2
    while cut:
        yield range(count - cut)
        yield range(cut, count)
        cut //= 2


def fewer_options(signature: Signature, stored: Arguments) -> Iterator[Arguments]:
    """Each alone, then in pairs: a count of groups cannot go before the count to choose."""
    optional = signature.names("cotangent", "option")
    used = signature.in_use({name: stored.get(name) for name in optional})
    for dropped in (*zip(used), *itertools.pairwise(used)):
        less = stored
        for name in dropped:
            if signature.options[name].default == 0 and name in signature.sizes(stored):
                less = _take(signature, less, name, range(0))
        needless = [name for name in optional if signature.options[name].needs in dropped]
        yield {
            name: x for name, x in less.items() if name not in (*dropped, *needless) and np.size(x)
        }


def shorter(signature: Signature, axis: str, stored: Arguments) -> Iterator[Arguments]:
    size = signature.sizes(stored).get(axis, 0)
    choices: list[Sequence[int]] = list(portions(size))
    if size > 2:
        choices += [range(start, size, 2) for start in (0, 1)]  # this keeps equal groups apart
    if size <= MOST_LEFT_OUT_SINGLY:
        choices += [[*range(gap), *range(gap + 1, size)] for gap in range(1, size - 1)]
    return (_take(signature, stored, axis, kept) for kept in choices)


def _take(signature: Signature, stored: Arguments, axis: str, kept: Sequence[int]) -> Arguments:
    sizes, smaller = signature.sizes(stored), dict(stored)
    if axis in signature.options:
        smaller[axis] = len(kept)
    for name in signature.tensors:
        row, array = signature.options[name], stored.get(name)
        if not isinstance(array, np.ndarray):
            continue
        for place, text in zip(range(-1, -array.ndim - 1, -1), (row.axes or "").split()[::-1]):  # noqa: B905
            parts = [part for count, part in terms(text) for _ in range(count)]
            if axis in parts and not (row.broadcasts and array.shape[place] == 1):
                lengths = [sizes[part] if part else 1 for part in parts]
                runs = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
                chosen = [x[kept] if n == axis else x for n, x in zip(parts, runs, strict=True)]
                taken = np.concatenate(chosen)
                if row.blocks:  # the largest equal blocks that keep each element's value
                    taken //= sum(lengths) // array.shape[place]
                    edges = np.flatnonzero(np.diff(taken, append=-1)) + 1
                    taken = taken[:: np.gcd.reduce(edges)]
                array = array.take(taken, place)
        if row.indexes == axis:  # one that pointed at a dropped position points at its neighbour
            moved = np.searchsorted(kept, array).clip(max=len(kept) - 1).astype(array.dtype)
            array = np.where((array >= 0) & (array < sizes[axis]), moved, array)
        smaller[name] = array
    return smaller


def _fewer_leading(signature: Signature, stored: Arguments) -> Iterator[Arguments]:
    """Along each of the axes that "..." stands for; then without them."""
    shape = signature.sizes(stored)["..."]
    counts = {
        name: stored[name].ndim - len(axes) + 1
        for name in signature.tensors
        if name in stored and "..." in (axes := (signature.options[name].axes or "").split())
    }
    for back, size in enumerate(shape[::-1], 1):
        for kept in portions(size):
            yield {**stored} | {
                name: stored[name].take(kept, count - back)
                for name, count in counts.items()
                if count >= back and stored[name].shape[count - back] > 1
            }
    if shape:
        yield {**stored} | {name: stored[name][(0,) * count] for name, count in counts.items()}
