"""Printing the rows of a comparison, a page at a time so that memory stays flat."""

import collections
import dataclasses
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from lab import output
from lab.compare.layers import Layers
from lab.compare.rows import Row, calls, counted_as, first_few, limits_of, verdict_cell
from lab.output import cell
from npu_runner.ops.module import MODULE_OP

PAGE_ROWS = 200
WIDTH = 100
MAX_CASES_NAMED = 6
COLUMNS = {
    "case": "case",
    "module": "module",
    "backend": "backend",
    "verdict": "verdict",
    "ratio": "error/allowed",
    "judged": "rows judged",
    "ascend": "Ascend's rule",
    "flat": "flat 1e-3 rule",
    "max_abs_error": "max error",
    "peer_gap": "max vs peers",
    "bits_repeat": "bits repeat",
    "time_us": "time us",
    "spread_us": "IQR",
    "timer": "timer",
    "speed": "speed",
    "tflops": "TFLOP/s",
    "gb_per_s": "GB/s",
    "compile_s": "compile s",
    "baseline": "baseline",
}
BRIEF = ("case", "backend", "verdict", "ratio", "time_us", "timer", "speed", "baseline")


def shown(row: Row) -> Row:
    """`row` with the cells of `COLUMNS` filled in."""
    gaps = [next(iter(gaps.values())) for gaps in row["pairwise"].values() if gaps]
    ascend = row["ascend_rule"]
    if row["failing"]:
        ascend += f" ({(off := _percent(row['failing'] / row['elements']))} off)"
        if row["ascend_rule_too_strict"]:
            ascend = f"{off} off; {_too_strict(row)}"
    speed = None
    if speedup := row["speedup"]:
        factor = cell(max(speedup, 1 / speedup))
        way = "faster" if speedup > 1 else "slower"
        speed = "the same" if factor == "1" else f"{factor}x {way}"
    return row | {
        "verdict": verdict_cell(row),
        "judged": f"{row['rows_judged']} of {row['rows']}" if row["rows"] else None,
        "ascend": ascend,
        "flat": row["flat_rule"],
        "peer_gap": max(gaps, default=None),
        "speed": speed,
    }


def _percent(share: float) -> str:
    return f"{cell(100 * share)}%"


def _too_strict(row: Row) -> str:
    return f"a correctly rounded kernel fails it too, at {_percent(row['rounded_failing_share'])}"


def reference_of(ops: Iterable[str | None]) -> str:
    """What cases of these ops are judged against."""
    names = {"the golden run" if op == MODULE_OP else "the float64 reference" for op in ops if op}
    return " and ".join(sorted(names)) or "the float64 reference"


def labelled(row: Row) -> str:
    """A recorded case goes with the module that made the call."""
    case, module = row["case"], row["module"] or ""
    return case if module in case else f"{case} ({module})"


def remarks(row: Row, details: bool = True) -> list[str]:
    """What a reader must know about a row, beside its reason."""
    said = list(row["notes"])
    if row["verdict"] == "pass":
        if row["blind_to"]:
            said.append(f"blind to {', '.join(row['blind_to'])}")
        if details and (kept := row["blind_to_16_bit"]):
            said.append(f"16-bit {' or '.join(kept)} could pass too")
        if row["rows_judged"] < row["rows"]:
            said.append(f"{row['rows_judged']} of {row['rows']} rows were judged")
    return said


def used_columns(rows: Sequence[Row], keys: Iterable[str] = COLUMNS) -> dict[str, str]:
    return {key: COLUMNS[key] for key in keys if any(row.get(key) is not None for row in rows)}


def precision_line(row: Row) -> str:
    """Ascend's rule in the words of Huawei's example program."""
    is_too_strict = row["ascend_rule_too_strict"]
    result = f"({_too_strict(row)})" if is_too_strict else row["ascend_rule"].upper()
    return (
        f"maxAbsErr={row['max_abs_error']:.8f} meanAbsErr={row['mean_abs_error']:.8f} "
        f"maxRelErr={row['max_rel_error']:.8f} meanRelErr={row['mean_rel_error']:.8f} "
        f"failElems={row['failing']}/{row['elements']} {result}"
    )


def failure_line(failure: Row) -> str:
    return (
        f"  idx={failure['index']} got={failure['got']:.8f} ref={failure['expected']:.8f} "
        f"absErr={failure['abs_error']:.8f} relErr={failure['rel_error']:.8f}"
    )


