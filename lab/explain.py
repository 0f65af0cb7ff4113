"""Why a backend's outputs differ from the reference's; see docs/explain.md."""

from lab import backends, cases, compare
from lab import expected as references
from lab.cases import arguments_of
from lab.ops import OPS
from lab.ops.findings import Cause, Explanation
from lab.ops.op import Tensors
from npu_runner.store import Case, Store

__all__ = ["Cause", "Explanation", "arguments_of", "explain", "explain_outputs"]


def explain_outputs(
    case: Case | cases.Recipe,
    inputs: Tensors,
    outputs: Tensors,
    expected: Tensors | None = None,
    *,
    ordered_ties: bool = True,
) -> Explanation:
    if (search := OPS[case.op].explain) is None:
        raise ValueError(f"there are no hypotheses for the op {case.op!r}")
    expected = expected or references.compute(case, inputs)
    problems = compare.judge(case, inputs, outputs, expected, ordered_ties).problems
    found = search(outputs, arguments_of(case, inputs), expected, ordered_ties)
    if problems != found.problems:
        found.unexplained.append("missing results")
    found.problems = problems
    return found


def explain(store: Store, case: Case, backend: str) -> Explanation:
    """Explains a stored run. ValueError or StoreError if it has no outputs to explain."""
    run = store.read_run(case.name, backend)
    if run is None:
        raise ValueError(f"case {case.name!r} has no run of {backend!r}")
    if run.status != "ok":
        raise ValueError(f"its run gave no outputs ({run.status}): {run.reason}")
    (outputs, edited), inputs = compare.read_outputs(store, case, run), store.read_inputs(case)
    entry = backends.BACKENDS.get(backend)
    expected = references.load(store, case, inputs)
    ordered_ties = entry is not None and entry.ordered_ties
    found = explain_outputs(case, inputs, outputs, expected, ordered_ties=ordered_ties)
    if edited and not found.problems:
        raise ValueError(f"{edited}; run it again")
    found.notes += [edited] if edited else []
    return found
