"""One row for each backend's run of a case."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lab import backends, cases, expected
from lab.ops import OPS
from lab.sweep import UNASKED
from lab.verdicts import ascend_rule
from lab.verdicts.verdict import Verdict, chunks
from npu_runner.core import tensors
from npu_runner.store import OUTPUTS_FILE, Case, Run, Store, StoreError

type Row = dict[str, Any]
type Tensors = Mapping[str, np.ndarray]

PASSING = ("pass", "skipped")
_BLANK: Row = dict.fromkeys(
    (
        *("case", "backend", "verdict", "ok", "reason", "op", "sampled", "ratio", "ratios"),
        *("ascend_rule", "elements", "failing", "max_abs_error", "mean_abs_error"),
        *("max_rel_error", "mean_rel_error", "first_failures", "pairwise"),
        *("timer", "time_us", "spread_us", "min_us", "max_us", "compile_s", "parts_us"),
        *("tflops", "gb_per_s", "device", "versions", "op_called", "notes"),
    )
)


def compare_case(store: Store, name: str, named: Sequence[str] | None = None) -> list[Row]:
    """A row for each of the `named` backends, or for each that has a run; never an exception.

    The verdict is "pass", "mismatch", a run's status ("failed", "unsupported", "unavailable"),
    "stale", "missing", "error" for a damaged file, or "skipped" for what nobody asked for.
    """
    try:
        case = store.read_case(name)
        chosen = store.run_names(name) if named is None else named
        chosen = sorted(set(chosen) - {backends.REFERENCE}, key=_table_order)
        inputs = store.read_inputs(case)
        if not chosen:
            return [_row(name, "", "skipped", "no backend has run it", op=case.op)]
        return _Comparison(store, case, inputs).rows(chosen)
    except (StoreError, ValueError, MemoryError) as error:
        return [_row(name, "", "error", str(error))]
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        return [_row(name, "", "error", f"its files do not describe a case or a run: {error!r}")]


def judge(
    case: Case | cases.Recipe,
    inputs: Tensors,
    outputs: Tensors,
    wanted: Tensors,
    ordered_ties: bool = False,
    imported: bool = False,
) -> Verdict:
    """Our rule. `wanted` is from `lab.expected`.

    Outputs that were `imported` from elsewhere may lack all but the first that the op requires.
    """
    op, arguments = OPS[case.op], cases.arguments_of(case, inputs)
    required, optional = op.required_outputs(arguments)
    if imported:
        required, optional = required[:1], required[1:] + optional
    verdict = op.judge(outputs, arguments, wanted, ordered_ties)
    if missing := [name for name in required if name not in outputs]:
        verdict.problems.append(f"it gave no {', '.join(missing)}")
    verdict.notes += [f"it gave no {name}" for name in optional if name not in outputs]
    return verdict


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


def _table_order(backend: str) -> tuple[int, str]:
    known = list(backends.BACKENDS)
    return known.index(backend) if backend in known else len(known), backend


def _row(case: str, backend: str, verdict: str, reason: str = "", **rest: Any) -> Row:
    named = {"case": case, "backend": backend, "verdict": verdict, "reason": reason}
    return _BLANK | named | {"ok": verdict in PASSING, "notes": [], "pairwise": {}} | rest


class _Comparison:
    def __init__(self, store: Store, case: Case, inputs: Tensors) -> None:
        self._store, self._case, self._inputs, self._op = store, case, inputs, OPS[case.op]
        self._outputs: dict[str, Tensors] = {}
        self._wanted: Tensors | None = None

    def rows(self, chosen: Sequence[str]) -> list[Row]:
        rows = {backend: self._row(backend) for backend in chosen}
        for a, b in itertools.combinations(self._outputs, 2):
            differences = _differences(self._op.outputs, self._outputs[a], self._outputs[b])
            rows[a]["pairwise"][b] = rows[b]["pairwise"][a] = differences
        return list(rows.values())

    def _row(self, backend: str) -> Row:
        store, case = self._store, self._case
        about: Row = {"op": case.op}
        try:
            run = store.read_run(case.name, backend)
            if run is None:
                return _row(case.name, backend, "missing", "it has not run this case", **about)
            about |= {"device": run.device, "versions": run.versions, "op_called": run.op_called}
            if run.status != "ok" and run.details.get(UNASKED):
                return _row(case.name, backend, "skipped", run.reason, **about)
            if reason := run.stale_reason(case):
                return _row(case.name, backend, "stale", reason, **about)
            if run.status != "ok":
                return _row(case.name, backend, run.status, run.reason, **about)
            outputs, edited = read_outputs(store, case, run)
            if edited and store.read_run(case.name, backend) != run:
                return self._row(backend)  # another process has just replaced the run
        except StoreError as error:
            return _row(case.name, backend, "error", str(error), **about)
        if self._wanted is None:
            self._wanted = expected.load(store, case, self._inputs)
        self._outputs[backend] = outputs
        entry = backends.BACKENDS.get(backend)
        ordered_ties, imported = bool(entry and entry.ordered_ties), "imported" in run.details
        verdict = judge(case, self._inputs, outputs, self._wanted, ordered_ties, imported)
        about |= {
            "sampled": verdict.sampled,
            "ratio": max(verdict.ratios.values(), default=None),
            "ratios": verdict.ratios,
            "notes": [*verdict.notes, *run.notes],
            **self._ascend_rule(outputs, self._wanted),
            **self._timing(run),
        }
        word = "mismatch" if verdict.problems else "error" if edited else "pass"
        reason = "; ".join(filter(None, [*verdict.problems, edited]))
        return _row(case.name, backend, word, reason, **about)

    def _ascend_rule(self, outputs: Tensors, wanted: Tensors) -> Row:
        name, dtype = self._op.outputs[0], self._op.inputs[0]
        if name not in outputs or outputs[name].shape != wanted[name].shape:
            return {}
        allowance = wanted.get(f"allowance.{name}")
        report = ascend_rule.judge(
            outputs[name], wanted[name], self._inputs[dtype].dtype, allowance
        )
        figures = {k: x for k, x in dataclasses.asdict(report).items() if k in _BLANK}
        return {"ascend_rule": "pass" if report.passed else "fail", **figures}

    def _timing(self, run: Run) -> Row:
        timing = run.timing
        if timing is None:
            return {}
        if timing.timer == "interpreter" or not timing.samples_us:
            return {"timer": timing.timer}
        least, low, median, high, most = np.percentile(timing.samples_us, [0, 25, 50, 75, 100])
        given = cases.keywords(self._case, self._inputs)
        flops, traffic = self._op.work(given, self._case.grad)
        return {
            "timer": timing.timer,
            "time_us": float(median),
            "spread_us": float(high - low),
            "min_us": float(least),
            "max_us": float(most),
            "compile_s": timing.compile_s,
            "parts_us": {name: float(np.median(x)) for name, x in timing.parts_us.items() if x},
            "tflops": flops / median / 1e6 if flops and median else None,
            "gb_per_s": traffic / median / 1e3 if median else None,
        }


def _differences(names: Sequence[str], a: Tensors, b: Tensors) -> dict[str, float]:
    """The largest difference in each tensor that both gave; for integers, the rows that differ."""
    found: dict[str, float] = {}
    for name in names:
        if name not in a or name not in b or a[name].shape != b[name].shape:
            continue
        if a[name].dtype.kind in "iu" and b[name].dtype.kind in "iu":
            found[name] = int(np.atleast_2d(a[name] != b[name]).any(axis=-1).sum())
            continue
        flat_a, flat_b, found[name] = a[name].reshape(-1), b[name].reshape(-1), 0.0
        for part in chunks(flat_a.size, 1):
            with np.errstate(all="ignore"):
                x, y = flat_a[part].astype(np.float32), flat_b[part].astype(np.float32)
                gaps = np.abs(x - y)
            if np.isnan(gaps.max()):
                odd = np.isnan(gaps)
                gaps[odd] = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0.0, np.inf)[odd]
            found[name] = max(found[name], float(gaps.max()))
    return found
