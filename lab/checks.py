"""One-line checks of a kernel against the reference, for use in tests."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from lab import reference
from lab.ops import OPS
from lab.ops.attention import verdict as attention
from lab.ops.attention.sizing import surveyed
from lab.ops.custom.cases import Reference, from_reference
from lab.ops.router import verdict as router
from lab.verdicts.verdict import Verdict
from npu_runner.core.signature import Arguments
from npu_runner.ops.custom import case as custom
from npu_runner.ops.custom.function import Binding
from npu_runner.worker import Unsupported


class BlindPassWarning(UserWarning):
    """A check passed on inputs on which a faulty kernel would pass too."""


def check_attention(
    outputs: object, q: ArrayLike, k: ArrayLike, v: ArrayLike, **keywords: object
) -> Verdict:
    """Raises AssertionError, saying why, unless `outputs` agree with the reference.

    `outputs` is `out`, `(out, lse)`, a dict of out, lse, dq, dk, dv, dsinks and dbias, or a
    kernel that returns one of those when called with the other arguments. `keywords` are those of
    `pallas_fa.flash_attention`, with `dout` and `dlse` for gradients and `sample_rows` for big
    cases. Arrays may be NumPy's, JAX's or PyTorch's. Pass q, k and v in the dtype that the kernel
    saw: it sets the allowance. `outputs` must hold all that the keywords ask for.
    """
    __tracebackhide__ = True
    # Copied first if a kernel is to run, since it may write into its inputs.
    given = _on_host({"q": q, "k": k, "v": v, **keywords}, copy=callable(outputs))
    if callable(outputs):
        outputs = outputs(q, k, v, **{n: x for n, x in keywords.items() if n != "sample_rows"})
    arrays = _named(outputs, attention.TENSORS)
    verdict = attention.judge(arrays, surveyed(reference.attention)(**given), given["q"].dtype)
    return _require(verdict, OPS["attention"].asked_for(given), arrays)


def check_latent_attention(
    outputs: object,
    q: ArrayLike,
    q_rope: ArrayLike,
    kv: ArrayLike,
    k_rope: ArrayLike,
    **keywords: object,
) -> Verdict:
    """As `check_attention`, for the arguments of `pallas_fa.latent_attention`."""
    __tracebackhide__ = True
    tensors = {"q": q, "q_rope": q_rope, "kv": kv, "k_rope": k_rope}
    given = _on_host(tensors | keywords, copy=callable(outputs))
    if callable(outputs):
        keywords.pop("sample_rows", None)
        outputs = outputs(*tensors.values(), **keywords)
    arrays, expected = (
        _named(outputs, ("out", "lse")),
        surveyed(reference.latent_attention)(**given),
    )
    verdict = attention.judge(arrays, expected, given["q"].dtype)
    return _require(verdict, OPS["latent_attention"].asked_for(given), arrays)


def check_route(
    outputs: object, logits: ArrayLike, bias: ArrayLike | None, k: int, **keywords: object
) -> Verdict:
    """Raises AssertionError, saying why, unless `outputs` agree with the reference.

    `outputs` is what `pallas_fa.route` returns, a dict of routed_weights, indices, shared_weights
    and dlogits, or a kernel that returns one of those. `keywords` are those of `route`, with
    `drouted_weights` and `dshared_weights` for the gradient. `ordered_ties=False` accepts equal
    scores in any order, and `ordered=False` judges each token's experts as a set.
    """
    __tracebackhide__ = True
    given = _on_host({"logits": logits, "bias": bias, "k": k, **keywords}, copy=callable(outputs))
    if callable(outputs):
        its_own = {n: x for n, x in keywords.items() if n not in ("ordered_ties", "ordered")}
        outputs = outputs(logits, bias, k, **its_own)
    arrays = _named(outputs, router.TENSORS)
    if "indices" not in arrays:
        raise ValueError("outputs must hold indices")
    return _require(router.judge(arrays, **given), OPS["router"].asked_for(given), arrays)


def check_op(
    outputs: object,
    reference: Callable[..., object],
    /,
    *arguments: object,
    precision: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    **keywords: object,
) -> Verdict:
    """Raises AssertionError, saying why, unless `outputs` agree with a NumPy `reference`.

    `outputs` is an array, a tuple or a dict, or a kernel that returns one of those when called
    with `arguments` and `keywords`, which are the reference's tensors and constants. Give tensors
    (NumPy's, JAX's or PyTorch's) in the dtype that the kernel saw: it sets the allowance, unless
    `precision` names the dtype that the kernel may round to, or `rtol` and `atol` replace it.

    Given a `dout` that the reference does not take, the outputs must also hold dX for each float
    tensor X, or for those that `wrt` names.
    """
    __tracebackhide__ = True
    function = Reference(reference, getattr(reference, "__name__", "the reference"))
    if "dout" in keywords and not function.takes("dout"):
        wrt = keywords.pop("wrt", None)
        keywords, arguments = dict(function.by_name(arguments, keywords)), ()
        floats = [
            n
            for n, x in keywords.items()
            if "float" in str(getattr(x, "dtype", "")) and n != "dout" and not np.isscalar(x)
        ]
        function = function.differentiated(floats, wrt)
    given = function.ordered(function.by_name(arguments, keywords))
    # Copied, since the kernel may write into its inputs. A NumPy scalar is a constant.
    tensors = {n: x for n, x in given.items() if hasattr(x, "shape") and not np.isscalar(x)}
    constants = {name: value for name, value in given.items() if name not in tensors}
    rule: Arguments = {"precision": precision, "rtol": rtol, "atol": atol}
    case = from_reference("check", function, _on_host(tensors, copy=True), constants, **rule)
    if callable(outputs):
        try:
            outputs = Binding(outputs, "the kernel", list(given), tensors)(given)
        except Unsupported as refusal:
            raise ValueError(str(refusal)) from None
    names, op, stored = list(custom.outputs(case.params)), OPS[case.op], case.params | case.tensors
    arrays = {n: np.asarray(x) for n, x in _on_host(custom.named_results(outputs, names)).items()}
    verdict = op.verdict(arrays, stored, op.expect(stored, None), "sorted")
    return _require(verdict, names, arrays)


def _on_host(values: Mapping[str, Any], copy: bool = False) -> dict[str, Any]:
    def convert(value: Any) -> Any:
        if hasattr(value, "detach"):  # PyTorch's bfloat16 and FP8 have no NumPy form of their own
            value = value.detach().cpu()
            if dtype := getattr(ml_dtypes, str(value.dtype).removeprefix("torch."), None):
                return value.float().numpy().astype(dtype)
            value = value.numpy()
        return np.array(value, copy=copy or None) if hasattr(value, "__array__") else value

    return {name: convert(value) for name, value in values.items()}


def _named(outputs: object, known: tuple[str, ...]) -> dict[str, np.ndarray]:
    if not isinstance(outputs, Mapping):
        results = outputs if isinstance(outputs, tuple | list) else [outputs]
        outputs = dict(zip(known, results, strict=False))
    arrays = {name: np.asarray(x) for name, x in _on_host(outputs).items() if x is not None}
    if not arrays or set(arrays) - set(known):
        raise ValueError(f"outputs holds {sorted(arrays)}; give one or more of {', '.join(known)}")
    return arrays


def _require(verdict: Verdict, asked_for: list[str], outputs: Mapping[str, object]) -> Verdict:
    __tracebackhide__ = True
    if missing := [name for name in asked_for if name not in outputs]:
        verdict.problems.append(f"it gave no {', '.join(missing)}")
    if not verdict.passed:
        raise AssertionError("; ".join(verdict.problems))
    if verdict.unjudged:
        raise AssertionError(verdict.unjudged)
    if verdict.blind_to:
        blind = f"it passed, but on inputs that are blind to {', '.join(verdict.blind_to)}"
        warnings.warn(blind, BlindPassWarning, stacklevel=3)
    return verdict
