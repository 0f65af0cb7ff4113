"""The angles that a reference makes for itself, as from `arange`.

A kernel holds them in float32, and no move of an input shows what that costs.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator

import numpy as np

from npu_runner.core.tensors import Arrays
from npu_runner.ops.custom.trials import Subject, is_float, magnitude

_POSITIONS = 2**20
_MONITOR = 4  # a tool id of sys.monitoring that no debugger or profiler is given
_WATCHING = threading.RLock()


def largest(subject: Subject, moved: Arrays) -> float:
    """`moved` are other inputs: an angle that changes with them is not the reference's own."""
    with _watched() as before:
        subject.call({})
    with _watched() as after:
        if before:
            subject.attempt(moved)
    found = {0.0, *set(before) & set(after)}
    floats = {name: x for name, x in subject.inputs.items() if is_float(x)}
    # Ones bare a table that multiplies, and zeros one that is added.
    for fill in (1.0, 0.0):
        results = subject.attempt({name: np.full_like(x, fill) for name, x in floats.items()})
        found |= {_position(x) for x in (results or {}).values() if is_float(x) and x.ndim}
    return max(found)


def _position(table: np.ndarray) -> float:
    """The last position in a rotary or sinusoidal table, read from its values, or else 0.

    The first column turns one radian a position, from a multiple of 45 degrees.
    """
    if not table.size or len(np.unique(table[(-1,) * (table.ndim - 1)])) < 4:
        return 0.0
    with np.errstate(all="ignore"):
        squares = np.unique(table[..., 0] ** 2 / (2 * np.mean(table**2, axis=-1)))
        wanted = np.abs(8 * squares**2 - 8 * squares + 1)  # cos 4a, from the square of cos a
    wanted = wanted[~(wanted > 1 - 1e-9)]  # position 0, or no table at all
    cosines, positions = _cosines()
    above = np.searchsorted(cosines, wanted).clip(1, _POSITIONS - 1)
    nearest = above - (wanted - cosines[above - 1] < cosines[above] - wanted)
    is_table = (np.abs(cosines[nearest] - wanted) < 1e-11).all()
    return float(positions[nearest].max(initial=0)) if is_table else 0.0


@functools.cache
def _cosines() -> tuple[np.ndarray, np.ndarray]:
    cosines = np.abs(np.cos(4.0 * np.arange(_POSITIONS)))
    positions = np.argsort(cosines)
    return cosines[positions], positions


@contextlib.contextmanager
def _watched() -> Iterator[list[float]]:
    """Notes the size of what this thread passes to any sine or cosine. It changes nothing."""
    found: list[float] = []
    monitoring, thread = getattr(sys, "monitoring", None), threading.get_ident()  # Python 3.12

    def watch(code: object, offset: int, function: object, argument: object) -> None:
        try:  # an error here would be raised in the reference
            name = function.__name__  # type: ignore[attr-defined]
            if name in ("sin", "cos", "exp") and threading.get_ident() == thread:
                angle = np.imag(np.asarray(argument)) if name == "exp" else np.asarray(argument)
                found.extend(filter(None, [float(magnitude(angle).max())]))
        except Exception:
            return

    with _WATCHING:
        if monitoring is None or monitoring.get_tool(_MONITOR):
            yield found
            return
        monitoring.use_tool_id(_MONITOR, "oplab")
        try:
            monitoring.register_callback(_MONITOR, monitoring.events.CALL, watch)
            monitoring.set_events(_MONITOR, monitoring.events.CALL)
            yield found
        finally:
            monitoring.set_events(_MONITOR, 0)
            monitoring.free_tool_id(_MONITOR)
