"""The grouped matmul's contract in float64, one group at a time."""

import numpy as np

from lab.ops.grouped_matmul.rounding import Noisy, Total, times_weights


def groups_of(group_sizes: np.ndarray, rows: int) -> np.ndarray:
    """Each row's group, as a column. Past the last group it is their count."""
    ends = np.asarray(group_sizes, np.int64).clip(0).cumsum()
    return np.searchsorted(ends, np.arange(rows), "right")[:, None]


@np.errstate(all="ignore")
def grouped_matmul(
    x: np.ndarray,
    w: np.ndarray,
    group_sizes: np.ndarray,
    *,
    x_scale: np.ndarray | None = None,
    w_scale: np.ndarray | None = None,
    out_dtype: str | None = None,
    dout: np.ndarray | None = None,
    indices: np.ndarray | None = None,
    columns: int | None = None,
) -> dict[str, np.ndarray]:
    """What `pallas_fa.grouped_matmul` must return, as `out`; given `dout`, also `dx` and `dw`.

    Each has its `allowance.NAME`. To plant faults, `indices` replaces each row's group, and only
    so many `columns` are written.
    """
    dtype = x.dtype if w_scale is None or x_scale is None else np.dtype(out_dtype or w_scale.dtype)
    groups = (groups_of(group_sizes, len(x)) if indices is None else indices)[:, 0]
    totals = {"out": Total((len(x), w.shape[2]))}
    if dout is not None:
        totals |= {"dx": Total(x.shape), "dw": Total(w.shape)}
    for group in np.intersect1d(groups, np.arange(len(w))):
        rows = np.flatnonzero(groups == group)
        own = Noisy.of(x[rows]) * Noisy.of(np.ones(1) if x_scale is None else x_scale[rows])
        totals["out"].add(rows, times_weights(own, w, w_scale, group, dtype))
        if dout is not None:
            totals["dx"].add(rows, Noisy.of(dout[rows]) @ Noisy.of(w[group].T))
            totals["dw"].add(group, own.T @ Noisy.of(dout[rows]))
    if columns is not None:
        totals["out"].value[:, columns:] = 0
    return {key: x for name, total in totals.items() for key, x in total.named(name).items()}