def wrapped(text: str) -> str:
    lines = textwrap.wrap(
        output.printable(text), WIDTH, subsequent_indent="    ", break_on_hyphens=False
    )
    return "\n".join(lines)


def narrow_table(rows: Sequence[Row], columns: Mapping[str, str]) -> str:
    """Where the names make it too wide, the case, and then the backend, get lines of their own."""
    lifted: list[str] = []
    for key in ("case", "backend", None):
        kept = {name: text for name, text in columns.items() if name not in lifted}
        heading, rule, *lines = output.text_table(rows, kept).split("\n")
        indent = "  " * len(lifted)
        if key is None or len(indent + rule) <= WIDTH:
            break
        lifted.append(key)
    table = [indent + heading, indent + rule]
    above: list[str] = []
    for row, line in zip(rows, lines, strict=True):
        names = [cell(row[key]) for key in lifted]
        for depth, name in enumerate(names):
            if names[: depth + 1] != above[: depth + 1]:
                table.append(wrapped("  " * depth + name))
        table.append(indent + line)
        above = names
    return "\n".join(table)


@dataclasses.dataclass
class Display:
    """Prints cases' rows, and knows the exit status afterwards."""

    as_json: bool = False
    pairs: bool = False
    details: bool = False  # every column
    precision: bool = True  # with `details`, Ascend's report of each run
    by_layer: bool = False
    layers: Layers = dataclasses.field(default_factory=Layers)

    def __post_init__(self) -> None:
        self._skipped: list[Row] = []  # calls that a recording left out
        self.verdicts: collections.Counter[str] = collections.Counter()
        self.failed = False
        self._ops: set[str | None] = set()
        self._passes: collections.Counter[str] = collections.Counter()  # their rows and limits
        self._ranked = False
        self._devices: dict[str, dict[str, None]] = collections.defaultdict(dict)
        self._repeat: dict[str, bool] = {}  # by backend, on every timed case

    @property
    def status(self) -> int:
        return int(self.failed or not (self.verdicts["pass"] or self.verdicts["estimate"]))

    def show(self, cases: Iterable[Sequence[Row]]) -> None:
        if self.as_json:
            output.print_json(row for page in self._pages(cases) for row in page)
            for line in self.layers.covered():
                output.note(wrapped(line))
        else:
            for page in self._pages(cases):
                self._print(page)
            if self.by_layer and (layers := self.layers.table())[0]:
                output.say(output.text_table(*layers) + "\n")
            for line in self._summary():
                output.say(wrapped(line))
        if not self.failed and self.status:
            output.note("Nothing to compare; `oplab run` runs backends on stored cases.")

    def _pages(self, cases: Iterable[Sequence[Row]]) -> Iterator[list[Row]]:
        page: list[Row] = []
        for rows in cases:
            for row in rows:
                self._count(row)
            page += [row for row in rows if self.as_json or self._is_listed(row)]
            if len(page) >= PAGE_ROWS:
                yield page
                page = []
        if page:
            yield page

    def _is_listed(self, row: Row) -> bool:
        """A model has hundreds of modules, so the table of layers stands for those that pass."""
        is_quiet = row["op"] == MODULE_OP and row["ok"] and not self.details
        return not (row["skipped_calls"] or (is_quiet and not row["blind_to"]))

    def _count(self, row: Row) -> None:
        self.by_layer |= row["op"] == MODULE_OP
        self._ops.add(row["op"])
        self.failed |= not row["ok"]
        self._ranked |= bool(row["speedup"])
        if row["skipped_calls"]:
            self._skipped.append(row)
            return
        self.verdicts[counted_as(row)] += 1
        self.layers.add(row)
        if row["verdict"] == "pass":
            self._passes.update(limits_of(row), rows=row["rows"], judged=row["rows_judged"])
            self._passes.update(row["blind_to_16_bit"])
        if row["device"] or row["ratios"] is not None:
            self._devices[row["device"]][row["backend"]] = None
        if row["bits_repeat"] is not None:
            so_far = self._repeat.get(row["backend"], True)
            self._repeat[row["backend"]] = so_far and row["bits_repeat"]

    def _print(self, page: Sequence[Row]) -> None:
        table = [shown(row) for row in page]
        lines = list(map(wrapped, _grouped_remarks(page, self.details)))
        if self.details:
            parts = [output.text_table(table, used_columns(table))]
            for row in (row for row in page if row["ascend_rule"] and self.precision):
                lines.append(f"{cell(row['case'])}, {cell(row['backend'])}: {precision_line(row)}")
                lines += map(failure_line, row["first_failures"])
        else:
            # The word would widen the column, and an empty time says as much.
            table = [row | {"timer": row["time_us"] and row["timer"]} for row in table]
            table = [row | {"case": labelled(row)} for row in table]
            parts = [narrow_table(table, used_columns(table, BRIEF))]
        if self.pairs and (pairs := _pair_rows(page)):
            columns = {key: key for row in pairs for key in row}
            parts += ["Largest difference between two backends:", narrow_table(pairs, columns)]
        output.say("\n\n".join(filter(None, [*parts, "\n".join(lines)])) + "\n")

    def _summary(self) -> Iterator[str]:
        for device, names in self._devices.items():
            where = f"On {device}" if device else "Computed elsewhere, on an unnamed device"
            yield f"{where}: {', '.join(names)}"
        for wanted, verb in ((True, "repeat"), (False, "change")):
            if group := [name for name, repeats in self._repeat.items() if repeats == wanted]:
                yield f"Bits {verb} from the first call to the last timed one: {', '.join(group)}"
        if self.verdicts["pass"] or self.verdicts["mismatch"]:
            yield "error/allowed is the worst error over what honest rounding allows; over 1 fails."
        if self._ranked:
            yield "speed is against the fastest other right result with the same timer."
        counts = {word: f"{count} {word}" for word, count in self.verdicts.most_common()}
        if limited := [f"{self._passes[x]} {x}" for x in ("blind", "sampled") if self._passes[x]]:
            counts["pass"] += f" ({', '.join(limited)})"
        if counts:
            yield f"Against {reference_of(self._ops)}: {', '.join(counts.values())}."
        if rows := self._passes["rows"]:
            some = "All" if (judged := self._passes["judged"]) == rows else f"{judged} of the"
            yield f"{some} {rows} rows of the passes were judged."
        if self._passes["blind"] or self.verdicts["blind"]:
            remedy = "other values (--sharp)"
            if MODULE_OP in self._ops:
                remedy = "a longer input, more taps or a replay in float32 may"
            yield f"A blind case would also pass the faults named; {remedy} show them."
        if kept := [f"16-bit {x} in {n}" for x in ("scores", "sums") if (n := self._passes[x])]:
            yield f"Lost precision could hide in the passes: {', '.join(kept)}."
        yield from self.layers.sentences()
        yield from (row["reason"] for row in self._skipped)
        if count := sum(row["skipped_calls"] for row in self._skipped):
            yield f"No verdict covers the {calls(count)} that the recording skipped."
        if self.verdicts["estimate"]:
            yield "An estimate comes from `oplab cycles`: nothing ran, and nothing was judged."
        if self.verdicts["mismatch"]:
            yield "`oplab explain STORE/CASE` looks for the cause of a mismatch."


