"""One row for each backend's run of a case."""

import collections
import functools
import itertools
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

import numpy as np

from lab import backends, cases
from lab.compare.judging import Policy, judge, optional_left_out, read_outputs
from lab.output import cell
from lab.verdicts import ascend_rule
from lab.verdicts.findings import Tensors
from lab.verdicts.verdict import Verdict, chunks
from npu_runner.core import coverage, skipped
from npu_runner.ops.module import MODULE_OP
from npu_runner.store import ESTIMATE, UNASKED, Case, Run, Store, StoreError

type Row = dict[str, Any]

UNJUDGED_OK = ("skipped", ESTIMATE)
JUDGED = ("pass", "mismatch", "blind", "sampled", "regression")
AT_PARENT = "judged at a parent"
PASSING = ("pass", *UNJUDGED_OK)
UNFINISHED = "a sweep or a replay set out to run it and has not; `oplab run` resumes a sweep"
_MOST_MODULES_NAMED = 4
_UNNAMED_DEVICE = "not recorded"  # as the first release stored it
_BLANK: Row = dict.fromkeys(
    (
        *("case", "backend", "verdict", "ok", "reason", "op", "sampled", "ratio", "ratios"),
        *("blind_to", "rows", "rows_judged", "bits_repeat", "flat_rule", "rounded_failing_share"),
        *("ascend_rule", "ascend_rule_too_strict", "elements", "failing", "max_abs_error"),
        *("mean_abs_error", "max_rel_error", "mean_rel_error", "first_failures", "pairwise"),
        *("timer", "time_us", "spread_us", "min_us", "max_us", "compile_s", "parts_us", "speedup"),
        *("tflops", "gb_per_s", "device", "versions", "op_called", "notes"),
        *("module", "layer", "recording", "order", "skipped_calls", "blind_to_16_bit"),
        *("resolution", "judged_at", "free"),
    )
)


def compare_case(
    store: Store, name: str, named: Sequence[str] | None = None, policy: Policy | None = None
) -> list[Row]:
    """A row for each of the `named` backends, or for each that has a run; never an exception.

    The verdict is "pass", "mismatch", a run's status ("failed", "unsupported", "unavailable"),
    "stale", "missing", "unjudged", "error" for a damaged file,
    "estimate" for a time with no outputs, or "skipped" for what nobody asked for.
    A strict policy turns some passes into "blind" or "sampled".
    """
    policy = policy or Policy()
    try:
        case = store.read_case(name)
        if named is None:
            named = [*store.run_names(name), *store.pending_names(name), *policy.required_of(case)]
        chosen = sorted(set(named) - {backends.REFERENCE}, key=_table_order)
        rows = _Comparison(store, case, store.read_inputs(case), policy).rows(chosen)
    except (StoreError, ValueError, MemoryError) as error:
        return [_row(name, "", "error", str(error))]
    except (KeyError, TypeError, IndexError, AttributeError) as error:
        return [_row(name, "", "error", f"its files do not describe a case or a run: {error!r}")]
    if policy.strict and all(x["verdict"] in UNJUDGED_OK and not x["judged_at"] for x in rows):
        rows.append(_row(name, "", "missing", "no backend has run it", op=case.op))
    rows = rows or [_row(name, "", "skipped", "no backend has run it", op=case.op)]
    return [row | _place_in_model(case) for row in rows]


def skipped_calls(store: Store, strict: bool = False, recording: str | None = None) -> list[Row]:
    """A row with no case for each reason why a recording left calls out. They fail if `strict`."""
    try:
        listed = skipped.read(store, recording) + [
            skipped.Skipped(x.type, x.path, x.reason, x.unchecked_calls)
            for modules in coverage.read(store, recording).values()
            for x in modules
            if x.unchecked
        ]
    except StoreError as error:
        return [_row(skipped.SUFFIX, "", "error", str(error))]
    grouped = collections.defaultdict(list)
    for entry in listed:
        grouped[entry.call, entry.reason].append(entry)
    rows = []
    for (call, reason), entries in grouped.items():
        count = sum(entry.count for entry in entries)
        modules = list(dict.fromkeys(entry.module for entry in entries if entry.module))
        where = f" in {first_few(modules, _MOST_MODULES_NAMED)}" if modules else ""
        text = f"Skipped when recording: {calls(count)} of {call}{where}: {reason}"
        about = {"skipped_calls": count, "op_called": call, "module": ", ".join(modules) or None}
        rows.append(_row("", "", "missing" if strict else "skipped", text, **about))
    return rows


