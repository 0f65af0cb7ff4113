"""Tables, JSON and progress. Whatever a cell holds stays text in every format.

Tables and JSON go to standard output; notes and progress go to standard error.
"""

import csv
import io
import json
import math
import re
import sys
import time
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

type Row = Mapping[str, Any]
# Row keys in order, or row key -> heading.
type Columns = Sequence[str] | Mapping[str, str] | None

_MARKDOWN_SPECIALS = re.compile(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@")
_HTML_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_FORMULA_STARTS = ("=", "+", "-", "@")


def printable(text: str) -> str:
    """`text` on one line, with control characters (terminal escapes too) spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float | np.floating):
        return (
            f"{value:.0f}"
            if 1000 <= abs(float(value)) < 1e9
            else f"{value:.3g}".replace("1e+03", "1000")
        )
    if isinstance(value, list | tuple):
        return ("; " if any(isinstance(x, str) for x in value) else ", ").join(map(cell, value))
    return printable(str(value))


def markdown(text: str) -> str:
    """`text` as Markdown that shows exactly that text."""
    return _MARKDOWN_SPECIALS.sub(r"\\\g<0>", printable(text)).translate(_HTML_ENTITIES)


def plain(value: Any) -> Any:
    """`value` as strict JSON data: NaN and infinities become the strings "nan", "inf", "-inf"."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, Path) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value


def text_table(rows: Sequence[Row], columns: Columns = None) -> str:
    return _table(rows, columns, "simple", str)


def markdown_table(rows: Sequence[Row], columns: Columns = None) -> str:
    return _table(rows, columns, "github", markdown)


def csv_line(values: Iterable[Any]) -> str:
    """Numbers in full. Text that a spreadsheet would run as a formula gets a leading quote."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerow(map(_csv_cell, values))
    return buffer.getvalue()


def print_json(rows: Iterable[Row]) -> None:
    """A JSON list with one row a line, written as the rows come."""
    opening = "["
    for row in rows:
        print(opening, json.dumps(plain(row)), sep="\n", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def print_rows(rows: Iterable[Row], columns: Columns = None, *, as_json: bool = False) -> None:
    """The chosen columns as a table, or every key of every row as JSON."""
    if as_json:
        print_json(rows)
    else:
        say(text_table(list(rows), columns))


def say(text: str = "") -> None:
    """Prints lines on standard output, in whatever encoding that has."""
    _clear_progress()
    encoding = sys.stdout.encoding or "utf-8"
    lines = "\n".join(map(printable, text.split("\n")))
    print(lines.encode(encoding, "backslashreplace").decode(encoding))


def note(text: str) -> None:
    """Prints lines on standard error, which keeps them out of `--json`."""
    _clear_progress()
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


def size(count: float) -> str:
    """A number of bytes, for people."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{count:.1f} {unit}".replace(".0 B", " B")
        count /= 1024
    return f"{count:.3g} PiB"


def version(distribution: str) -> str:
    """An installed distribution's version. Ours is known in a plain checkout too."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        project = Path(__file__).resolve().parent.parent / "pyproject.toml"
        if distribution == "pallas-fa" and project.exists():
            return str(tomllib.loads(project.read_text("utf-8"))["project"]["version"])
        return "not installed"


class Progress:
    """Counts work on standard error: one live line on a terminal, else a line now and then."""

    QUIET_S = 5.0

    def __init__(self, label: str, total: int | None = None) -> None:
        self._label, self._total, self._done = label, total, 0
        self._started = self._shown = time.monotonic()
        self._live = sys.stderr.isatty()

    def __enter__(self) -> "Progress":
        self._show("")
        return self

    def advance(self, item: str = "") -> None:
        self._done += 1
        self._show(item)

    def __exit__(self, *_: object) -> None:
        _clear_progress()

    def _show(self, item: str) -> None:
        now = time.monotonic()
        count = self._done if self._total is None else f"{self._done}/{self._total}"
        line = f"{self._label}: {count}, {now - self._started:.0f} s  {item}"
        if self._live:
            print(f"\r\x1b[K{printable(line)[:79]}\r", end="", file=sys.stderr, flush=True)
        elif now - self._shown >= self.QUIET_S:
            self._shown = now
            note(line.rstrip())


def _clear_progress() -> None:
    if sys.stderr.isatty():
        print("\x1b[K", end="", file=sys.stderr, flush=True)


def _headings(rows: Sequence[Row], columns: Columns) -> Mapping[str, str]:
    if isinstance(columns, Mapping):
        return columns
    return {key: key for key in columns or (key for row in rows for key in row)}


def _table(rows: Sequence[Row], columns: Columns, style: str, escape: Any) -> str:
    headings = _headings(rows, columns)
    numeric = [any(_is_number(row.get(key)) for row in rows) for key in headings]
    table = tabulate(
        [[escape(cell(row.get(key))) for key in headings] for row in rows],
        [escape(cell(heading)) for heading in headings.values()],
        tablefmt=style,
        disable_numparse=True,
        colalign=["right" if number else "left" for number in numeric] if rows else None,
    )
    return "\n".join(line.rstrip() for line in table.split("\n"))


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def _csv_cell(value: Any) -> Any:
    if _is_number(value):
        return value
    text = cell(value)
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
