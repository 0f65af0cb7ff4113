"""Why a backend's outputs differ from the reference's; see docs/explain.md."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lab import backends, cases, compare
from lab import expected as references
from lab.ops.attention.explain.search import explain_attention
from lab.ops.findings import Cause, Explanation
from lab.ops.router.explain import explain_router
from lab.ops.router.op import cotangents as router_cotangents
from npu_runner.store import Case, Store

__all__ = ["Cause", "Explanation", "arguments_of", "explain", "explain_outputs"]


def arguments_of(case: Case | cases.Recipe, inputs: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The reference's arguments for a case, cotangents included."""
    if case.op == "router":
        return {**cases.keywords(case, inputs), **router_cotangents(inputs)}
    return cases.keywords(case, inputs) | {k: inputs[k] for k in ("dout", "dlse") if k in inputs}


def explain_outputs(
    case: Case | cases.Recipe,
    inputs: Mapping[str, np.ndarray],
    outputs: Mapping[str, np.ndarray],
    expected: Mapping[str, np.ndarray] | None = None,
    *,
    ordered_ties: bool = True,
) -> Explanation:
    arguments = arguments_of(case, inputs)
    if case.op == "attention" and expected is None:
        expected = references.compute(case, inputs)
    problems = compare.judge(case, inputs, outputs, expected or {}, ordered_ties).problems
    if case.op == "router":
        found = explain_router(arguments, outputs, ordered_ties=ordered_ties)
    elif case.op == "attention":
        found = explain_attention(arguments, outputs, expected or {})
    else:
        raise ValueError(f"there are no hypotheses for the op {case.op!r}")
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
    found = explain_outputs(
        case,
        inputs,
        outputs,
        references.load(store, case, inputs) if case.op == "attention" else None,
        ordered_ties=entry is not None and entry.ordered_ties,
    )
    if edited and not found.problems:
        raise ValueError(f"{edited}; run it again")
    found.notes += [edited] if edited else []
    return found
