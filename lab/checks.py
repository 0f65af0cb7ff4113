"""One-line checks of a kernel against the reference, for use in tests."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from lab import frameworks
from lab.frameworks import Function, Values
from lab.ops import OPS, recipe
from lab.ops.attention.op import Attention
from lab.ops.attention.sizing import surveyed
from lab.ops.custom.cases import Reference, from_reference
from lab.verdicts.findings import Order
from lab.verdicts.verdict import Verdict
from npu_runner.core.signature import Arguments, Signature
from npu_runner.ops.custom import case as custom
from npu_runner.ops.custom.function import Binding
from npu_runner.worker import Unsupported

# How a function fails on an argument, or a kind of array, that it does not take
_REFUSALS = (TypeError, AttributeError, ValueError)
# Those references check their own arguments, and take more than a stored case may hold.
_WITH_A_PUBLIC_REFERENCE = ("attention", "latent_attention", "router")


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
    saw: it sets the allowance. `outputs` must hold all that the keywords ask for. A JAX or PyTorch
    kernel that does not take `dout` is differentiated here.
    """
    __tracebackhide__ = True
    return _check("attention", outputs, (q, k, v), keywords)


def check_latent_attention(
    outputs: object,
    q: ArrayLike,
    q_rope: ArrayLike | None,
    kv: ArrayLike,
    k_rope: ArrayLike | None,
    **keywords: object,
) -> Verdict:
    """As `check_attention`, for the arguments of `pallas_fa.latent_attention`.

    The gradients are dq, dq_rope, dkv, dk_rope and dsinks.
    """
    __tracebackhide__ = True
    return _check("latent_attention", outputs, (q, q_rope, kv, k_rope), keywords)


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
    ties, ordered = keywords.pop("ordered_ties", True), keywords.pop("ordered", True)
    order: Order = "any" if not ordered else "exact" if ties else "sorted"
    return _check("router", outputs, (logits, bias, k), keywords, order)


def check_moe(
    outputs: object,
    x: ArrayLike,
    w_in: ArrayLike,
    w_out: ArrayLike,
    weights: ArrayLike,
    indices: ArrayLike,
    **keywords: object,
) -> Verdict:
    """As `check_attention`, for `pallas_fa.moe`, with the activation given as a case names it."""
    __tracebackhide__ = True
    if callable(keywords.get("activation")) or isinstance(w_in, tuple):
        raise ValueError(
            "give w_in as one array, and the activation by its name and numbers, such as "
            "swiglu_limit=7; docs/kernels/moe.md lists them"
        )
    return _check("moe", outputs, (x, w_in, w_out, weights, indices), keywords)


def check_grouped_matmul(
    outputs: object, x: ArrayLike, w: ArrayLike, group_sizes: ArrayLike, **keywords: object
) -> Verdict:
    """As `check_attention`, for `pallas_fa.grouped_matmul`."""
    __tracebackhide__ = True
    return _check("grouped_matmul", outputs, (x, w, group_sizes), keywords)


def check_gated_delta_rule(
    outputs: object,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    **keywords: object,
) -> Verdict:
    """As `check_attention`, for `pallas_fa.gated_delta_rule`. `dstate` is the state's cotangent."""
    __tracebackhide__ = True
    return _check("gated_delta_rule", outputs, (q, k, v, g, beta), keywords)


def check_lightning_indexer(
    outputs: object, q: ArrayLike, k: ArrayLike, weights: ArrayLike, top_k: int, **keywords: object
) -> Verdict:
    """As `check_attention`, for `pallas_fa.lightning_indexer`."""
    __tracebackhide__ = True
    return _check("lightning_indexer", outputs, (q, k, weights, top_k), keywords)


def _check(
    name: str, outputs: object, values: Sequence[object], keywords: Values, order: Order = "sorted"
) -> Verdict:
    __tracebackhide__ = True
    op = OPS[name]
    given = dict(zip(op.signature.positional, values, strict=True)) | dict(keywords)
    sample_rows: Any = given.pop("sample_rows", None)
    arguments = _on_host(given, copy=callable(outputs))  # a kernel may write into its inputs
    if name not in _WITH_A_PUBLIC_REFERENCE:
        case = recipe.checked(op, "check", arguments)
        arguments = op.arguments(case.params | case.tensors)
    arrays = _outputs(op.signature, outputs, given)
    if name == "router" and "indices" not in arrays:
        raise ValueError("outputs must hold indices")
    if isinstance(op, Attention):  # every row unless it is asked to sample, and never on a GPU
        expected = surveyed(op.reference)(**arguments, sample_rows=sample_rows)
    else:
        expected = op.expect(arguments, sample_rows)
    verdict = op.verdict(arrays, op.call(arguments, expected, order))
    return _require(verdict, op.asked_for(arguments), arrays)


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
    """Raises AssertionError unless `outputs` agree with a NumPy or PyTorch `reference`.

    `outputs` is an array, a tuple or a dict, or a kernel that returns one of those when called
    with `arguments` and `keywords`, which are the reference's tensors and constants. Give tensors
    (NumPy's, JAX's or PyTorch's) in the dtype that the kernel saw: it sets the allowance, unless
    `precision` names the dtype that the kernel may round to, or `rtol` and `atol` replace it.

    Given a `dout` that the reference does not take, the outputs must also hold dX for each float
    tensor X, or for those that `wrt` names.
    """
    __tracebackhide__ = True
    function = Reference(reference, getattr(reference, "__name__", "the reference"))
    keywords = dict(function.by_name(arguments, keywords))
    floats = [n for n, x in keywords.items() if _is_float(x)]
    wrt: Sequence[str] = ()
    if "dout" in keywords and not function.takes("dout"):
        wrt = function.chosen([n for n in floats if n != "dout"], keywords.pop("wrt", None))
    plain = {n: x for n, x in keywords.items() if not (wrt and n == "dout")}
    if _is_pytorch(reference, function, function.ordered(plain)):
        function = function.in_pytorch(wrt)
    elif wrt:
        function = function.differentiated(wrt)
    given = function.ordered(keywords)
    # Copied, since the kernel may write into its inputs.
    tensors = {n: x for n, x in given.items() if _is_tensor(x)}
    constants = {name: value for name, value in given.items() if name not in tensors}
    rule: Arguments = {"precision": precision, "rtol": rtol, "atol": atol}
    case = from_reference("check", function, _on_host(tensors, copy=True), constants, **rule)
    names, op, stored = list(custom.outputs(case.params)), OPS[case.op], case.params | case.tensors
    if callable(kernel := outputs):

        def call(given: Values) -> Values:
            binding = Binding(kernel, "the kernel", [*given], tensors)
            return custom.named_results(binding(given), names)

        try:
            outputs = _run(kernel, call, given, wrt, {"dout": "out"} if wrt else {})
        except Unsupported as refusal:
            raise ValueError(str(refusal)) from None
    arrays = {n: np.asarray(x) for n, x in _on_host(custom.named_results(outputs, names)).items()}
    return _require(op.verdict(arrays, op.call(stored)), names, arrays)


