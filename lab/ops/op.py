"""What the lab must know of an op to store, run, judge, explain and shrink its cases."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from lab.verdicts.findings import ErrorMap, Explanation
from lab.verdicts.verdict import Verdict
from npu_runner.core.signature import Arguments, Signature
from npu_runner.store import Run

if TYPE_CHECKING:
    from lab.cases import Recipe
    from lab.intake.records import Record

type Tensors = Mapping[str, np.ndarray]
type Shapes = dict[str, tuple[int, ...]]
type Cut = Callable[[Arguments], Iterator[Arguments]]


@dataclasses.dataclass(frozen=True)
class CaseList:
    """How a row of a CSV or JSON Lines file describes a case."""

    columns: tuple[str, ...]  # any one of them marks a CSV's header
    names: tuple[str, ...]  # the columns that may hold the case's name
    parse: "Callable[[Record, str, int], Recipe]"  # (row, the file's name, seed)


@dataclasses.dataclass(frozen=True)
class Op:
    """`arguments` below are the reference's, cotangents included; `expected` is its result."""

    function: str  # of pallas_fa, or MODULE:FUNCTION of one that is called like those
    signature: Signature  # its arguments and results
    # (parameters, tensors) -> the shapes of the outputs and cotangents; ValueError if the library
    # would refuse the call. A tensor may not be drawn yet, and then has only a shape and a dtype.
    check: Callable[[Arguments, Arguments], Shapes]
    # (arguments, rows to sample) -> expected
    reference: Callable[[Arguments, int | None], dict[str, np.ndarray]]
    # (outputs, arguments, expected, whether ties must be in order)
    judge: Callable[[Tensors, Arguments, Tensors, bool], Verdict]
    # arguments -> the outputs that a run must hold, and those that it should
    required_outputs: Callable[[Arguments], tuple[list[str], list[str]]]
    # (arguments, with gradients) -> the least FLOPs and bytes of one call
    work: Callable[[Arguments, bool], tuple[float | None, float]]
    # As `judge`, for a backend that promises no order at all among the indices that it chooses
    judge_unordered: Callable[[Tensors, Arguments, Tensors, bool], Verdict] | None = None
    # (parameters and tensors) -> new tensors on which every standard fault shows. The inputs
    # come as zeros, and may be filled in place.
    sharpen: Callable[[Arguments, np.random.Generator], Tensors] | None = None
    # As `judge`: the faults under which the reference gives these outputs
    explain: Callable[[Tensors, Arguments, Tensors, bool], Explanation] | None = None
    # (outputs, arguments, expected, whether they passed) -> where the errors lie
    error_maps: Callable[[Tensors, Arguments, Tensors, bool], list[ErrorMap]] = lambda *_: []
    # arguments -> for each honest way to round, some rows of the first output, and the exact ones
    honest_rows: Callable[[Arguments], list[tuple[np.ndarray, np.ndarray]]] = lambda arguments: []
    cuts: Sequence[Cut] = ()  # each yields smaller versions of a case's tensors and parameters
    # parameters -> those worth showing in a line about the case
    shown_params: Callable[[Arguments], Arguments] = dict
    # the outputs that came with a user's tensors -> the parameters that no flag need give
    implied_params: Callable[[Tensors], Arguments] = lambda outputs: {}
    # (arguments, the values of a vendor's text dump) -> the call that they answer, and its outputs
    read_dump: Callable[[Arguments, np.ndarray], tuple[Arguments, Tensors] | None] = lambda *_: None
    # (a run that was computed elsewhere, its outputs) -> those outputs in our conventions
    from_vendor: Callable[[Run, Tensors], Tensors] = lambda run, outputs: outputs
    # (parameters, tensors) -> this op with the case's own signature, where each case has one
    of_case: "Callable[[Arguments, Arguments], Op] | None" = None
    takes_tolerances: bool = False  # whether `judge` honours op.rtol and op.atol in `expected`
    case_list: CaseList | None = None
    # Other names that users' files give its tensors -> ours
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # A cotangent's name in the store -> the reference's keyword for it, where the two differ
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    most_interpreted: int = 2**16  # input elements; a larger case is interpreted only if asked

    @property
    def tensors(self) -> tuple[str, ...]:
        return self.signature.tensors

    @property
    def inputs(self) -> tuple[str, ...]:
        """The tensors that every case has. The first gives the case its dtype."""
        return tuple(name for name in self.signature.names("input") if name in self.tensors)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The function's results in order, then the gradients."""
        return (*self.signature.results, *(f"d{name}" for name in self.signature.differentiable))

    def has_case_dtype(self, name: str) -> bool:
        """Whether this input or output has the first input's dtype."""
        rows = self.signature.options
        like = self.signature.cotangents.get(name) or name  # a result has its cotangent's dtype
        row = rows.get(like) or rows.get(like.removeprefix("d"))
        return row is not None and row.kind == "input"


def refuse_unknown(kind: str, given: Iterable[str], known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"{unknown[0]!r} is not a {kind}; use {', '.join(known)}")


def portions(count: int) -> Iterator[range]:
    """Runs of `range(count)` to keep, shortest first: what is left when either end is cut off."""
    cut = count // 2
    while cut:
        yield range(count - cut)
        yield range(cut, count)
        cut //= 2
