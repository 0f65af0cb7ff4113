"""The router's contract in float64."""

import numpy as np
from numpy.typing import ArrayLike

_TAIL = -40.0  # below this, softplus is exp in float64


def route(
    logits: ArrayLike,
    bias: ArrayLike | None,
    k: int,
    *,
    n_shared: int = 0,
    route_scale: float = 1.0,
    global_scale: ArrayLike = 1.0,
    scoring: str = "sigmoid",
    renormalize: bool = True,
    n_groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
    drouted_weights: ArrayLike | None = None,
    dshared_weights: ArrayLike | None = None,
    indices: ArrayLike | None = None,
    backend: str = "auto",
    interpret: bool = False,
) -> dict[str, np.ndarray]:
    """What `pallas_fa.route` must return: `routed_weights`, `indices` and `shared_weights`.

    Given the cotangent `drouted_weights` or `dshared_weights`, the result also holds `dlogits`.
    `indices` replaces the choice of experts, to weigh the choice that a backend made.
    """
    logits = np.asarray(logits).astype(np.float64)
    tokens, n_routed = len(logits), logits.shape[1] - n_shared
    if not 1 <= k <= n_routed:
        raise ValueError(f"k={k} must lie between 1 and the {n_routed} routed experts")
    if indices is None:
        scores, _ = selection_scores(logits[:, :n_routed], bias, scoring)
        # In descending order, and ties to the lower index
        indices = np.lexsort((-scores, barred(scores, n_groups, top_groups, group_score)))[:, :k]
    shared = np.broadcast_to(np.arange(n_routed, logits.shape[1]), (tokens, n_shared))
    columns = np.concatenate([np.asarray(indices, np.int64), shared], axis=1)
    factor = float(route_scale) * float(np.asarray(global_scale).reshape(()))
    with np.errstate(all="ignore"):
        log_gates = _log_gates(logits, scoring)
        chosen = np.take_along_axis(log_gates, columns, axis=1)
        if renormalize:
            # In logarithms, so that gates that all underflow keep their ratios.
            chosen[np.isneginf(chosen).all(axis=1)] = 0.0
            chosen = _log_softmax(chosen)
        shares = np.exp(chosen)
    result: dict[str, np.ndarray] = {
        "routed_weights": factor * shares[:, :k],
        "indices": np.asarray(indices, np.int32),
        "shared_weights": factor * shares[:, k:],
    }
    if drouted_weights is None and dshared_weights is None:
        return result
    cotangent = np.zeros_like(shares)
    if drouted_weights is not None:
        cotangent[:, :k] = np.asarray(drouted_weights)
    if dshared_weights is not None:
        cotangent[:, k:] = np.asarray(dshared_weights)
    dchosen = factor * shares * cotangent
    size = np.abs(dchosen).sum(axis=1)
    if renormalize:
        dchosen -= shares * dchosen.sum(axis=1, keepdims=True)
    dlog_gates = np.zeros_like(logits)
    np.put_along_axis(dlog_gates, columns, dchosen, axis=1)
    if scoring == "softmax":
        dlogits = dlog_gates - np.exp(log_gates) * dlog_gates.sum(axis=1, keepdims=True)
    elif scoring == "sqrtsoftplus":  # the slope of softplus is the sigmoid
        x = logits.clip(_TAIL)
        dlogits = dlog_gates * np.exp(_log_gates(x, "sigmoid") - 2 * _log_gates(x, scoring)) / 2
    else:
        dlogits = dlog_gates * -np.expm1(log_gates)
    return result | {"dlogits": dlogits, "size.dlogits": size}


def selection_scores(
    routed: ArrayLike, bias: ArrayLike | None, scoring: str
) -> tuple[np.ndarray, np.ndarray]:
    """Each expert's score, and the size of one float32 ulp in computing it."""
    routed = np.asarray(routed).astype(np.float64)
    bias = np.zeros(routed.shape[1]) if bias is None else np.asarray(bias, np.float64)
    with np.errstate(all="ignore"):
        log_gates = _log_gates(routed, scoring)
        gates = np.exp(log_gates)
        scores = gates + bias
        # A bias can cancel a gate, but not the gate's rounding error.
        size = np.maximum(gates, np.abs(np.nan_to_num(scores, posinf=0, neginf=0)))
        return scores, np.maximum(np.spacing(size.astype(np.float32)).astype(np.float64), 2.0**-126)


def group_scores(scores: np.ndarray, n_groups: int, group_score: str) -> np.ndarray:
    """`group_score` may also be "sum", which plants a fault."""
    size = scores.shape[-1] // n_groups
    terms = {"top2": 2, "max": 1, "sum": size}[group_score]
    grouped = scores.reshape(*scores.shape[:-1], n_groups, size)
    with np.errstate(invalid="ignore"):
        return np.sort(grouped)[..., -terms:].sum(axis=-1)


def barred(scores: np.ndarray, n_groups: int, top_groups: int, group_score: str) -> np.ndarray:
    """Flags of the experts outside each token's best groups."""
    totals = group_scores(scores, n_groups, group_score)
    ranks = np.argsort(np.argsort(-totals, axis=1, kind="stable"), axis=1)
    return np.repeat(ranks >= top_groups, scores.shape[1] // n_groups, axis=1)


def _log_gates(logits: np.ndarray, scoring: str) -> np.ndarray:
    if scoring == "sqrtsoftplus":
        softplus = np.logaddexp(0.0, logits.clip(_TAIL, float(np.finfo(np.float32).max)))
        return np.where(logits < _TAIL, logits, np.log(softplus)) / 2
    if scoring not in ("sigmoid", "softmax"):
        raise ValueError(f"scoring={scoring!r}; use 'sigmoid', 'softmax' or 'sqrtsoftplus'")
    return _log_softmax(logits) if scoring == "softmax" else -np.logaddexp(0.0, -logits)


def _log_softmax(x: np.ndarray) -> np.ndarray:
    x = x - x.max(axis=1, keepdims=True)
    return x - np.log(np.exp(x).sum(axis=1, keepdims=True))
