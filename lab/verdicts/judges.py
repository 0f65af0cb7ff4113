"""The two judges that an op's record can name. Each is told the op only by its signature."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable

import numpy as np

from lab.verdicts import integers, measured, patterns, selections
from lab.verdicts.findings import Cause, Explanation, Order, Tensors, among
from lab.verdicts.numbers import Wanted
from lab.verdicts.verdict import Verdict
from npu_runner.core.signature import Arguments, Signature
from npu_runner.core.tensors import Arrays
from npu_runner.ops.custom import MEASURED
from npu_runner.ops.custom import case as custom

type Reference = Callable[..., Arrays]  # float64 NumPy


@dataclasses.dataclass(frozen=True)
class Call:
    """What a judge knows of a case. `order` is what the backend promises of its indices."""

    signature: Signature
    arguments: Arguments
    expected: Tensors
    order: Order = "sorted"

    def supposing(self, faulty: Tensors, names: Iterable[str]) -> "Call":
        """With these of the `faulty` results. An allowance widens in the rows that grew."""
        expected = dict(self.expected)
        for name in faulty.keys() & names:
            got, right, key = faulty[name], expected[name], custom.ALLOWANCE + name
            if key in expected:
                sizes = [np.linalg.norm(np.atleast_1d(x), axis=-1) for x in (got, right)]
                growth = np.nan_to_num(np.divide(*sizes), nan=1.0, posinf=1.0).clip(1.0)[..., None]
                expected[key] = faulty.get(key, (self.expected[key] * growth).reshape(right.shape))
                # The judge lets anything pass where the reference is NaN.
                got = np.where(np.isnan(got) & ~np.isnan(right), np.inf, got)
            expected[name] = got
        return dataclasses.replace(self, expected=expected)


@dataclasses.dataclass(frozen=True)
class Numbers:
    """Holds each element of each result and gradient to what honest rounding causes.

    A reference may state that, as `allowance.NAME` for each result. Otherwise it is measured, and
    a pass then names the faults of any op that it is blind to. If the reference takes no
    cotangents, JAX differentiates it.
    """

    as_stored: bool = False  # the reference takes the stored dtypes, and needs no help

    def expect(self, signature: Signature, reference: Reference, arguments: Arguments) -> Arrays:
        if self.as_stored:
            return reference(**arguments)
        of = [name for name in signature.cotangents if f"d{name}" in arguments]
        if of and f"d{of[0]}" not in inspect.signature(reference).parameters:
            from lab.verdicts.gradients import with_gradients  # it loads JAX, which few ops need

            wrt = [name for name in signature.differentiable if arguments.get(name) is not None]
            reference = with_gradients(reference, of, wrt)
        results = reference(**in_float64(arguments))
        if any(name.startswith(custom.ALLOWANCE) for name in results):
            return dict(results)
        params, tensors = custom.describe(reference, arguments)
        return measured.as_expected(params | tensors)

    def results(self, outputs: Tensors, call: Call) -> list[Wanted]:
        if MEASURED in call.expected:
            return measured.Rule(call.arguments, call.expected, call.order).results(outputs)
        own = call.arguments[call.signature.tensors[0]].dtype.name
        kinds = {n: call.signature.row(n).kind for n in call.expected if n in outputs}
        dtypes = {name: kind if kind == "float32" else own for name, kind in kinds.items()}
        return [measured.by_element(name, call.expected, dtype) for name, dtype in dtypes.items()]

    def verdict(self, outputs: Tensors, call: Call) -> Verdict:
        if MEASURED in call.expected:
            return measured.Rule(call.arguments, call.expected, call.order).judge(outputs)
        verdict = Verdict()
        for wanted in self.results(outputs, call):
            wanted.check(verdict, outputs[wanted.name])
            verdict.blind_to += measured.plain_faults(wanted)
        return verdict

    def error_ratios(self, outputs: Tensors, call: Call) -> Tensors:
        """Each element's error over its allowance, for the outputs that have the right shape."""
        results = [x for x in self.results(outputs, call) if x.values.size]
        fitting = [x for x in results if outputs[x.name].shape == x.values.shape]
        return {x.name: x.ratios(outputs[x.name]) for x in fitting}

    def explain(self, outputs: Tensors, call: Call) -> Explanation:
        found = Explanation(self.verdict(outputs, call).problems)
        patterns.explain(found, outputs, self.results(outputs, call))
        return found


