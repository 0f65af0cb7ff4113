"""Printing the rows of a comparison, a page at a time so that memory stays flat."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from lab import output
from lab.compare.rows import Row
from lab.ops import OPS
from lab.output import cell

PAGE_ROWS = 200
COLUMNS = {
    "case": "case",
    "backend": "backend",
    "verdict": "verdict",
    "ratio": "error/allowed",
    "ascend": "Ascend's rule",
    "max_abs_error": "max error",
    "peer_gap": "max vs peers",
    "time_us": "time us",
    "spread_us": "IQR",
    "timer": "timer",
    "tflops": "TFLOP/s",
    "gb_per_s": "GB/s",
    "compile_s": "compile s",
    "baseline": "baseline",
}


def shown(row: Row) -> Row:
    """`row` with the cells of `COLUMNS` filled in."""
    main = OPS[row["op"]].outputs[0] if row["op"] else None
    gaps = [gaps[main] for gaps in row["pairwise"].values() if main in gaps]
    verdict = row["verdict"] if row["ok"] else row["verdict"].upper()
    ascend = row["ascend_rule"]
    if row["failing"]:
        ascend += f" ({cell(100 * row['failing'] / row['elements'])}% off)"
    return row | {
        "verdict": verdict + " (sampled)" * bool(row["sampled"]),
        "ascend": ascend,
        "peer_gap": max(gaps, default=None),
    }


def used_columns(rows: Sequence[Row]) -> dict[str, str]:
    return {key: text for key, text in COLUMNS.items() if any(r.get(key) is not None for r in rows)}


def precision_line(row: Row) -> str:
    """Ascend's rule in the words of Huawei's example program."""
    return (
        f"maxAbsErr={row['max_abs_error']:.8f} meanAbsErr={row['mean_abs_error']:.8f} "
        f"maxRelErr={row['max_rel_error']:.8f} meanRelErr={row['mean_rel_error']:.8f} "
        f"failElems={row['failing']}/{row['elements']} {row['ascend_rule'].upper()}"
    )


def failure_line(failure: Row) -> str:
    return (
        f"  idx={failure['index']} got={failure['got']:.8f} ref={failure['expected']:.8f} "
        f"absErr={failure['abs_error']:.8f} relErr={failure['rel_error']:.8f}"
    )


class Display:
    """Prints cases' rows, and knows the exit status afterwards."""

    def __init__(self, as_json: bool = False, pairs: bool = False, details: bool = False) -> None:
        self._as_json, self._pairs, self._details = as_json, pairs, details
        self.verdicts: collections.Counter[str] = collections.Counter()
        self.failed = False
        self._devices: dict[tuple[str, str], None] = {}

    @property
    def status(self) -> int:
        return int(self.failed or not self.verdicts["pass"])

    def show(self, cases: Iterable[Sequence[Row]]) -> None:
        if self._as_json:
            output.print_json(row for page in self._pages(cases) for row in page)
        else:
            for page in self._pages(cases):
                self._print(page)
            self._print_summary()
        if not self.failed and self.status:
            output.note("Nothing to compare; `oplab run` runs backends on stored cases.")

    def _pages(self, cases: Iterable[Sequence[Row]]) -> Iterator[list[Row]]:
        page: list[Row] = []
        for rows in cases:
            for row in rows:
                self.verdicts[row["verdict"]] += 1
                self.failed |= not row["ok"]
                if row["device"]:
                    self._devices[row["device"], row["backend"]] = None
            page += rows
            if len(page) >= PAGE_ROWS:
                yield page
                page = []
        if page:
            yield page

    def _print(self, page: Sequence[Row]) -> None:
        table = [shown(row) for row in page]
        parts = [output.text_table(table, used_columns(table))]
        if self._pairs and (pairs := _pair_rows(page)):
            parts += ["Largest difference between two backends:", output.text_table(pairs)]
        lines = []
        for row in page:
            label = output.printable(", ".join(filter(None, (row["case"], row["backend"]))))
            lines += [f"{label}: {cell(text)}" for text in (row["reason"], *row["notes"]) if text]
            if self._details and row["ascend_rule"]:
                lines.append(f"{label}: {precision_line(row)}")
                lines += map(failure_line, row["first_failures"])
        output.say("\n\n".join(filter(None, [*parts, "\n".join(lines)])) + "\n")

    def _print_summary(self) -> None:
        for device in dict.fromkeys(device for device, _ in self._devices):
            names = [backend for on, backend in self._devices if on == device]
            output.say(output.printable(f"On {device}: {', '.join(names)}"))
        if counts := ", ".join(f"{count} {word}" for word, count in self.verdicts.most_common()):
            output.say(f"Against the float64 reference: {counts}.")
        if self.verdicts["mismatch"]:
            output.say("`oplab explain STORE/CASE` looks for the cause of a mismatch.")


def _pair_rows(page: Sequence[Row]) -> list[Row]:
    return [
        {"case": row["case"], "backend": row["backend"], "other": other}
        | {"rows of " * isinstance(gap, int) + name: gap for name, gap in gaps.items()}
        for row in page
        for other, gaps in row["pairwise"].items()
        if row["backend"] < other
    ]
