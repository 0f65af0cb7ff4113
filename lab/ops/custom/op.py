"""A user's op, as an op of the lab. Each case says what its arguments and results are."""

import dataclasses

import numpy as np

from lab.ops import elementwise
from lab.ops.op import Op, Shapes
from lab.verdicts.findings import Explanation, Order, Tensors
from lab.verdicts.verdict import Verdict
from npu_runner.core import custom
from npu_runner.core.signature import Arguments, Signature, tensor
from npu_runner.ops.custom import CUSTOM


def _reference(**given: np.ndarray) -> dict[str, np.ndarray]:
    expected = {key: np.array(given[key]) for key in (custom.RTOL, custom.ATOL) if key in given}
    for name in custom.outputs(given):
        wanted = given[custom.EXPECTED + name]
        allowance = np.zeros(()) if custom.RTOL in given else given[custom.ALLOWANCE + name]
        expected |= {name: wanted, f"allowance.{name}": np.broadcast_to(allowance, wanted.shape)}
    return expected


def _dtypes(outputs: Tensors, given: Arguments) -> dict[str, str]:
    """The dtype whose ulp each output is allowed.

    A result that is narrower than the case is a fault, except in the two ways of quantised ops:
    into FP8, and from 8-bit integers into 16 bits.
    """
    inputs = _tensors(given).values()
    dequantises = any(x.dtype.kind in "iu" and x.itemsize == 1 for x in inputs)
    dtypes = custom.outputs(given)
    for name in dtypes.keys() & outputs.keys():
        got, size = outputs[name], np.dtype(dtypes[name]).itemsize
        is_narrower = "float" in got.dtype.name and got.itemsize < size
        if is_narrower and (got.itemsize == 1 or dequantises):
            dtypes[name] = got.dtype.name
    return dtypes


def _tensors(given: Arguments) -> Tensors:
    return {n: x for n, x in custom.arguments(given, given).items() if isinstance(x, np.ndarray)}


def _judge(outputs: Tensors, given: Arguments, expected: Tensors, ordered_ties: bool) -> Verdict:
    verdict = elementwise.judge(outputs, expected, _dtypes(outputs, given))
    if verdict.passed and custom.RTOL not in expected:
        verdict.notes += map(unseen_note, given.get(custom.UNSEEN, ()))
    if extra := [name for name in outputs if name not in expected]:
        verdict.notes.append(f"{', '.join(extra)} was not judged: the reference has no such result")
    return verdict


def unseen_note(constant: str) -> str:
    return f"on these inputs, a kernel with 10 times this {constant} could pass too"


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

    def verdict(
        self, outputs: Tensors, arguments: Arguments, expected: Tensors, order: Order
    ) -> Verdict:
        return _judge(outputs, arguments, expected, False)

    def explain(
        self, outputs: Tensors, arguments: Arguments, expected: Tensors, order: Order
    ) -> Explanation:
        return elementwise.explain(outputs, expected, _dtypes(outputs, arguments))

    def error_ratios(self, outputs: Tensors, arguments: Arguments, expected: Tensors) -> Tensors:
        maps = elementwise.maps(outputs, expected, _dtypes(outputs, arguments))
        return {each.tensor: each.ratios for each in maps}

    def work(self, arguments: Arguments, grad: bool) -> tuple[None, float]:
        written = sum(
            arguments[custom.EXPECTED + name].size * np.dtype(dtype).itemsize
            for name, dtype in custom.outputs(arguments).items()
        )
        return None, written + sum(x.nbytes for x in _tensors(arguments).values())

    def shown(self, params: Arguments) -> Arguments:
        kept = [key for key in params if "." not in key or key in (custom.RTOL, custom.ATOL)]
        return {key.removeprefix("op."): params[key] for key in kept}


OP = Custom(CUSTOM, _reference)
