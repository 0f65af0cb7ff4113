"""From a stored run to a verdict: which outputs count, and by which rule."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from lab import backends, cases, expected
from lab.backends import user_files
from lab.ops import OPS
from lab.ops.recipe import OPTIONAL
from lab.verdicts.findings import Order, Tensors
from lab.verdicts.verdict import Verdict
from npu_runner.core import tensors
from npu_runner.ops.custom import ATEN_OP, CUSTOM_OP
from npu_runner.ops.custom import case as custom
from npu_runner.ops.module import MODULE_OP
from npu_runner.store import LAST_CALL, OUTPUTS_FILE, UNORDERED, Case, Run, Store, StoreError

WRONG_LATER = "the first call is right, and the last timed call is not"


@dataclasses.dataclass(frozen=True)
class Policy:
    """What the user asked of a comparison."""

    unordered: bool = False  # a choice is a set, unless its backend promises an order
    strict: bool = False  # a blind or sampled pass fails, and so does a case that nothing judged
    # For each `_family`, the backends that must have run all its cases
    required: Mapping[str, set[str]] = dataclasses.field(default_factory=dict)
    files: Mapping[str, Path] = dataclasses.field(default_factory=dict)  # of users' functions
    current: bool = True  # a run is stale once the files of its function are edited
    tolerances: Mapping[str, float] = dataclasses.field(default_factory=dict)  # op.rtol, op.atol

    @classmethod
    def of(
        cls,
        store: Store,
        typed: Sequence[str] | None,
        unordered: bool = False,
        strict: bool = False,
    ) -> "Policy":
        """`typed` are the backends as `--backends` gave them."""
        paths = {name: Path(name.rpartition(":")[0]).expanduser() for name in typed or ()}
        files = {backends.stored_name(name): x for name, x in paths.items() if x.is_file()}
        required: dict[str, set[str]] = {}
        for name in store.case_names() if strict and typed is None else ():
            with contextlib.suppress(StoreError):  # a damaged case gets a row of its own
                family = _family(store.read_case(name))
                required.setdefault(family, set()).update(store.run_names(name))
        return cls(unordered, strict, required, files)

    def required_of(self, case: Case) -> set[str]:
        return self.required.get(_family(case), set())

    def within(
        self, rtol: float | None, atol: float | None, store: Store, names: Sequence[str]
    ) -> "Policy":
        """With these in place of each allowance; ValueError if a case has a rule of its own."""
        if rtol is None and atol is None:
            return self
        for case in map(store.read_case, names):
            if not OPS[case.op].takes_tolerances:
                raise ValueError(
                    f"--rtol and --atol do not apply to {case.name!r}, since {case.op} has a rule "
                    "of its own; give one case as STORE/CASE"
                )
        return dataclasses.replace(self, tolerances=custom.tolerances(rtol, atol))

    def expected(self, store: Store, case: Case, inputs: Tensors) -> Tensors:
        given = {key: np.array(value) for key, value in self.tolerances.items()}
        return expected.load(store, case, inputs) | given

    def stale_reason(self, case: Case, run: Run) -> str | None:
        if self.current and (files := user_files.edited_reference(case)):
            return f"{', '.join(files)} changed after this case was added; add it with --replace"
        if self.current and (edited := backends.edited_files(run, self.files.get(run.backend))):
            return f"{', '.join(edited)} changed after this run; run it again"
        return run.stale_reason(case)

    def order(self, run: Run) -> Order:
        if (entry := backends.BACKENDS.get(run.backend)) and entry.ordered_ties:
            return "exact"
        return "any" if self.unordered or run.details.get(UNORDERED) is True else "sorted"


def _family(case: Case) -> str:
    """A user's op has backends of its own, as a golden run has, so its cases are apart."""
    if case.op == MODULE_OP:
        return MODULE_OP
    is_users = case.op == CUSTOM_OP and ATEN_OP not in case.params
    return str(case.source.get("reference")) if is_users else ""


def judge(
    case: Case | cases.Recipe,
    inputs: Tensors,
    outputs: Tensors,
    wanted: Tensors,
    order: Order = "sorted",
) -> Verdict:
    """Our rule on the first call and the last: the worse one's verdict.

    `wanted` is from `lab.expected`.
    """
    op, call = cases.op_of(case), cases.call_of(case, inputs, wanted, order)
    judged = {name: x for name, x in outputs.items() if not name.startswith(LAST_CALL)}
    later = {name.removeprefix(LAST_CALL): x for name, x in outputs.items() if name not in judged}
    verdict = op.verdict(judged, call)
    if later and verdict.passed:
        last = op.verdict(judged | later, call)
        if last.problems:
            last.problems.insert(0, WRONG_LATER)
        if last.problems or _worst(last) > _worst(verdict):
            verdict, judged = last, judged | later
    spared = optional_left_out(case, outputs)
    if missing := [
        name for name in op.asked_for(call.arguments) if name not in (*outputs, *spared)
    ]:
        verdict.problems.append(f"it gave no {', '.join(missing)}")
    verdict.notes += [f"it gave no {name}, which this case does not require" for name in spared]
    return dataclasses.replace(verdict, outputs=judged)


def optional_left_out(case: Case | cases.Recipe, outputs: Tensors) -> list[str]:
    """Results that a hint asks for by default, and that this run lacks."""
    signature, optional = OPS[case.op].signature, case.source.get(OPTIONAL, ())
    given = [name for name in signature.names("hint") if case.params.get(name)]
    hinted = [name for name, row in signature.results.items() if row.needs in given]
    return [name for name in hinted if name in optional and name not in outputs]


def _worst(verdict: Verdict) -> float:
    return max(verdict.ratios.values(), default=0.0)


def read_outputs(store: Store, case: Case, run: Run) -> tuple[dict[str, np.ndarray], str | None]:
    """A run's tensors, and a complaint if their file was edited after the run."""
    try:
        return store.read_outputs(case, run), None
    except StoreError as error:
        if run.stale_reason(case):
            raise
        try:
            with open(store.run_dir(case.name, run.backend) / OUTPUTS_FILE, "rb") as file:
                return tensors.read(file)[0], f"{OUTPUTS_FILE} was changed after the run"
        except (OSError, ValueError):
            raise error from None
