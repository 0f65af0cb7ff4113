"""Why a backend's outputs differ from the reference's; see docs/explain.md."""

import numpy as np

from lab import cases
from lab import expected as references
from lab.compare.judging import WRONG_LATER, Policy, judge_calls, read_outputs
from lab.verdicts.findings import Cause, Explanation, Order, Tensors
from npu_runner.core import coverage
from npu_runner.ops.module import MODULE_OP
from npu_runner.signoff.cases import EXPECTED, is_float
from npu_runner.store import Case, Store

_OF_ORDER = ("tie-order", "unsorted", "indices-unsorted")  # no fault in a module's choice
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
    verdict, outputs = judge_calls(case, inputs, outputs, expected, order)
    found = cases.op_of(case).explain(outputs, cases.arguments_of(case, inputs), expected, order)
    if verdict.passed:
        notes = verdict.notes + [f"{cause.what}, which is allowed here" for cause in found.causes]
        notes += filter(None, [verdict.unjudged])
        if verdict.blind_to:
            notes.append(f"the case is blind to {', '.join(verdict.blind_to)}")
        return Explanation(notes=notes)
    found.problems = verdict.problems
    _name_blank_outputs(found, outputs)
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
        what = (
            f"{', '.join(zero)} {'are' if zero[1:] else 'is'} all 0: never written, or all masked"
        )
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
    """Adds the causes that the module's attention or router shows, as a case of that op.

    The golden run recorded the call. A slot that held its result then holds the port's now.
    """
    calls = coverage.calls_of(store, str(case.source["recording"]))
    slots = {x: golden[EXPECTED + x] for x in port if EXPECTED + x in golden}
    slots = {slot: x for slot, x in slots.items() if x.shape == port[slot].shape}

    def in_port(tensors: Tensors) -> dict[str, np.ndarray]:
        return {
            name: port[slot].reshape(x.shape)
            for name, x in tensors.items()
            for slot, wanted in slots.items()
            if x.size == wanted.size and x.size and (x.ravel() == wanted.ravel()).all()
        }

    for call in map(calls.read_case, calls.case_names() if calls.root.is_dir() else ()):
        if call.source.get("module") != case.source["module"]:
            continue
        run = calls.read_run(call.name, next(iter(calls.run_names(call.name)), "recorded"))
        recorded, op = calls.read_outputs(call, run) if run else {}, cases.op_of(call)
        if op.outputs[0] not in (got := in_port(recorded)):
            continue
        inputs = calls.read_inputs(call)
        own = in_port({name: inputs[name] for name in op.inputs[:1]})  # such as a router's logits
        dtype = next(iter((own or {"": got[op.outputs[0]]}).values())).dtype
        for name in inputs.keys() & op.signature.options.keys():
            if op.signature.options[name].kind == "input":
                inputs[name] = own.get(name, inputs[name]).astype(dtype)
        got = {n: x if is_float(x) else x.astype(recorded[n].dtype) for n, x in got.items()}
        rounded = cases.from_tensors(call.name, call.op, inputs, call.params)
        inner = explain_outputs(rounded, inputs, recorded | got, order="any")
        inner.causes = [cause for cause in inner.causes if cause.name not in _OF_ORDER]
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