def _is_tensor(value: Any) -> bool:
    """A NumPy scalar is a constant."""
    return hasattr(value, "shape") and not np.isscalar(value)


def _is_float(value: Any) -> bool:
    return _is_tensor(value) and "float" in str(value.dtype)


def _is_pytorch(written: object, reference: Reference, given: Values) -> bool:
    """One that names no framework, and only calls methods, is NumPy's if it runs as such."""
    if not frameworks.has_torch():
        return False
    wide = {
        name: x.astype(np.float64) if _is_float(x) else x
        for name, x in _on_host(given, copy=True).items()
    }
    ways = {False: reference, True: reference.in_pytorch(())}
    named = "torch" in frameworks.of_function(written)
    for is_pytorch in (named, not named):
        with contextlib.suppress(ValueError):
            ways[is_pytorch](**wide)
            return is_pytorch
    return named


def _outputs(signature: Signature, outputs: object, given: Values) -> dict[str, np.ndarray]:
    """On the host, by name. A kernel is run to get them."""
    ordered = dict.fromkeys((*signature.positional, *signature.differentiable))
    known = [*signature.results, *(f"d{x}" for x in ordered if x in signature.differentiable)]

    def named(results: object) -> Values:
        if isinstance(results, Mapping):
            return results
        listed = results if isinstance(results, tuple | list) else [results]
        return {name: x for name, x in zip(known, listed, strict=False) if x is not None}

    if callable(kernel := outputs):

        def call(given: Values) -> Values:
            keywords = {name: x for name, x in given.items() if name not in signature.positional}
            return named(kernel(*(given[name] for name in signature.positional), **keywords))

        wrt = [name for name in signature.differentiable if given.get(name) is not None]
        cotangents = {f"d{x}": x for x in signature.cotangents if given.get(f"d{x}") is not None}
        outputs = _run(kernel, call, given, wrt if cotangents else (), cotangents)
    arrays = {name: np.asarray(x) for name, x in _on_host(named(outputs)).items() if x is not None}
    if not arrays or set(arrays) - set(known):
        raise ValueError(f"outputs holds {sorted(arrays)}; give one or more of {', '.join(known)}")
    return arrays


def _run(
    kernel: Any, call: Function, given: Values, wrt: Sequence[str], cotangents: Mapping[str, str]
) -> Values:
    """The kernel's results and gradients. `cotangents` name the result that each belongs to."""
    own = frameworks.of_values(given.values())
    framework = max(own or frameworks.of_function(kernel), default="jax")
    parameters: Mapping[str, inspect.Parameter] = {}
    with contextlib.suppress(ValueError):  # a built-in function has no signature
        parameters = inspect.signature(kernel).parameters
    is_named = not parameters.keys().isdisjoint(cotangents)
    if not wrt or is_named:
        try:
            return call(given)
        except _REFUSALS:
            if own or framework != "torch":
                raise
        return frameworks.call(framework, call, given, (), {})  # NumPy's arrays, as tensors
    if any(x.kind is x.VAR_KEYWORD for x in parameters.values()):  # it may take them unnamed
        with contextlib.suppress(*_REFUSALS):
            if f"d{wrt[0]}" in (results := call(given)):
                return results
    rest = {name: x for name, x in given.items() if name not in cotangents}
    return frameworks.call(framework, call, rest, wrt, {x: given[n] for n, x in cotangents.items()})


def _on_host(values: Mapping[str, Any], copy: bool = False) -> dict[str, Any]:
    def convert(value: Any) -> Any:
        if hasattr(value, "detach"):  # PyTorch's bfloat16 and FP8 have no NumPy form of their own
            value = value.detach().cpu()
            if dtype := getattr(ml_dtypes, str(value.dtype).removeprefix("torch."), None):
                return value.float().numpy().astype(dtype)
            value = value.numpy()
        return np.array(value, copy=copy or None) if hasattr(value, "__array__") else value

    return {name: convert(value) for name, value in values.items()}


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
        # At the line that called `check_*`
        warnings.warn(blind, BlindPassWarning, skip_file_prefixes=(__file__.removesuffix(".py"),))
    return verdict