def first_few(names: list[str], most: int) -> str:
    return ", ".join(names[:most] + ["..."] * (len(names) > most))


def calls(count: int) -> str:
    return f"{count} call{'s' * (count != 1)}"


def _place_in_model(case: Case) -> Row:
    source = case.source
    if not isinstance(source.get("order"), int):
        return {}
    parts = source.get("stack"), source.get("layer")
    layer = ".".join(str(x) for x in parts if x not in ("", None))
    texts = {key: str(source.get(key) or "") or None for key in ("module", "recording")}
    return texts | {"layer": layer or None, "order": source["order"]}


def counted_as(row: Row) -> str:
    return AT_PARENT if row["judged_at"] else row["verdict"]


def verdict_cell(row: Row) -> str:
    if row["verdict"] == "pass" and (limits := limits_of(row)):
        return f"pass ({', '.join(limits)})"
    return row["verdict"] if row["ok"] else row["verdict"].upper()


def verdict_and_ratio(row: Row) -> str:
    return f"{verdict_cell(row)} {cell(row['ratio'])}".strip()


def limits_of(row: Row) -> list[str]:
    """What keeps a pass from being a proof."""
    return ["blind"] * bool(row["blind_to"]) + ["sampled"] * bool(row["sampled"])


def _table_order(backend: str) -> tuple[int, str]:
    known = list(backends.BACKENDS)
    return known.index(backend) if backend in known else len(known), backend


def _row(case: str, backend: str, verdict: str, reason: str = "", **rest: Any) -> Row:
    named = {"case": case, "backend": backend, "verdict": verdict, "reason": reason}
    empty: Row = {"notes": [], "pairwise": {}, "blind_to": [], "blind_to_16_bit": []}
    return _BLANK | empty | named | {"ok": verdict in PASSING} | rest


