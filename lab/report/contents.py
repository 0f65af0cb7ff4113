"""What a report says, gathered from a store one case at a time."""

import collections
import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np

from lab import cases, output
from lab.compare import display
from lab.compare.coverage import percent
from lab.compare.judging import Policy, judge, read_outputs
from lab.compare.layers import Layers
from lab.compare.rows import JUDGED, Row, calls, compare_case, counted_as, limits_of
from lab.explain import explain
from lab.report import heat
from lab.verdicts.findings import Explanation
from npu_runner.ops.module import MODULE_OP
from npu_runner.store import Case, Store, StoreError

# A page of thousands of maps helps nobody, and explaining takes seconds a mismatch.
MAX_EXPLAINED, MAX_PASSING_MAPPED = 40, 200
_DOUBTS = {"blind", "sampled", "stale", "missing", "unjudged"}
TIMERS = {"device": "device time", "wall": "synchronised wall time"}


@dataclasses.dataclass
class Result:
    """One backend's run of one case."""

    row: Row
    maps: list[heat.HeatMap] = dataclasses.field(default_factory=list)
    explanation: Explanation | None = None
    quartiles_us: tuple[float, float] | None = None


@dataclasses.dataclass
class Section:
    name: str
    summary: str
    results: list[Result]

    @property
    def module(self) -> str | None:
        return self.results[0].row["module"]

    @property
    def op(self) -> str | None:
        return self.results[0].row["op"]

    @property
    def ok(self) -> bool:
        return all(result.row["ok"] for result in self.results)

    def result_of(self, backend: str) -> Result | None:
        return next((x for x in self.results if x.row["backend"] == backend), None)

    def timed(self) -> dict[str, list[Result]]:
        """The timed runs, fastest first, apart for each kind of timer."""
        groups = collections.defaultdict(list)
        timed = [x for x in self.results if x.quartiles_us]
        for result in sorted(timed, key=lambda x: x.row["time_us"]):
            timer: str = result.row["timer"]
            groups[TIMERS.get(timer, timer)].append(result)
        return dict(groups)


@dataclasses.dataclass
class Report:
    title: str
    sections: list[Section] = dataclasses.field(default_factory=list)
    omitted: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    skipped: list[Row] = dataclasses.field(default_factory=list)  # calls that were not recorded
    layers: Layers = dataclasses.field(default_factory=Layers)

    @property
    def rows(self) -> list[Row]:
        return [result.row for section in self.sections for result in section.results]

    @property
    def listed(self) -> list[Section]:
        """The tree of modules stands for those of their cases that pass."""
        in_tree = bool(self.layers.modules)
        return [x for x in self.sections if not (in_tree and x.ok and x.op == MODULE_OP)]

    @property
    def reference(self) -> str:
        return display.reference_of(section.op for section in self.sections)

    @property
    def backends(self) -> list[str]:
        return list(dict.fromkeys(row["backend"] for row in self.rows if row["backend"]))

    @property
    def counts(self) -> collections.Counter[str]:
        return collections.Counter(map(counted_as, self.rows))

    @property
    def agrees(self) -> bool:
        return all(row["ok"] for row in [*self.rows, *self.skipped]) and self.counts["pass"] > 0

    @property
    def headline(self) -> str:
        if not self.skipped:
            return self._on_the_runs()
        count = sum(row["skipped_calls"] or 0 for row in self.skipped)
        left_out = f"The recording skipped {calls(count) if count else 'some calls'}"
        return f"{left_out}. {self._on_the_runs().replace('Every run', 'Every stored run')}"

    def _on_the_runs(self) -> str:
        failing = sum(not section.ok for section in self.sections)
        cases = f"{len(self.sections)} case{'s' * (len(self.sections) != 1)}"
        if failing:
            verb = "has" if failing == 1 else "have"
            in_doubt = self.counts.keys() & _DOUBTS
            what = "a run that does not pass" if in_doubt else "a mismatch or a failed run"
            return f"{failing} of {cases} {verb} {what}"
        if not self.counts["pass"]:
            return "Nothing to compare"
        passes = [row for row in self.rows if row["verdict"] == "pass"]
        limits = collections.Counter(word for row in passes for word in limits_of(row))
        but = " and ".join(f"{n} {'is' if n == 1 else 'are'} {word}" for word, n in limits.items())
        if (share := self.layers.least_covered()) is not None and share < 1:
            cases += f" that cover {percent(share)} of the model's FLOPs"
        if any(x.idle_parameters for own in (self.layers.modules or {}).values() for x in own):
            but = " and ".join(filter(None, [but, "a part of the model did not run"]))
        return f"Every run agrees with the reference, on {cases}{but and f', but {but}'}"

    def machines(self) -> list[Row]:
        """A row for each backend on each device, with its versions and the ops that it called."""
        found: dict[tuple[str, ...], Row] = {}
        for row in self.rows:
            if row["device"]:
                versions = ", ".join(f"{key} {value}" for key, value in row["versions"].items())
                about = {"backend": row["backend"], "device": row["device"], "versions": versions}
                ops = found.setdefault(tuple(about.values()), about | {"called": []})["called"]
                if row["op_called"] and row["op_called"] not in ops and len(ops) < 4:
                    ops.append(row["op_called"])
        return list(found.values())


