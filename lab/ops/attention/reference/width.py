"""Rows whose allowance is too wide to tell a right result from a wrong one.

Such a row passes zeros, and also an error as large as an ordinary result: one from equal weights
on terms of random sign. The second test keeps a row whose right result is near 0.
"""

import numpy as np

from lab.ops.attention.reference.arithmetic import Arrays
from lab.ops.attention.reference.head import Head
from lab.ops.attention.reference.rounding import max_abs, norms


def too_wide(size: np.ndarray, allowance: np.ndarray, ordinary: np.ndarray | float) -> np.ndarray:
    """`size` is each row's largest element. A row that was not sampled is not flagged."""
    return (allowance > np.maximum(size, ordinary)) & np.isfinite(allowance)


def wide_rows(head: Head, solved: Arrays) -> Arrays:
    """`wide.NAME` flags those rows of `out` and of dq, dk and dv."""
    rows, keys = head.rows, head.keys
    n_keys, v = rows.n_keys.clip(1), _typical(keys.v_max)
    ordinary: dict[str, np.ndarray | float] = {"out": v / np.sqrt(n_keys)}
    if head.wants_gradients:
        dp = _typical(norms(rows.dout)) * _typical(norms(keys.v)) / keys.v.shape[1] ** 0.5
        ds = abs(head.constants.scale) * (dp + _typical(abs(rows.dlse)))
        # The root-sum-square of a key's weights over all rows
        of_key = np.sqrt(np.sum((rows.n_keys > 0) / n_keys) / max(len(keys.k), 1))
        for name, columns in head.constants.parts("dq").items():
            ordinary[name] = ds * _typical(max_abs(keys.k[:, columns])) / np.sqrt(n_keys)
        for name, columns in head.constants.parts("dk").items():
            ordinary[name] = ds * _typical(max_abs(rows.q[:, columns])) * of_key
        of_v = "dv" if "dv" in solved else "dkv"
        ordinary[of_v] = ordinary.get(of_v, 0.0) + _typical(max_abs(rows.dout)) * of_key
    sizes = {name: max_abs(np.where(np.isnan(solved[name]), 0, solved[name])) for name in ordinary}
    return {
        f"wide.{name}": too_wide(size, solved[f"allowance.{name}"], ordinary[name])
        for name, size in sizes.items()
    }


def _typical(sizes: np.ndarray) -> float:
    """The median, without padding, which is 0 here."""
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(sizes)) if len(sizes) else 0.0
