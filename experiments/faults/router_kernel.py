"""A router in NumPy, one token at a time, with bugs that can be switched on.

It shares no code with the lab. Each name in BUGS is also a function, and so a backend.
"""

import functools
from typing import Any

import numpy as np

BUGS = (
    *("biased_weights", "routed_sum", "no_route_scale", "no_global_scale", "by_index"),
    *("last_tie", "no_bias", "early_bias", "no_groups", "group_max", "softmax", "raw_gates"),
    *("half_ranking", "biased_weights__by_index", "second_best", "jitter", "small_weights_lost"),
)


def _gate(row: np.ndarray, softmax: bool) -> np.ndarray:
    if softmax:
        return np.exp(row - row.max()) / np.exp(row - row.max()).sum()
    return 1 / (1 + np.exp(-row))


def _choose(score: np.ndarray, k: int, o: dict[str, Any], bugs: set[str]) -> list[int]:
    experts = list(range(len(score)))
    if o.get("n_groups", 1) > 1 and "no_groups" not in bugs:
        size, terms = len(score) // o["n_groups"], 1 if "group_max" in bugs else 2
        groups = [experts[start : start + size] for start in range(0, len(score), size)]
        groups.sort(key=lambda group: -sum(sorted(score[group], reverse=True)[:terms]))
        experts = sorted(e for group in groups[: o["top_groups"]] for e in group)
    if "last_tie" in bugs:
        experts.reverse()
    experts.sort(key=lambda e: -score[e])
    chosen = experts[1 : k + 1] if "second_best" in bugs else experts[:k]
    return sorted(chosen) if "by_index" in bugs else chosen


def route(
    logits: np.ndarray, bias: np.ndarray | None, k: int, bug: str = "", **o: Any
) -> tuple[np.ndarray, ...]:
    bugs, n = set(bug.split("__")), logits.shape[1] - o.get("n_shared", 0)
    bias = np.zeros(n, np.float32) if bias is None else bias
    factor = 1.0 if "no_route_scale" in bugs else o.get("route_scale", 1.0)
    factor *= 1.0 if "no_global_scale" in bugs else o.get("global_scale", 1.0)
    softmax = "softmax" in bugs or o.get("scoring") == "softmax"
    indices, weights = [], []
    for row in logits.astype(np.float32):
        gate = _gate(row, softmax)
        score = gate[:n] + (0 if "no_bias" in bugs else bias)
        if "early_bias" in bugs:
            score = _gate(row[:n] + bias, softmax)
        if "half_ranking" in bugs:
            score = score.astype(logits.dtype).astype(np.float32)
        chosen = _choose(score, k, o, bugs)
        picked = np.append((score if "biased_weights" in bugs else gate)[chosen], gate[n:])
        if o.get("renormalize", True) and "raw_gates" not in bugs:
            picked /= picked[: k if "routed_sum" in bugs else None].sum()
        indices.append(chosen)
        weights.append(picked * factor)
    result = np.array(weights)
    if "jitter" in bugs:
        result *= np.random.default_rng(0).uniform(0.9, 1.1, result.shape)
    if "small_weights_lost" in bugs:
        result[result < 1e-3] = 0
    result = result.astype(logits.dtype)
    return result[:, :k], np.array(indices, np.int32), result[:, k:]


globals().update({name: functools.partial(route, bug=name) for name in BUGS})
