"""An op's listed faults, planted in its reference and held to its judge."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from lab import faults
from lab.verdicts.findings import Explanation, Tensors
from lab.verdicts.judges import Call, Numbers, Selection
from lab.verdicts.verdict import SURE_TO_SHOW
from npu_runner.ops.custom.case import ALLOWANCE

BLIND = "blind."  # a stored reference holds this and the name of each fault that could pass


@dataclasses.dataclass(frozen=True)
class Planting:
    listed: list[faults.Fault]
    reference: Callable[..., Tensors]
    judge: Numbers | Selection
    call: Call

    most_for_pairs: ClassVar[int] = 2**23  # elements of the arguments

    def _results(self, arguments: faults.Arguments) -> Tensors:
        """In float64, with gradients only if the reference has its own."""
        takes = inspect.signature(self.reference).parameters
        unused = {f"d{name}" for name in self.call.signature.cotangents} - takes.keys()
        given = {name: x for name, x in arguments.items() if name not in unused}
        floats = [name for name, x in given.items() if "float" in str(getattr(x, "dtype", ""))]
        return self.reference(**given | {name: given[name].astype(np.float64) for name in floats})

    def blind_to(self, asked: list[str]) -> dict[str, np.ndarray]:
        """For the stored reference, given the outputs that every run must hold."""
        signature, arguments = self.call.signature, self.call.arguments

        def written(name: str, result: np.ndarray) -> np.ndarray:
            kind, own = signature.row(name).kind, arguments[signature.tensors[0]].dtype
            return result.astype(own if kind in ("input", "float") else kind)

        @np.errstate(all="ignore")
        def shows(results: Tensors) -> bool:
            outputs = {name: written(name, results[name]) for name in asked if name in results}
            ratios = self.judge.error_ratios(outputs, self.call).values()
            return any((each > SURE_TO_SHOW).any() for each in ratios)

        blind = faults.blind_to(self.listed, self._results, arguments, shows)
        return {BLIND + name: np.ones(1, bool) for name in blind}

    def explain(self, outputs: Tensors, found: Explanation) -> None:
        """A listed fault that fits replaces the causes that the judge found by itself."""
        ratios, expected = self.judge.error_ratios(outputs, self.call), self.call.expected
        wrong = [name for name, each in ratios.items() if (each > 1).any()]
        # The gradients decide only if the results are right: a changed input has other gradients.
        names = [name for name in ratios if name in self.call.signature.results]
        names = names if {*names} & {*wrong} else list(ratios)

        def errors(results: Tensors) -> dict[str, float]:
            supposed = dict(expected)
            for name in results.keys() & names:
                if results[name].shape != expected[name].shape:
                    return {name: np.inf}
                supposed |= _supposed(name, results, expected)
            call = dataclasses.replace(self.call, expected=supposed)
            each = self.judge.error_ratios({name: outputs[name] for name in names}, call)
            return {name: float(x.max(initial=0.0)) for name, x in each.items()}

        own, size = Explanation(), sum(map(np.size, self.call.arguments.values()))
        most = 2 if size <= self.most_for_pairs else 1
        faults.explain(self.listed, self._results, self.call.arguments, errors, own, most)
        found.tried += own.tried
        if own.causes:
            found.causes, found.alternatives = own.causes, own.alternatives
            found.evidence, others = own.evidence, [name for name in wrong if name not in names]
            found.unexplained = [name for name in found.unexplained if name not in ratios]
            if others:
                found.notes.append(f"{', '.join(others)} could not be checked under this cause")
        elif most == 1 and found.unexplained:
            found.notes.append(faults.TOO_LARGE_FOR_PAIRS)


def _supposed(name: str, results: Tensors, expected: Tensors) -> Tensors:
    """A faulty result, and its allowance: the right one's, widened in the rows that grew."""
    faulty, right, key = results[name], expected[name], ALLOWANCE + name
    if key not in expected:
        return {name: faulty}
    with np.errstate(all="ignore"):
        sizes = (np.linalg.norm(np.atleast_1d(x), axis=-1, keepdims=True) for x in (faulty, right))
        growth = np.nan_to_num(np.divide(*sizes), nan=1.0, posinf=1.0).clip(1.0)
    # The judge lets anything pass where the reference is NaN.
    faulty = np.where(np.isnan(faulty) & ~np.isnan(right), np.inf, faulty)
    return {name: faulty, key: results.get(key, (expected[key] * growth).reshape(right.shape))}