def _grouped_remarks(page: Sequence[Row], details: bool) -> Iterator[str]:
    """Each reason or remark once, with all the cases and backends that it is about."""
    found: dict[str, dict[str, list[str]]] = collections.defaultdict(dict)
    for row in page:
        for text in filter(None, [row["reason"], *remarks(row, details)]):
            found[text].setdefault(row["case"], []).append(row["backend"])
    for text, by_case in found.items():
        by_backends = collections.defaultdict(list)
        for case, backends in by_case.items():
            by_backends[", ".join(backends)].append(case)
        for names, cases in by_backends.items():
            if len(cases) == 1 and len(by_case[cases[0]]) > 1:
                yield f"{names} on {cases[0]}: {text}"
            elif len(cases) == 1:
                yield f"{', '.join(filter(None, [*cases, names]))}: {text}"
            else:
                listed = first_few(cases, MAX_CASES_NAMED)
                yield f"{names and names + ' on '}{len(cases)} cases ({listed}): {text}"


def _pair_rows(page: Sequence[Row]) -> list[Row]:
    return [
        {"case": row["case"], "backend": row["backend"], "other": other}
        | {f"rows of {name}" if isinstance(gap, int) else name: gap for name, gap in gaps.items()}
        for row in page
        for other, gaps in row["pairwise"].items()
        if row["backend"] < other
    ]
