"""top_k, as an op of the lab. It only moves values, so nothing is allowed for rounding."""

import dataclasses

import numpy as np

from lab.ops.op import Op
from lab.verdicts.findings import Cause, Explanation, Order, Tensors, among
from lab.verdicts.verdict import Verdict
from npu_runner.core.signature import Arguments
from npu_runner.ops.topk import TOP_K


def _widened(array: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return array.astype(np.float64)


def _reference(x: np.ndarray, k: int) -> dict[str, np.ndarray]:
    """In IEEE total order (-NaN < -inf < -0 < +0 < +inf < +NaN), and ties by index."""
    x = _widened(x)
    bits = x.view(np.int64)
    ascending = np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)
    indices = np.argsort(~ascending, kind="stable")[..., :k]
    return {"values": np.take_along_axis(x, indices, -1), "indices": indices.astype(np.int32)}


def _differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a != b) & ~(np.isnan(a) & np.isnan(b))


def _faults(
    outputs: Tensors, given: Arguments, expected: Tensors, ordered_ties: bool, as_set: bool = False
) -> dict[str, np.ndarray]:
    """Each way to be wrong, with the elements that are."""
    x, values, indices = _widened(given["x"]), _widened(outputs["values"]), outputs.get("indices")
    arrange = np.sort if as_set else np.asarray
    faults = {"values are wrong": _differ(arrange(values), arrange(expected["values"]))}
    if indices is not None:
        stray = (indices < 0) | (indices >= x.shape[-1]) | (indices % 1 != 0)
        pointed = np.take_along_axis(x, np.where(stray, 0, indices).astype(np.int64), -1)
        faults["indices do not point at their values"] = stray | _differ(pointed, values)
        faults["indices are repeated"] = (
            np.diff(np.sort(indices.astype(np.float64)), prepend=-1) == 0
        )
        if ordered_ties and not any(wrong.any() for wrong in faults.values()):
            faults["equal values are not in the order of their indices"] = (
                indices != expected["indices"]
            )
    return faults


def _judge(
    outputs: Tensors, given: Arguments, expected: Tensors, ordered_ties: bool, as_set: bool = False
) -> Verdict:
    verdict, k = Verdict(), given["k"]
    shaped = [verdict.has_shape(n, outputs[n], expected[n]) for n in TOP_K.results if n in outputs]
    if "values" not in outputs or not all(shaped):
        return verdict
    verdict.rows = verdict.rows_judged = expected["values"].size // k
    for what, wrong in _faults(outputs, given, expected, ordered_ties, as_set).items():
        if (rows := np.flatnonzero(wrong.any(axis=-1))).size:
            name = "values" if what.startswith("values") else "indices"
            got, wanted = (
                x[name].reshape(-1, k)[rows[0], :8].tolist() for x in (outputs, expected)
            )
            verdict.problems.append(
                f"{what} in {rows.size} of {verdict.rows} rows: row {rows[0]} begins {got}, not "
                f"{wanted}"
            )
    verdict.ratios["values"] = np.inf if verdict.problems else 0.0
    if not _differ(_widened(given["x"])[..., :k], expected["values"]).any():
        verdict.blind_to.append("taking the first k")
    return verdict


def _wrong_elements(
    outputs: Tensors, given: Arguments, expected: Tensors, ordered_ties: bool
) -> np.ndarray | None:
    shapes = {outputs[name].shape for name in TOP_K.results if name in outputs}
    if "values" not in outputs or shapes != {expected["values"].shape}:
        return None
    faults = _faults(outputs, given, expected, ordered_ties).values()
    return np.any(list(faults), axis=0).reshape(-1, given["k"])


def _explain(
    outputs: Tensors, given: Arguments, expected: Tensors, ordered_ties: bool
) -> Explanation:
    found = Explanation(_judge(outputs, given, expected, ordered_ties).problems)
    if not found.problems:
        return found
    if (wrong := _wrong_elements(outputs, given, expected, ordered_ties)) is not None:
        rows, places = np.nonzero(wrong)
        found.where = [f"{among('row', rows, len(wrong))}; {among('place', places, given['k'])}"]
        if _judge(outputs, given, expected, False).passed:
            what = "it gives equal values in another order"
            found.causes = [Cause("tie-order", what, "prefer the lower index")]
        elif _judge(outputs, given, expected, False, as_set=True).passed:
            fix = "sort them in descending order, or compare with --unordered"
            found.causes = [Cause("unsorted", "it gives the right k in another order", fix)]
    found.unexplained = [] if found.causes else list(outputs)
    return found


@dataclasses.dataclass(frozen=True)
class TopK(Op):
    def verdict(
        self, outputs: Tensors, arguments: Arguments, expected: Tensors, order: Order
    ) -> Verdict:
        return _judge(outputs, arguments, expected, order == "exact", order == "any")

    def explain(
        self, outputs: Tensors, arguments: Arguments, expected: Tensors, order: Order
    ) -> Explanation:
        return _explain(outputs, arguments, expected, order == "exact")

    def error_ratios(self, outputs: Tensors, arguments: Arguments, expected: Tensors) -> Tensors:
        wrong = _wrong_elements(outputs, arguments, expected, ordered_ties=False)
        return {} if wrong is None else {"values": 64.0 * wrong}


SAMPLES: dict[str, Arguments] = {
    "default": {"...": 128, "N": 256, "k": 8},
    "batched": {"...": (2, 3), "N": 40, "k": 5, "dtype": "float32"},
}
OP = TopK(TOP_K, _reference, SAMPLES)
