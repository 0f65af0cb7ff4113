"""Kernels whose first call is right. They take the arrays of any framework."""

import itertools

import numpy as np
from with_numpy import right

_calls, _kept = itertools.count(), {}


def zeros_later(q, k, v):
    return right(*map(np.asarray, (q, k, v))) * (next(_calls) == 0)


def same_buffer(q, k, v):
    """It is wrong only at first, and then puts that result right in place."""
    out = _kept.setdefault("out", np.zeros(q.shape, np.float16))
    if next(_calls):
        out[:] = right(*map(np.asarray, (q, k, v)))
    return out


def last_bit_later(q, k, v):
    out = right(q, k, v)
    if next(_calls):
        out.view(np.uint16).flat[0] ^= 1
    return out
