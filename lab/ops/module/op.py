"""A module's call, as an op of the lab. Its case holds the golden values, and no code."""

import dataclasses

import numpy as np

from lab.ops.module.verdict import Judge
from lab.ops.op import Op, Shapes
from lab.verdicts import patterns
from lab.verdicts.findings import Explanation, Tensors
from lab.verdicts.judges import Call, Numbers
from lab.verdicts.verdict import Verdict
from npu_runner.core.signature import Arguments, Signature, tensor
from npu_runner.ops.module import MODULE
from npu_runner.signoff.cases import EXPECTED


def _stored_values(**stored: object) -> dict[str, np.ndarray]:
    kept = ((key, x) for key, x in stored.items() if key.startswith(EXPECTED))
    return {key.removeprefix(EXPECTED): np.asarray(x) for key, x in kept}


class _Judge(Numbers):
    def verdict(self, outputs: Tensors, call: Call) -> Verdict:
        return Judge(call.arguments, outputs).verdict()

    def error_ratios(self, outputs: Tensors, call: Call) -> Tensors:
        judged = Judge(call.arguments, outputs).numbers()
        return {x.name: x.ratios(got) for x, got in judged if x.name in call.signature.results}

    def explain(self, outputs: Tensors, call: Call) -> Explanation:
        judge = Judge(call.arguments, outputs)
        found, judged = Explanation(judge.verdict().problems), list(judge.numbers())
        patterns.explain(found, {x.name: got for x, got in judged}, [x for x, _ in judged])
        return found


@dataclasses.dataclass(frozen=True)
class ModuleCall(Op):
    def of_case(self, params: Arguments, tensors: Arguments) -> Op:
        kept = [tensor(name, "", "float") for name in tensors if name.startswith(EXPECTED)]
        results = [tensor(row.name.removeprefix(EXPECTED), "", "float") for row in kept]
        results.sort(key=lambda row: "(" in row.name)
        return dataclasses.replace(self, signature=Signature(self.name, kept, (), results))

    def shapes(self, stored: Arguments) -> Shapes:
        return {name: x.shape for name, x in self.reference(**stored).items()}

    def asked_for(self, arguments: Arguments) -> list[str]:
        return []  # a port need not have every value; the verdict says which it must

    def work(self, arguments: Arguments, grad: bool) -> tuple[None, float]:
        return None, 0.0

    def shown(self, params: Arguments) -> Arguments:
        return {}


OP = ModuleCall(MODULE, _stored_values, judge=_Judge(as_stored=True))