class _Comparison:
    def __init__(self, store: Store, case: Case, inputs: Tensors, policy: Policy) -> None:
        self._store, self._case, self._inputs, self._policy = store, case, inputs, policy
        self._op = cases.op_of(case)
        self._outputs: dict[str, Tensors] = {}

    def rows(self, chosen: Sequence[str]) -> list[Row]:
        rows = {backend: self._row(backend) for backend in chosen}
        for a, b in itertools.combinations(self._outputs, 2):
            differences = _differences(self._op.outputs, self._outputs[a], self._outputs[b])
            rows[a]["pairwise"][b] = rows[b]["pairwise"][a] = differences
        # A wrong result's time is no rival, and neither is a time from another kind of timer.
        timed = [x for x in rows.values() if x["time_us"] and x["verdict"] != "mismatch"]
        for row in timed:
            rivals = [x["time_us"] for x in timed if x is not row and x["timer"] == row["timer"]]
            row["speedup"] = min(rivals) / row["time_us"] if rivals else None
        return list(rows.values())

    @functools.cached_property
    def _wanted(self) -> Tensors:
        return self._policy.expected(self._store, self._case, self._inputs)

    def _row(self, backend: str) -> Row:
        store, case = self._store, self._case
        about: Row = {"op": case.op}
        try:
            if store.is_pending(case.name, backend):
                return _row(case.name, backend, "missing", UNFINISHED, **about)
            run = store.read_run(case.name, backend)
            if run is None:
                return _row(case.name, backend, "missing", "it has not run this case", **about)
            device = "" if run.device == _UNNAMED_DEVICE else run.device
            # Rows get shared, and a path may hold a user's name.
            files = run.versions.keys() & {"file", "origin"}
            versions = run.versions | {x: PurePath(str(run.versions[x])).name for x in files}
            about |= {"device": device, "versions": versions, "op_called": run.op_called}
            if run.status != "ok" and run.details.get(UNASKED):
                about["judged_at"] = str(run.details.get("judged_at") or "") or None
                return _row(case.name, backend, "skipped", run.reason, **about)
            if reason := self._policy.stale_reason(case, run):
                return _row(case.name, backend, "stale", reason, **about)
            if run.status != "ok":
                return _row(case.name, backend, run.status, run.reason, **about)
            if run.is_estimate:
                about |= self._timing(run) | {"notes": run.notes}
                return _row(case.name, backend, ESTIMATE, **about)
            outputs, edited = read_outputs(store, case, run)
            if edited and store.read_run(case.name, backend) != run:
                return self._row(backend)  # another process has just replaced the run
        except StoreError as error:
            return _row(case.name, backend, "error", str(error), **about)
        verdict = judge(case, self._inputs, outputs, self._wanted, self._policy.order(run))
        about |= _figures(verdict) | self._timing(run)
        if case.op == MODULE_OP:
            about["free"] = _free_run(run.details["free"]) if run.details.get("free") else None
        else:
            self._outputs[backend] = verdict.outputs
            about |= self._ascend_rule(verdict.outputs)
        about["notes"] = [*verdict.notes, *run.notes]
        if backends.edited_files(run, self._policy.files.get(backend)) is None:
            about["notes"].append("its file is not here, so a later edit would go unseen")
        if isinstance(repeats := run.details.get("bits_repeat"), bool):
            about["bits_repeat"] = repeats
        return _row(case.name, backend, *self._word(verdict, outputs, edited), **about)

    def _word(self, verdict: Verdict, outputs: Tensors, edited: str | None) -> tuple[str, str]:
        """The verdict of a run that has outputs, and its reason."""
        if verdict.problems or edited:
            reason = "; ".join(filter(None, [*verdict.problems, edited]))
            return "mismatch" if verdict.problems else "error", reason
        if verdict.unjudged:
            return "unjudged", verdict.unjudged
        if self._policy.strict and (absent := optional_left_out(self._case, outputs)):
            return "missing", f"it gave no {', '.join(absent)}, which --strict requires"
        if self._policy.strict and verdict.blind_to:
            return "blind", f"it agrees, but the case is blind to {', '.join(verdict.blind_to)}"
        if self._policy.strict and verdict.sampled:
            judged = f"{verdict.rows_judged} of {verdict.rows} rows"
            return "sampled", f"it agrees on {judged}; `oplab run --sample-rows 0` checks all"
        return "pass", ""

    def _ascend_rule(self, outputs: Tensors) -> Row:
        name, wanted = self._op.outputs[0], self._wanted
        if name not in outputs or outputs[name].shape != wanted[name].shape:
            return {}
        dtype, allowance = self._inputs[self._op.inputs[0]].dtype, wanted.get(f"allowance.{name}")
        report = ascend_rule.judge(outputs[name], wanted[name], dtype, allowance)
        share = None if report.passed else self._rounded_failing_share
        return {k: x for k, x in vars(report).items() if k in _BLANK} | {
            "ascend_rule": "pass" if report.passed else "fail",
            "ascend_rule_too_strict": (share or 0.0) > ascend_rule.FAILING_SHARE,
            "rounded_failing_share": share,
        }

    @functools.cached_property
    def _rounded_failing_share(self) -> float | None:
        """Of a correctly rounded kernel's elements, under Ascend's rule."""
        pairs = self._op.honest_rows(cases.arguments_of(self._case, self._inputs))
        reports = [ascend_rule.judge(got, exact, got.dtype) for got, exact in pairs]
        return max((x.failing / x.elements for x in reports if x.elements), default=None)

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


def _free_run(stored: Row) -> Row:
    """A replay's figures for the port and for the golden model, each checked to be a number."""

    def numbers(values: Row) -> Row:
        return {name: None if x is None else float(x) for name, x in values.items()}

    def figures(side: Row) -> Row:
        totals = numbers({key: side[key] for key in ("top1", "kl", "error")})
        return totals | {"layers": numbers(side["layers"])}

    port, golden = figures(stored["port"]), figures(stored["golden"]) if stored["golden"] else None
    return {"precision": str(stored["precision"]), "port": port, "golden": golden}


def _figures(verdict: Verdict) -> Row:
    worst = max(verdict.ratios.values(), default=None)
    return {
        **{key: getattr(verdict, key) for key in ("sampled", "ratios", "blind_to", "resolution")},
        **{key: getattr(verdict, key) for key in ("rows", "rows_judged", "blind_to_16_bit")},
        # Wrong indices, a wrong shape and a missing tensor have no such figure.
        "ratio": worst if verdict.passed or (worst or 0) > 1 else None,
        "flat_rule": {True: "pass", False: "fail", None: None}[verdict.flat_rule],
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
