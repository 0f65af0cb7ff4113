"""Why a backend's outputs differ from the reference's; see docs/check/explain.md."""

import dataclasses

import numpy as np

from lab import cases
from lab import expected as references
from lab.compare.judging import WRONG_LATER, Policy, judge, read_outputs
from lab.ops.module import inner_op
from lab.verdicts.findings import Cause, Explanation, Order, Tensors, loosened
from npu_runner.core import coverage
from npu_runner.ops.module import MODULE_OP
from npu_runner.store import Case, Store

_OF_ORDER = ("tie-order", "unsorted", "indices-unsorted")  # no fault in a module's choice
_SLACK = 6.0  # on an op's allowance: written out in 16 bits, it rounds every step
_FIRST = Cause("first-k", "it takes the first k, whatever they score", "take the best k")
_STATEFUL = Cause(
    "changes-between-calls",
    "it gives another result when it is called again on the same inputs",
    "look for a buffer that is kept and not reset, a race, or a write to an input",
)


def explain_outputs(
    case: Case | cases.Recipe,
    inputs: Tensors,
    outputs: Tensors,
    expected: Tensors | None = None,
    order: Order = "exact",
) -> Explanation:
    expected = expected or references.compute(case, inputs)
    verdict = judge(case, inputs, outputs, expected, order)
    found = cases.op_of(case).explain(verdict.outputs, cases.call_of(case, inputs, expected, order))
    if verdict.passed:
        notes = verdict.notes + [f"{cause.what}, which is allowed here" for cause in found.causes]
        notes += filter(None, [verdict.unjudged])
        if verdict.blind_to:
            notes.append(f"the case is blind to {', '.join(verdict.blind_to)}")
        return Explanation(notes=notes)
    found.problems = verdict.problems
    _name_blank_outputs(found, verdict.outputs)
    if WRONG_LATER in found.problems:
        found.causes.insert(0, _STATEFUL)
    if any(problem.startswith("it gave no ") for problem in found.problems):
        found.unexplained.append("missing results")
    return found


def _name_blank_outputs(found: Explanation, outputs: Tensors) -> None:
    """Outputs that are all 0. Beside one of those, an LSE may be all -inf."""
    wrong = {name: outputs[name] for name in found.unexplained if name in outputs}
    if zero := [name for name, x in wrong.items() if x.size and not x.any()]:
        blank = [name for name, x in wrong.items() if name in zero or (x == -np.inf).all()]
        verb = "are" if zero[1:] else "is"
        what = f"{', '.join(zero)} {verb} all 0: never written, or all masked"
        fix = "check that the kernel is launched and writes the buffer that is returned"
        found.causes.append(Cause("all-zero", what, fix))
        found.unexplained = [name for name in found.unexplained if name not in blank]


def explain(store: Store, case: Case, backend: str, policy: Policy | None = None) -> Explanation:
    """Explains a stored run. ValueError or StoreError if it has no outputs to explain."""
    policy, run = policy or Policy(), store.read_run(case.name, backend)
    if run is None:
        raise ValueError(f"case {case.name!r} has no run of {backend!r}")
    if reason := policy.stale_reason(case, run):
        raise ValueError(f"its run is stale: {reason}")
    if run.is_estimate:
        raise ValueError("its run is an estimate of time, and has no outputs")
    if run.status != "ok":
        raise ValueError(f"its run gave no outputs ({run.status}): {run.reason}")
    (outputs, edited), inputs = read_outputs(store, case, run), store.read_inputs(case)
    expected = policy.expected(store, case, inputs)
    found = explain_outputs(case, inputs, outputs, expected, policy.order(run))
    if case.op == MODULE_OP and found.problems:
        _explain_its_op(store, case, inputs, outputs, found)
    if edited and not found.problems:
        raise ValueError(f"{edited}; run it again")
    found.notes += [edited] if edited else []
    return found


def _explain_its_op(
    store: Store, case: Case, golden: Tensors, port: Tensors, found: Explanation
) -> None:
    """Adds the causes that an op of ours inside the module shows, as a case of that op.

    The golden run recorded the call.
    """
    calls = coverage.calls_of(store, str(case.source["recording"]))
    for call in map(calls.read_case, calls.case_names() if calls.root.is_dir() else ()):
        if call.source.get("module") != case.source["module"]:
            continue
        run = calls.read_run(call.name, next(iter(calls.run_names(call.name)), "recorded"))
        recorded, op = calls.read_outputs(call, run) if run else {}, cases.op_of(call)
        ours = inner_op.in_port(op, call.source, calls.read_inputs(call), recorded, golden, port)
        if ours is None:
            continue
        absent = {row.needs for name, row in op.signature.results.items() if name not in ours[1]}
        params = {name: x for name, x in call.params.items() if name not in absent}
        rounded = cases.from_tensors(call.name, call.op, ours[0], params)
        expected = references.compute(rounded, ours[0])
        inner = explain_outputs(rounded, *ours, expected, "any")
        if inner.problems and not inner.causes:
            wider = loosened(expected, _SLACK) | {"slack": np.array(_SLACK)}
            inner.causes = explain_outputs(rounded, *ours, wider, "any").causes
            inner.unexplained *= not inner.causes
            inner.causes = [dataclasses.replace(x, exact=False) for x in inner.causes]
        inner.causes = [cause for cause in inner.causes if cause.name not in _OF_ORDER]
        if inner.problems and inner_op.takes_the_first(ours[1].values()):
            inner.causes, inner.alternatives, inner.unexplained = [_FIRST], [], []
        if inner.causes:
            found.causes, found.alternatives = inner.causes, inner.alternatives
            found.evidence, found.unexplained = inner.evidence, inner.unexplained
        elif inner.problems:
            found.tried += inner.tried
            found.notes.append(
                f"its {call.op} gives another result, in none of that op's usual ways; look also "
                "at what the module does to the op's inputs"
            )
        found.where += [f"in its {call.op}: {place}" for place in inner.where]