def gather(
    store: Store, names: Sequence[str], named: Sequence[str] | None, policy: Policy
) -> Report:
    report, done = Report(store.root.resolve().name), collections.Counter[bool]()
    for name in output.track("reporting", names):
        rows = list(map(output.without_folders, compare_case(store, name, named, policy)))
        for row in rows:
            report.layers.add(row)
        section = Section(name, "", [Result(row) for row in rows])
        # What is wrong with a damaged case is already in its rows.
        with contextlib.suppress(StoreError, ValueError, KeyError, TypeError):
            case = store.read_case(name)
            section.summary = output.without_folders(summarize(case))
            for result in section.results:
                passed = result.row["verdict"] != "mismatch"
                if result.row["verdict"] in JUDGED and not (passed and case.op == MODULE_OP):
                    done[passed] += 1
                    within = done[passed] <= (MAX_PASSING_MAPPED if passed else MAX_EXPLAINED)
                    report.omitted["pass" if passed else "mismatch"] += not within
                    _add_details(store, case, result, policy, within)
        report.sections.append(section)
    report.sections.sort(key=lambda section: section.ok)
    return report


def summarize(case: Case) -> str:
    if case.op == MODULE_OP:
        return str(case.source.get("class"))
    main = cases.op_of(case).inputs[:2]
    words = [f"{name} {'×'.join(map(str, case.tensors[name]['shape']))}" for name in main]
    words.append(case.tensors[main[0]]["dtype"])
    words += options_of(case)
    return f"{case.source.get('reference', case.op)}: {', '.join(words)}"


def options_of(case: Case | cases.Recipe) -> list[str]:
    """The parameters and extra tensors that make a case what it is, in a few words."""
    op = cases.op_of(case)
    words = [
        key if x is True else f"{key}={x:.4g}" if isinstance(x, float) else f"{key}={x}"
        for key, x in op.shown(case.params).items()
    ]
    return words + sorted(case.tensors.keys() - op.inputs - set(op.signature.names("hint")))


def _add_details(store: Store, case: Case, result: Result, policy: Policy, in_full: bool) -> None:
    run = store.read_run(case.name, result.row["backend"])
    if run is None:
        return
    if run.timing and result.row["time_us"]:
        low, high = np.percentile(run.timing.samples_us, [25, 75]).tolist()
        result.quartiles_us = low, high
    if not in_full:
        return
    inputs, (outputs, _) = store.read_inputs(case), read_outputs(store, case, run)
    wanted, order = policy.expected(store, case, inputs), policy.order(run)
    verdict = judge(case, inputs, outputs, wanted, order)
    call = cases.call_of(case, inputs, wanted, order)
    maps = cases.op_of(case).error_maps(verdict.outputs, call, verdict.passed)
    result.maps = list(map(heat.pool, maps))
    if not verdict.passed:
        result.explanation = explain(store, case, run.backend, policy)


def remarks(result: Result) -> list[tuple[str, str]]:
    """Labelled lines on what went wrong in a run, and why."""
    row = result.row
    lines = result.explanation.lines() if result.explanation else [("Reason", row["reason"])]
    lines += [("Note", note) for note in display.remarks(row)]
    return [(label, output.without_folders(text)) for label, text in dict.fromkeys(lines) if text]


def omissions(report: Report) -> list[str]:
    return [
        f"{count} more {kind} have no {what}; report on one case (STORE/CASE) to see its own."
        for verdict, kind, what in (
            ("mismatch", "mismatches", "heat map or cause"),
            ("pass", "passing runs", "heat map"),
        )
        if (count := report.omitted[verdict])
    ]
