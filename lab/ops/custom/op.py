"""A user's op, as an op of the lab. Each case says what its arguments and results are."""

import dataclasses

import numpy as np

from lab.ops.custom import format_2
from lab.ops.op import Op, Shapes
from lab.verdicts import measured
from lab.verdicts.findings import Tensors
from lab.verdicts.judges import Call, Numbers
from lab.verdicts.verdict import Verdict
from npu_runner.core.signature import Arguments, Signature, tensor
from npu_runner.ops.custom import BLIND_TO, CUSTOM, MEASURED
from npu_runner.ops.custom import case as custom


def _stored_results(**stored: object) -> dict[str, np.ndarray]:
    return measured.as_expected(stored if MEASURED in stored else format_2.upgraded(stored))


@dataclasses.dataclass(frozen=True)
class Custom(Op):
    takes_tolerances = True

    def of_case(self, params: Arguments, tensors: Arguments) -> Op:
        inputs = [tensor(name, "", "float") for name in params[custom.ARGUMENTS] if name in tensors]
        kept = [tensor(name, "", "float", role="hint") for name in tensors if "." in name]
        results = [tensor(name, "", "float") for name in custom.outputs(params)]
        return dataclasses.replace(self, signature=Signature(self.name, inputs, kept, results))

    def shapes(self, stored: Arguments) -> Shapes:
        return {name: stored[custom.EXPECTED + name].shape for name in custom.outputs(stored)}

    def asked_for(self, arguments: Arguments) -> list[str]:
        return list(custom.outputs(arguments))

    def verdict(self, outputs: Tensors, call: Call) -> Verdict:
        verdict = super().verdict(outputs, call)
        if MEASURED not in call.arguments and custom.RTOL not in call.expected:
            format_2.qualify(verdict, outputs, call.arguments)
        verdict.blind_to += map(str, call.arguments.get(BLIND_TO, []) * verdict.passed)
        return verdict

    def work(self, arguments: Arguments, grad: bool) -> tuple[None, float]:
        written = sum(
            arguments[custom.EXPECTED + name].size * np.dtype(dtype).itemsize
            for name, dtype in custom.outputs(arguments).items()
        )
        given = custom.arguments(arguments, arguments).values()
        return None, written + sum(getattr(x, "nbytes", 0) for x in given)

    def shown(self, params: Arguments) -> Arguments:
        kept = [key for key in params if "." not in key or key in (custom.RTOL, custom.ATOL)]
        return {key.removeprefix("op."): params[key] for key in kept}


OP = Custom(CUSTOM, _stored_results, judge=Numbers(as_stored=True))
