"""A user's op, as an op of the lab. Each case says what its arguments and results are."""

import dataclasses

import numpy as np

from lab.ops import elementwise
from lab.ops.op import Arguments, Op, Shapes, Tensors
from lab.verdicts.verdict import Verdict
from npu_runner.core import custom
from npu_runner.core.signature import Option, Signature
from npu_runner.ops.custom import CUSTOM


def _check(params: Arguments, tensors: Arguments) -> Shapes:
    return {name: tensors[custom.EXPECTED + name].shape for name in custom.outputs(params)}


def _reference(given: Arguments, sample_rows: int | None) -> dict[str, np.ndarray]:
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


def _work(given: Arguments, grad: bool) -> tuple[None, float]:
    written = sum(
        given[custom.EXPECTED + name].size * np.dtype(dtype).itemsize
        for name, dtype in custom.outputs(given).items()
    )
    return None, written + sum(x.nbytes for x in _tensors(given).values())


def _of_case(params: Arguments, tensors: Arguments) -> Op:
    own = [name for name in params[custom.ARGUMENTS] if name in tensors]
    rows = [Option(name, "float", "", role="input") for name in own]
    rows += [Option(name, "float", "", role="hint") for name in tensors if name not in own]
    signature = Signature(
        CUSTOM.name, (), rows, [Option(name, "float", "") for name in custom.outputs(params)]
    )
    return dataclasses.replace(OP, signature=signature)


OP = Op(
    function="",
    signature=CUSTOM,
    of_case=_of_case,
    check=_check,
    reference=_reference,
    judge=_judge,
    takes_tolerances=True,
    explain=lambda got, given, expected, _: elementwise.explain(got, expected, _dtypes(got, given)),
    error_maps=lambda got, given, expected, _: elementwise.maps(got, expected, _dtypes(got, given)),
    required_outputs=lambda given: (list(custom.outputs(given)), []),
    work=_work,
    shown_params=lambda params: {
        key.removeprefix("op."): x
        for key, x in params.items()
        if "." not in key or key in (custom.RTOL, custom.ATOL)
    },
)
