"""One record an op. What else the lab needs to know of it follows from its signature."""

import dataclasses
import functools
import inspect
import math
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from lab import faults as listing
from lab.faults import Fault, Faults
from lab.ops import shrinkers
from lab.verdicts.findings import ErrorMap, Explanation, Order, Tensors
from lab.verdicts.judges import Call, Numbers, Reference, Selection, in_float64
from lab.verdicts.verdict import SURE_TO_SHOW, Verdict
from npu_runner.core.signature import Arguments, Signature
from npu_runner.store import Run

type Shapes = dict[str, tuple[int, ...]]

BLIND = "blind."  # a stored reference holds this and the name of each fault that could pass


@dataclasses.dataclass(frozen=True)
class Op:
    """An op for which a derived method is wrong, as one with layouts, is a subclass.

    `arguments` are the reference's: the library's, and the cotangent of a result R as dR. `stored`
    are a case's parameters and tensors, where a tensor that is not drawn yet has no values.
    """

    signature: Signature
    reference: Reference
    # Sizes of axes, and arguments; see `recipe.drawn`. The first gives the command its defaults.
    samples: Mapping[str, Arguments] = dataclasses.field(default_factory=dict)
    function: str = ""  # MODULE:FUNCTION, if it is not pallas_fa's of the op's name
    judge: Numbers | Selection = dataclasses.field(default_factory=Numbers)
    faults: Faults | None = None  # its own; the judge tries those that any op can have

    aliases: ClassVar[Mapping[str, str]] = {}  # names that users' files give its tensors -> ours
    # Settings of its samples that only say how tensors are drawn, with the help of their flags
    switches: ClassVar[Mapping[str, str]] = {}
    untraced: ClassVar[tuple[str, ...]] = ()  # tensors whose values the library checks
    most_interpreted: ClassVar[int] = 2**16  # a case with more elements is interpreted on request
    most_for_pairs: ClassVar[int] = 2**23  # elements of the arguments, for pairs of faults
    takes_tolerances: ClassVar[bool] = False  # whether op.rtol and op.atol in `expected` count

    @property
    def name(self) -> str:
        return self.signature.name

    @property
    def inputs(self) -> tuple[str, ...]:
        """The tensors that every case has. The first gives the case its dtype."""
        return tuple(x for x in self.signature.names("input") if x in self.signature.tensors)

    @property
    def outputs(self) -> tuple[str, ...]:
        """The function's results in order, then the gradients."""
        return (*self.signature.results, *(f"d{name}" for name in self.signature.differentiable))

    def of_case(self, params: Arguments, tensors: Arguments) -> "Op":
        """The record for one case. Only a user's op has a signature for each."""
        return self

    def library(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(self.function or f"pallas_fa:{self.name}")

    def keywords(self, stored: Arguments) -> dict[str, Any]:
        """The library's arguments, by name."""
        given = self.signature.keywords({**dict.fromkeys(self.signature.positional), **stored})
        return {key: x for key, x in given.items() if key not in self.signature.names("cotangent")}

    def arguments(self, stored: Arguments) -> dict[str, Any]:
        cotangents = self.signature.cotangents.items()
        return self.keywords(stored) | {f"d{r}": stored[x] for r, x in cotangents if x in stored}

    def shapes(self, stored: Arguments) -> Shapes:
        """Those of the results. ValueError if the signature or the library refuses the call."""
        import jax  # only now: comparing must not load it

        sizes, given = self.signature.check(stored), self.keywords(stored)
        arrays = {key: x for key, x in given.items() if hasattr(x, "shape")}
        # Traced, so that no device is opened: a backend's process will need it.
        jax.eval_shape(
            lambda traced: self.library()(**given | traced, backend="xla", interpret=False),
            {
                key: jax.ShapeDtypeStruct(x.shape, x.dtype)
                for key, x in arrays.items()
                if key not in self.untraced
            },
        )
        return {name: self.signature.shape(name, sizes) for name in self.signature.results}

    def asked_for(self, arguments: Arguments) -> list[str]:
        """The outputs without which a run is no pass."""
        signature, given = self.signature, {n for n, x in arguments.items() if x is not None}
        asked = [n for n, x in signature.results.items() if not x.needs or arguments.get(x.needs)]
        if any(f"d{name}" in given for name in signature.cotangents):
            asked += [f"d{name}" for name in signature.differentiable if name in given]
        return asked

    def expect(self, arguments: Arguments, sample_rows: int | None) -> dict[str, np.ndarray]:
        """What a verdict needs of the reference. It is computed once a case, and stored."""
        call = Call(self.signature, arguments, expected := self._results(arguments))
        shows = functools.partial(self._shows, call)
        blind = listing.blind_to(self._listed(arguments), arguments, shows)
        return expected | {BLIND + name: np.ones(1, bool) for name in blind}

    def call(
        self, arguments: Arguments, expected: Tensors | None = None, order: Order = "sorted"
    ) -> Call:
        """A case as the methods below take it. `expected` is from `expect`."""
        expected = self.expect(arguments, None) if expected is None else expected
        return Call(self.signature, arguments, expected, order)

    def verdict(self, outputs: Tensors, call: Call) -> Verdict:
        verdict = self.judge.verdict(outputs, call)
        if verdict.passed:
            verdict.blind_to += sorted(
                x[len(BLIND) :] for x in call.expected if x.startswith(BLIND)
            )
        return verdict

    def explain(self, outputs: Tensors, call: Call) -> Explanation:
        """A listed fault that fits replaces the causes that the judge found by itself."""
        found = self.judge.explain(outputs, call)
        ratios = self.judge.error_ratios(outputs, call) if self.faults else {}
        if not (wrong := [name for name, each in ratios.items() if (each > 1).any()]):
            return found
        # The gradients decide only if the results are right: a changed input has other gradients.
        names = [name for name in ratios if name in self.signature.results]
        names = names if {*names} & {*wrong} else list(ratios)
        own = Explanation(notes=found.notes, where=found.where)
        with np.errstate(all="ignore"):
            self._search({name: outputs[name] for name in names}, ratios, call, own)
        found.tried += own.tried
        if own.causes:
            found.causes, found.alternatives = own.causes, own.alternatives
            found.evidence = own.evidence
            found.unexplained = [name for name in found.unexplained if name not in ratios]
            if others := ", ".join(name for name in wrong if name not in names):
                found.notes.append(f"{others} could not be checked under this cause")
        elif found.unexplained and not self._tries_pairs(call):
            found.notes.append(listing.TOO_LARGE_FOR_PAIRS)
        return found

    def sharpen(self, arguments: Arguments, rng: np.random.Generator) -> Tensors:
        """Tensors on which every standard fault shows. The inputs are zeros, and may be filled."""
        return {}

    @property
    def has_sharp_values(self) -> bool:
        return type(self).sharpen is not Op.sharpen

    def error_maps(self, outputs: Tensors, call: Call, passed: bool) -> list[ErrorMap]:
        """Each output's last axis against all its others, with the longer side across."""
        maps = []
        for name, ratios in self.judge.error_ratios(outputs, call).items():
            axes = (self.signature.of(call.arguments).row(name).axes or "").split()
            *rows, column = [self.signature.axes.get(axis, "") for axis in axes] or [""]
            row, column = " × ".join(filter(None, rows)) or "row", column or "column"
            if ratios.size:
                matrix = ratios.reshape(-1, ratios.shape[-1] if ratios.ndim else 1)
                if len(matrix) > matrix.shape[1]:
                    matrix, row, column = matrix.T, column, row
                maps.append(ErrorMap(name, matrix, row, column))
        return maps

    def honest_rows(self, arguments: Arguments) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each honest way to round: some rows of the first output, and the exact ones."""
        return []

    def shrinkers(self) -> Sequence[shrinkers.Shrinker]:
        return shrinkers.of(self.signature)

    def work(self, arguments: Arguments, grad: bool) -> tuple[float | None, float]:
        """The least FLOPs and bytes of one call."""
        sizes, own = self.signature.sizes(arguments), arguments[self.inputs[0]].dtype
        traffic = sum(getattr(x, "nbytes", 0) for x in arguments.values())
        for name, row in self.signature.results.items():
            dtype = own if row.kind in ("input", "float") else np.dtype(row.kind)
            traffic += math.prod(self.signature.shape(name, sizes)) * dtype.itemsize
        return None, traffic * (2 if grad else 1)

    def shown(self, params: Arguments) -> Arguments:
        """The parameters that are worth a word in a line about the case."""
        return {key: params[key] for key in self.signature.in_use(params)}

    def from_files(self, tensors: Tensors) -> Tensors:
        """A user's inputs, and any outputs beside them, in our shapes."""
        return tensors

    def from_vendor(self, run: Run, outputs: Tensors) -> Tensors:
        """Outputs that were computed elsewhere, in our conventions."""
        return outputs

    def from_dump(self, stored: Arguments, values: np.ndarray) -> tuple[Arguments, Tensors] | None:
        """The call that a vendor's text dump answers, and its outputs; None if it fits none."""
        return None

    # The steps of `expect` and `explain`. An op whose reference is slow tries a few rows first.

    def _results(self, arguments: Arguments) -> dict[str, np.ndarray]:
        return self.judge.expect(self.signature, self.reference, arguments)

    def _listed(self, arguments: Arguments) -> list[Fault]:
        return list(self.faults(arguments)) if self.faults else []

    def _planted(self, faulty: Arguments) -> Tensors:
        """The results in float64, with gradients only if the reference has its own."""
        takes = inspect.signature(self.reference).parameters
        unused = {f"d{name}" for name in self.signature.cotangents} - takes.keys()
        return self.reference(**in_float64({n: x for n, x in faulty.items() if n not in unused}))

    def _shows(self, call: Call, faulty: Arguments) -> bool:
        """Whether a kernel that is right for the `faulty` arguments is sure to fail."""
        results, own = self._planted(faulty), call.arguments[self.inputs[0]].dtype
        dtypes = {"input": own, "float": own}
        kinds = {name: self.signature.row(name).kind for name in self.asked_for(call.arguments)}
        outputs = {n: results[n].astype(dtypes.get(x, x)) for n, x in kinds.items() if n in results}
        return self._is_sure_to_fail(outputs, call)

    def _is_sure_to_fail(self, outputs: Tensors, call: Call) -> bool:
        ratios = self.judge.error_ratios(outputs, call)
        return any((x > SURE_TO_SHOW).any() for x in ratios.values())

    def _tries_pairs(self, call: Call) -> bool:
        return sum(map(np.size, call.arguments.values())) <= self.most_for_pairs

    def _search(self, outputs: Tensors, ratios: Tensors, call: Call, found: Explanation) -> None:
        """Adds the faults under which `outputs` are right. `ratios` are of all outputs."""

        def errors(faulty: Arguments) -> dict[str, float]:
            return self._errors(outputs, call, self._planted(faulty))

        given = call.arguments
        listing.explain(self._listed(given), given, errors, found, self._tries_pairs(call))

    def _errors(self, outputs: Tensors, call: Call, results: Tensors) -> dict[str, float]:
        """Each output's worst error over its allowance, if `results` were right."""
        if any(results[n].shape != x.shape for n, x in outputs.items() if n in results):
            return dict.fromkeys(outputs, np.inf)
        ratios = self.judge.error_ratios(outputs, call.supposing(results, outputs))
        return {name: float(x.max(initial=0.0)) for name, x in ratios.items()}


def without_head_axis(tensors: Tensors) -> Tensors:
    """Ascend's ops and FlashMLA give `indices` an axis for their one key head."""
    q, indices = (np.shape(tensors.get(name, ())) for name in ("q", "indices"))
    has_it = len(q) == len(indices) > 2 and indices[-2] == 1
    return {**tensors, "indices": tensors["indices"][..., 0, :]} if has_it else tensors


def refuse_unknown(kind: str, given: Iterable[str], known: Sequence[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        raise ValueError(f"{unknown[0]!r} is not a {kind}; use {', '.join(known)}")
