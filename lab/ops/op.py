"""What the lab must know of an op to store, run and compare its cases."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lab.verdicts.verdict import Verdict

type Arguments = Mapping[str, Any]  # the library function's, by name
type Tensors = Mapping[str, np.ndarray]
type Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Op:
    function: str  # of pallas_fa
    inputs: Sequence[str]  # the tensors that every case has; the first gives it its dtype
    outputs: Sequence[str]  # the function's results in order, then the gradients
    # (parameters, tensors) -> each cotangent's shape; ValueError if the library would refuse them.
    # A tensor may not be drawn yet, and then has only a shape and a dtype.
    check: Callable[[Arguments, Arguments], Shapes]
    # (arguments, stored inputs, rows to sample) -> the reference's result
    expect: Callable[[Arguments, Tensors, int | None], dict[str, np.ndarray]]
    # (outputs, arguments, stored inputs, the reference's result, whether ties must be in order)
    judge: Callable[[Tensors, Arguments, Tensors, Tensors, bool], Verdict]
    # (parameters, stored inputs) -> the outputs that a run must hold, and those that it should
    required_outputs: Callable[[Arguments, Tensors], tuple[list[str], list[str]]]
    # (arguments, with gradients) -> the least FLOPs and bytes of one call
    work: Callable[[Arguments, bool], tuple[float | None, float]]
    optional_inputs: Sequence[str] = ()
    defaults: Arguments = dataclasses.field(default_factory=dict)  # where the function has none
    most_interpreted: int = 2**16  # input elements; a larger case is interpreted only if asked

    @property
    def tensors(self) -> tuple[str, ...]:
        return (*self.inputs, *self.optional_inputs)


def refuse_unknown(kind: str, given: Iterable[str], known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"{unknown[0]!r} is not a {kind}; use {', '.join(known)}")
