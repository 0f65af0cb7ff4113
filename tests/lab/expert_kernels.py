"""Tiled NumPy kernels of the grouped matmul and the expert layer, each with bugs to switch on.

They share nothing with the lab's references or its lists of faults.
"""

import numpy as np

TILE = 16


def real(w, scale, bug=""):
    w = w.astype(np.float32)
    if scale is None or bug == "no scale":
        return w
    scale = scale[:1] if bug == "first scale" else scale
    return w * np.kron(
        scale.astype(np.float32), np.ones(np.floor_divide(w.shape, scale.shape), np.float32)
    )


def tiled(rows, w, sizes, bug="", empty=0.0):
    offsets = np.concatenate([[0], np.cumsum(sizes)]).clip(max=len(rows))
    if bug == "offsets late":
        offsets[1:-1] += 1
    if bug == "one offset early":
        offsets[2] -= 1
    if bug == "sizes as offsets":
        offsets[1:] = np.maximum.accumulate(sizes)
    out = np.full((len(rows), w.shape[2]), empty, np.float32)
    depth = w.shape[1] // 32 * 32 if bug == "floor of terms" else w.shape[1]
    for group, matrix in enumerate(w):
        start, stop = offsets[group], offsets[group + 1] - (bug == "inclusive end")
        floors = bug == "floor of tiles" or (bug == "one tile" and group == 1)
        for first in range(start, stop - (TILE - 1) * floors, TILE):
            tile = slice(first, min(first + TILE, stop))
            out[tile] = rows[tile, :depth].astype(np.float32) @ matrix[:depth]
    if bug == "floor of columns":
        out[:, w.shape[2] // 32 * 32 :] = 0
    return out


def grouped_matmul(x, w, group_sizes, w_scale=None, x_scale=None, out_dtype=None, bug=""):
    empty = {"no zeros": 7.0, "floor of tiles": np.nan}.get(bug, 0.0)
    out = tiled(x, real(w, w_scale, bug), group_sizes, bug, empty)
    if bug == "floor of tiles":
        out[group_sizes.sum() :] = 0
    if bug == "one row astray":
        out[3] = x[3].astype(np.float32) @ real(w, w_scale)[-1]
    if bug == "16-bit sums":
        out = np.zeros_like(out, x.dtype)
        for terms in np.split(np.arange(x.shape[1]), x.shape[1] // 8):
            out += tiled(x[:, terms], real(w, None)[:, terms], group_sizes).astype(x.dtype)
    if x_scale is not None and bug != "no x_scale":
        out = out * x_scale
    return out.astype(out_dtype or x.dtype)


def moe(x, w_in, w_out, weights, indices, bug="", eager=False, w8a8=False, **options):
    """An `eager` one rounds after every step."""

    def step(values):
        return values.astype(x.dtype).astype(np.float32) if eager else values

    def linear(rows, w, name, bug):
        if w8a8:
            size = np.abs(rows).max(1, keepdims=True) / 127 + 1e-30
            rows = np.round(rows / size) * size
        out = step(tiled(rows, step(real(w, options.get(f"w_{name}_scale"), bug)), sizes, bug))
        if f"b_{name}" in options and bug != f"no b_{name}":
            out = step(out + options[f"b_{name}"][experts[order].clip(0, count - 1)])
        return out.astype(np.float32)

    count, k, experts = len(w_in), indices.shape[1], indices.ravel().copy()
    valid = (experts >= 0) & (experts < count)
    if bug == "one token astray":
        experts[5 * k] = next(e for e in range(count) if e not in indices[5])
    if bug == "ids from one":
        experts = np.where(valid, (experts + 1) % count, experts)
    if bug in ("clamped ids", "masked by 0"):
        weights = weights * (valid.reshape(-1, k) | (bug == "clamped ids"))
        experts, valid = experts.clip(0, count - 1), np.ones_like(valid)
    order = np.argsort(np.where(valid, experts, count), kind="stable")
    sizes = np.bincount(experts[valid], minlength=count)
    rows = x[order // k].astype(np.float32)
    factors = step(weights.astype(np.float32)).ravel(order="F" if bug == "slot-major" else "C")
    hidden = linear(rows, w_in, "in", bug)
    gate, up = np.hsplit(hidden, 2)
    if bug.startswith("swapped"):
        gate, up = up, gate
    if bug == "interleaved":
        gate, up = hidden[:, ::2], hidden[:, 1::2]
    if (limit := options.get("swiglu_limit")) and bug != "no limit":
        gate, up = np.minimum(gate, limit), up.clip(-limit, limit)
    sigmoid = step(1 / (1 + np.exp(-step(options.get("swiglu_alpha", 1) * gate))))
    act = step(step(gate * sigmoid) * step(up + options.get("up_bias", 0)))
    if bug.endswith("weighed twice"):
        act *= factors[order, None]
    y = linear(act.astype(x.dtype).astype(np.float32), w_out, "out", bug)
    y = step(y * (1 if bug == "unweighed" else factors[order, None]))
    if bug == "a little large":
        y *= 1.06
    out = np.zeros(x.shape, np.float32)
    for row in range(sizes.sum()):
        token = order[row] // k
        if not (bug == "one slot dropped" and order[row] == 4 * k):
            out[token] = step(y[row] + (0 if bug == "scatter" else out[token]))
    return out.astype(x.dtype)
