"""PyTorch's attention has dense masks and repeated KV heads. These find the case behind them."""

from __future__ import annotations

import numpy as np

from npu_runner.capture.calls import Recorded, Values
from npu_runner.core.tensors import as_float32
from npu_runner.worker import Unsupported

HIDING = -6e4  # added to a score, this hides its key; the least float16 is below it


def sdpa(given: Values, results: list[np.ndarray]) -> Recorded:
    if given.get("dropout_p"):
        raise Unsupported("it uses dropout, and PyTorch does not say which weights it dropped")
    out, mask = results[0], given.get("attn_mask")
    leading = out.shape[:-3]

    def batched(x: np.ndarray) -> np.ndarray:
        x = x[(None,) * (3 - x.ndim)]
        return np.broadcast_to(x, (*leading, *x.shape[-3:])).reshape(-1, *x.shape[-3:])

    case: Values = {name[0]: batched(given[name]) for name in ("query", "key", "value")}
    case.update(layout="BNSD", scale=given.get("scale"))
    if given.get("is_causal"):
        case.update(causal=True, q_offset=0)  # PyTorch aligns it top-left
    padding = None
    if mask is not None:
        mask = batched(mask) if len(leading) > 1 else np.array(mask, ndmin=4)
        if mask.dtype != bool:
            added = as_float32(mask)
            mask = ~(added <= HIDING)
            padding = ~mask.any(-1) & np.isfinite(added).any(-1)
            case |= options(mask, np.where(mask, added, np.float32(0)))
        else:
            case["mask"] = mask
    return recorded(case, batched(out), padding)


def options(visible: np.ndarray | None, bias: np.ndarray | None) -> Values:
    """`mask` and `bias`, where they change anything."""
    found = {}
    if visible is not None and not visible.all():
        found["mask"] = compact(visible)
    if bias is not None and bias.any():
        found["bias"] = compact(bias)
    return found


def compact(x: np.ndarray) -> np.ndarray:
    """With 1 for each axis along which nothing changes."""
    for axis in range(x.ndim):
        if x.shape[axis] > 1 and (x == (first := x.take([0], axis))).all():
            x = first
    return x


def recorded(case: Values, out: np.ndarray, padding: np.ndarray | None) -> Recorded:
    """A finite mask on all of a row's keys leaves it the mean of v, which models never read."""
    if padding is None or not padding.any() or "sinks" in case:
        return Recorded("attention", case, {"out": out})
    out, rows = out.copy(), np.broadcast_to(padding, out.shape[:-1])
    out[rows] = np.zeros((), out.dtype)
    note = f"{rows.sum()} rows whose keys are all masked by a finite value were set to 0"
    return Recorded("attention", case, {"out": out}, (note,))


def simplified(call: Recorded) -> Recorded:
    """A BNSD case with each KV head once, and `causal` and `window` for a mask that is a band."""
    case = {name: value for name, value in call.arguments.items() if value is not None}
    heads, queries, keys = case["k"].shape[1], case["q"].shape[2], case["k"].shape[2]
    for group in range(heads, 1, -1):
        if heads % group == 0 and all(_repeats(case[name], group) for name in "kv"):
            case.update(k=case["k"][:, ::group], v=case["v"][:, ::group])
            break
    if queries == keys:
        case.pop("q_offset", None)
    if "mask" in case and not case.get("causal"):
        mask = case["mask"]
        if band := _as_band(np.broadcast_to(mask, (*mask.shape[:2], queries, keys))):
            del case["mask"]
            case |= band
    return call._replace(arguments={"causal": False} | case)


def _repeats(x: np.ndarray, group: int) -> bool:
    bits = x.view(f"u{x.itemsize}").reshape(len(x), -1, group, *x.shape[2:])
    return bool((bits == bits[:, :, :1]).all())


def _as_band(mask: np.ndarray) -> Values | None:
    """The `causal` and `window` that say the same as a dense mask, if any do."""
    rows, keys = mask.shape[-2:]
    ahead = np.arange(keys, dtype=np.int32) - np.arange(keys - rows, keys, dtype=np.int32)[:, None]
    seen = ahead[mask[0, 0]]
    left, right = -int(seen.min(initial=0)), int(seen.max(initial=0))
    if (mask != ((ahead >= -left) & (ahead <= right))).any():
        return None
    window = [left if left < keys - 1 else None, right if 0 < right < rows - 1 else None]
    return {"causal": right == 0} | ({} if window == [None, None] else {"window": window})