@dataclasses.dataclass(frozen=True)
class Selection:
    """Holds the result that `indexes` an axis to the best `scores`, apart from near-ties.

    `scores` takes the op's arguments. `as_set` says that the op promises no order. If the reference
    gives a `sample` of row numbers, only those are judged, and `scores` takes it too.
    """

    scores: Callable[..., selections.Scores]
    as_set: bool = False

    def expect(self, signature: Signature, reference: Reference, arguments: Arguments) -> Arrays:
        return dict(reference(**arguments))

    def verdict(self, outputs: Tensors, call: Call) -> Verdict:
        verdict, name = Verdict(), _index_result(call)
        if name not in outputs or not verdict.has_shape(name, outputs[name], call.expected[name]):
            return verdict
        indices, best, scores, order = self._selection(outputs[name], call)
        selections.check(verdict, name, indices, best, scores, order)
        verdict.rows = math.prod(outputs[name].shape[:-1])
        verdict.sampled = scores.sample is not None
        verdict.rows_judged = int((~scores.unspecified).sum())
        verdict.ratios[name] = 0.0 if verdict.passed else np.inf
        first = np.where(best == selections.PADDING, best, np.arange(best.shape[1]))
        if (selections.classify(first, best, scores, order) < selections.WRONG).all():
            verdict.blind_to.append("taking the first k")
        return verdict

    def error_ratios(self, outputs: Tensors, call: Call) -> Tensors:
        name = _index_result(call)
        if name not in outputs or outputs[name].shape != call.expected[name].shape:
            return {}
        choice, shape = self._selection(outputs[name], call), outputs[name].shape
        ratios = integers.WRONG * selections.wrong_places(*choice)
        if (sample := choice[2].sample) is not None:
            ratios, some = np.full((math.prod(shape[:-1]), shape[-1]), np.nan), ratios
            ratios[sample] = some
        return {name: ratios.reshape(shape)}

    def explain(self, outputs: Tensors, call: Call) -> Explanation:
        found = Explanation(self.verdict(outputs, call).problems)
        if not found.problems:
            return found
        for ratios in self.error_ratios(outputs, call).values():
            wrong = ratios.reshape(-1, ratios.shape[-1]) > 1
            axes = zip(("row", "place"), np.nonzero(wrong), wrong.shape, strict=True)
            found.where += ["; ".join(among(*axis) for axis in axes)] if wrong.any() else []
        if self.verdict(outputs, dataclasses.replace(call, order="sorted")).passed:
            what = "it gives equal values in another order"
            found.causes = [Cause("tie-order", what, "prefer the lower index")]
        elif self.verdict(outputs, dataclasses.replace(call, order="any")).passed:
            fix = "sort them in descending order, or compare with --unordered"
            found.causes = [Cause("unsorted", "it gives the right k in another order", fix)]
        found.unexplained = [] if found.causes else list(outputs)
        return found

    def _selection(self, got: np.ndarray, call: Call) -> selections.Choice:
        best = call.expected[_index_result(call)]
        got, best = (x.reshape(-1, best.shape[-1]) for x in (got, best))
        arguments = call.arguments
        if (sample := call.expected.get("sample")) is not None:
            got, best, arguments = got[sample], best[sample], {**arguments, "sample": sample}
        return got, best, self.scores(**arguments), "any" if self.as_set else call.order


def in_float64(arguments: Arguments) -> Arguments:
    floats = [name for name, x in arguments.items() if "float" in str(getattr(x, "dtype", ""))]
    return {**arguments, **{name: arguments[name].astype(np.float64) for name in floats}}


def _index_result(call: Call) -> str:
    return next(name for name, row in call.signature.results.items() if row.indexes)
