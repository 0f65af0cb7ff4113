"""top_k, as an op of the lab. It only moves values, so nothing is allowed for rounding."""

import numpy as np

from lab.ops.op import Op
from lab.verdicts import integers
from lab.verdicts.findings import Tensors
from lab.verdicts.judges import Call, Selection
from lab.verdicts.selections import Scores
from lab.verdicts.verdict import Verdict
from npu_runner.core.signature import Arguments
from npu_runner.ops.topk import TOP_K


def _widened(array: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return array.astype(np.float64).reshape(-1, array.shape[-1])


def _scores(x: np.ndarray, k: int) -> Scores:
    """In IEEE total order: -NaN < -inf < -0 < +0 < +inf < +NaN."""
    bits = _widened(x).view(np.int64)
    ascending = np.where(bits < 0, bits ^ np.iinfo(np.int64).max, bits)
    return Scores((ascending >> 16).astype(np.float64))  # 32-bit values leave those bits alike


def _reference(x: np.ndarray, k: int) -> dict[str, np.ndarray]:
    indices = np.argsort(-_scores(x, k).values, kind="stable")[:, :k]
    results = {
        "values": np.take_along_axis(_widened(x), indices, 1),
        "indices": indices.astype(np.int32),
    }
    return {name: np.reshape(y, (*x.shape[:-1], k)) for name, y in results.items()}


def _differ(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a != b) & ~(np.isnan(a) & np.isnan(b))


class _WithValues(Selection):
    """The values must be exact, and the indices must point at them."""

    def _wrong(self, outputs: Tensors, call: Call) -> dict[str, np.ndarray]:
        x, values = _widened(call.arguments["x"]), _widened(outputs["values"])
        arrange = np.sort if call.order == "any" else np.asarray
        wrong = {"values": _differ(arrange(values), arrange(_widened(call.expected["values"])))}
        if "indices" in outputs:
            indices = _widened(outputs["indices"])
            stray = ~np.isin(indices, np.arange(x.shape[1]))
            pointed = np.take_along_axis(x, np.where(stray, 0, indices).astype(np.int64), 1)
            wrong["indices"] = stray | _differ(pointed, values)
        return wrong

    def verdict(self, outputs: Tensors, call: Call) -> Verdict:
        verdict, expected, x = Verdict(), call.expected, _widened(call.arguments["x"])
        shaped = [verdict.has_shape(n, outputs[n], y) for n, y in expected.items() if n in outputs]
        if "values" not in outputs or not all(shaped):
            return verdict
        for name, wrong in self._wrong(outputs, call).items():
            if len(rows := np.flatnonzero(wrong.any(axis=1))):
                got, wanted = (
                    y[name].reshape(wrong.shape)[rows[0], :8] for y in (outputs, expected)
                )
                what = "are wrong" if name == "values" else "do not point at their values"
                verdict.problems.append(
                    f"{name} {what} in {len(rows)} of {len(x)} rows: row {rows[0]} begins "
                    f"{got.tolist()}, not {wanted.tolist()}"
                )
        if verdict.passed:
            # Only a backend that promises the order of ties must tell -0 from 0, or two NaNs apart.
            judge = Selection(_scores if call.order == "exact" else lambda **_: Scores(x))
            verdict.problems = judge.verdict(outputs, call).problems
        verdict.rows = verdict.rows_judged = len(x)
        verdict.ratios["values"] = 0.0 if verdict.passed else np.inf
        if not _differ(x[:, : call.arguments["k"]], _widened(expected["values"])).any():
            verdict.blind_to.append("taking the first k")
        return verdict

    def error_ratios(self, outputs: Tensors, call: Call) -> Tensors:
        shapes = {outputs[name].shape for name in call.expected if name in outputs}
        if "values" not in outputs or shapes != {call.expected["values"].shape}:
            return {}
        wrong = [*self._wrong(outputs, call).values()]
        wrong += [_widened(x) > 1 for x in super().error_ratios(outputs, call).values()]
        return {"values": integers.WRONG * np.any(wrong, axis=0).reshape(*shapes)}


SAMPLES: dict[str, Arguments] = {
    "default": {"...": 128, "N": 256, "k": 8},
    "batched": {"...": (2, 3), "N": 40, "k": 5, "dtype": "float32"},
}
OP = Op(TOP_K, _reference, SAMPLES, judge=_WithValues(_scores))
