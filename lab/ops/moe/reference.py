"""The expert layer's contract in float64, one expert at a time.

The allowance follows a kernel that rounds to x's dtype after every step, as eager PyTorch does.
"""

from typing import Any

import numpy as np

from lab.ops.grouped_matmul.rounding import Noisy, Total, times_weights, unit
from lab.ops.moe.activation import Activation


@np.errstate(all="ignore")
def moe(
    x: np.ndarray,
    w_in: np.ndarray,
    w_out: np.ndarray,
    weights: np.ndarray,
    indices: np.ndarray,
    *,
    b_in: np.ndarray | None = None,
    b_out: np.ndarray | None = None,
    w_in_scale: np.ndarray | None = None,
    w_out_scale: np.ndarray | None = None,
    w8a8: bool = False,
    dout: np.ndarray | None = None,
    order: np.ndarray | None = None,
    units: int | None = None,
    columns: int | None = None,
    weighs_input: bool = False,
    **activation: Any,
) -> dict[str, np.ndarray]:
    """What `pallas_fa.moe` must return, as `out`; given `dout`, also dNAME of each float tensor.

    Each has its `allowance.NAME`, and `activation` is a case's. To plant faults, gate and up are
    taken from w_in's columns in this `order`, only so many `units` and `columns` are computed, and
    the weights go on x.
    """
    dtype, activate = x.dtype, Activation(**activation)
    order = np.arange(w_in.shape[2]) if order is None else order
    given = {"x": x, "w_in": w_in, "w_out": w_out, "weights": weights, "b_in": b_in, "b_out": b_out}
    shapes = {f"d{n}": a.shape for n, a in given.items() if a is not None and dout is not None}
    totals = {name: Total(shape) for name, shape in ({"out": x.shape} | shapes).items()}
    sums = {name: _SlotSum(totals[name], indices, dtype) for name in totals.keys() & {"out", "dx"}}

    def linear(rows: Noisy, w: np.ndarray, scale: Any, bias: Any, expert: int) -> Noisy:
        if w8a8:  # an error of up to half a step, twice over for a margin of 7 deviations
            step = np.abs(rows.value).max(axis=1, keepdims=True) / 127
            rows = Noisy(rows.value, rows.noise + 2 * (step / 2) ** 2)
        rows = times_weights(rows, w, scale, expert, dtype).rounded(dtype)
        return rows if bias is None else (rows + _cast(bias[expert], dtype)).rounded(dtype)

    for expert in np.intersect1d(indices, np.arange(len(w_in))):
        tokens, slots = np.nonzero(indices == expert)
        rows, weight = Noisy.of(x[tokens]), _cast(weights[tokens, slots, None], dtype)
        if weighs_input:
            rows, weight = rows * weight, Noisy(np.ones_like(weight.value))
        hidden = linear(rows, w_in, w_in_scale, b_in, expert)
        gate, up = map(Noisy, *(np.split(each[:, order], 2, axis=1) for each in _both(hidden)))
        steps = activate(gate, up, dtype)
        act = next(steps)
        if units is not None:
            act.value[:, units:] = 0
        y = linear(act, w_out, w_out_scale, b_out, expert)
        sums["out"].add(tokens, slots, (y * weight).rounded(dtype, 2))
        if dout is None:
            continue
        dy, ones = Noisy.of(dout[tokens]), Noisy(np.ones((1, len(tokens))))
        weighed = (dy * weight).rounded(dtype)
        dact = (dy.rounded(dtype) @ Noisy.of(w_out[expert].T)).rounded(dtype)
        parts = zip(*(_both(dact * weight * slope) for slope in steps), strict=True)
        dhidden = Noisy(*(np.hstack(each)[:, np.argsort(order)] for each in parts))
        dhidden = dhidden.rounded(dtype)
        dx = dhidden.times(Noisy.of(w_in[expert].T), np.tile(dact.value, 2))
        sums["dx"].add(tokens, slots, dx.rounded(dtype, 3))
        # A kernel takes dy · y, or dact · act and the bias's part.
        terms = (dy * Noisy(y.value)).rounded(dtype, 4)
        noise = np.sum(terms.noise, axis=1) + np.sum((dact * act).noise, axis=1)
        dweights = Noisy(terms.value.sum(axis=1), noise).rounded(dtype, 3)
        totals["dweights"].add((tokens, slots), dweights)
        # The weight may go on dy or on the activation, and either product may underflow.
        flushed = Noisy(np.zeros_like(weight.value)).rounded(dtype)
        dw_out = act.T @ weighed + Noisy(np.zeros(1), (flushed.T @ dy).noise)
        products = {"dw_in": rows.T @ dhidden, "dw_out": dw_out}
        products |= {"db_in": ones @ dhidden, "db_out": ones @ weighed}
        for name in products.keys() & totals:
            part, shape = _both(products[name].rounded(dtype, 3)), totals[name].value.shape[1:]
            totals[name].add(expert, Noisy(*(each.reshape(shape) for each in part)))
    for each in sums.values():
        each.finish()
    if columns is not None:
        totals["out"].value[:, columns:] = 0
    return {key: a for name, total in totals.items() for key, a in total.named(name).items()}


def _both(x: Noisy) -> tuple[np.ndarray, np.ndarray]:
    return x.value, np.asarray(x.noise)


def _cast(stored: np.ndarray, dtype: np.dtype) -> Noisy:
    """A kernel may round a float32 weight or bias to x's dtype."""
    return Noisy.of(stored).rounded(dtype, stored.dtype != dtype)


class _SlotSum:
    """Each token's sum over its slots, in any order, and perhaps in x's dtype."""

    def __init__(self, total: Total, indices: np.ndarray, dtype: np.dtype) -> None:
        self._total = total
        # Of k - 1 partial sums, the average one has half of the terms.
        self._share = unit(dtype) ** 2 * max(indices.shape[1] - 1, 0) / 2

    def add(self, tokens: np.ndarray, slots: np.ndarray, part: Noisy) -> None:
        noise = part.noise + self._share / 2 * part.value**2
        for slot in np.unique(slots):  # a token may name an expert twice
            own = slots == slot
            self._total.add(tokens[own], Noisy(part.value[own], noise[own]))

    def finish(self) -> None:
        self._total.add(slice(None), Noisy(np.zeros(1), self._share / 2 * self._total.value**2))
