"""The judge of numbers, for an 8-bit x and for gradients as large as a model."""

import dataclasses

import numpy as np

from lab.verdicts import measured
from lab.verdicts.findings import Explanation, Tensors, among
from lab.verdicts.judges import Call, Numbers
from lab.verdicts.numbers import Wanted
from lab.verdicts.verdict import Verdict
from npu_runner.ops.grouped_matmul import result_dtype

MOST_AT_ONCE = 2**24  # elements of a weight's gradient; a larger one is taken an expert at a time


class Judge(Numbers):
    def results(self, outputs: Tensors, call: Call) -> list[Wanted]:
        dtype, names = result_dtype(call.arguments), _large(outputs, call)
        names = [name for name in call.expected if name in outputs and name not in names]
        return [measured.by_element(name, call.expected, dtype) for name in names]

    def verdict(self, outputs: Tensors, call: Call) -> Verdict:
        verdict = super().verdict(outputs, call)
        for name in _large(outputs, call):
            experts = range(len(outputs[name]))
            worst = np.array([self._of_expert(name, e, outputs, call).max() for e in experts])
            verdict.ratios[name] = float(worst.max())
            if (wrong := np.flatnonzero(worst > 1)).size:
                which = among("expert", wrong, len(worst))
                verdict.problems.append(
                    f"{name} is wrong for {which}, by up to {worst.max():.3g} allowances"
                )
        return verdict

    def error_ratios(self, outputs: Tensors, call: Call) -> Tensors:
        ratios = dict(super().error_ratios(outputs, call))
        for name in _large(outputs, call):
            ratios[name] = np.empty(outputs[name].shape, np.float32)
            for expert, each in enumerate(ratios[name]):
                each[:] = self._of_expert(name, expert, outputs, call)
        return ratios

    def explain(self, outputs: Tensors, call: Call) -> Explanation:
        found = super().explain(outputs, call)
        wrong = {problem.split()[0] for problem in found.problems}
        found.unexplained += [name for name in _large(outputs, call) if name in wrong]
        return found

    def _of_expert(self, name: str, expert: int, outputs: Tensors, call: Call) -> np.ndarray:
        own = {key: call.expected[key][expert] for key in (name, f"allowance.{name}")}
        part = dataclasses.replace(call, expected={**call.expected, **own})
        return super().error_ratios({name: outputs[name][expert]}, part)[name]


def _large(outputs: Tensors, call: Call) -> list[str]:
    large = [name for name, x in outputs.items() if x.ndim == 3 and x.size > MOST_AT_ONCE]
    return [name for name in large if outputs[name].shape == np.shape(call.expected.get(name, ()))]
