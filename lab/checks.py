"""One-line checks of a kernel against the reference, for use in tests."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lab import reference
from lab.verdicts import attention, router
from lab.verdicts.verdict import Verdict


def check_attention(outputs: Mapping[str, Any], q: Any, k: Any, v: Any, **keywords: Any) -> Verdict:
    """Raises AssertionError, saying why, unless `outputs` agree with the reference.

    `outputs` holds any of out, lse, dq, dk, dv and dsinks. `keywords` are those of
    `pallas_fa.flash_attention`, with `dout` and `dlse` for gradients and `sample_rows` for big
    cases. Pass q, k and v in the dtype that the kernel saw: it sets the allowance.
    """
    __tracebackhide__ = True
    arrays = _as_arrays(outputs, attention.TENSORS)
    expected = reference.attention(q, k, v, **keywords)
    return _require(attention.judge(arrays, expected, np.asarray(q).dtype))


def check_route(
    outputs: Mapping[str, Any] | tuple[Any, Any, Any],
    logits: Any,
    bias: Any,
    k: int,
    **keywords: Any,
) -> Verdict:
    """Raises AssertionError, saying why, unless `outputs` agree with the reference.

    `outputs` is what `pallas_fa.route` returned, or a dict of routed_weights, indices,
    shared_weights and dlogits. `keywords` are those of `route`, with `drouted_weights` and
    `dshared_weights` for the gradient. `ordered_ties=False` accepts equal scores in any order.
    """
    __tracebackhide__ = True
    if not isinstance(outputs, Mapping):
        outputs = dict(zip(router.TENSORS[:3], outputs, strict=True))
    arrays = _as_arrays(outputs, router.TENSORS)
    if "indices" not in arrays:
        raise ValueError("outputs must hold indices")
    return _require(router.judge(arrays, np.asarray(logits), bias, k, **keywords))


def _as_arrays(outputs: Mapping[str, Any], known: tuple[str, ...]) -> dict[str, np.ndarray]:
    arrays = {name: np.asarray(value) for name, value in outputs.items() if value is not None}
    if not arrays or set(arrays) - set(known):
        raise ValueError(f"outputs holds {sorted(arrays)}; give one or more of {', '.join(known)}")
    return arrays


def _require(verdict: Verdict) -> Verdict:
    __tracebackhide__ = True
    if not verdict.passed:
        raise AssertionError("; ".join(verdict.problems))
    return verdict
