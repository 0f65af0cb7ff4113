"""Tables, JSON and progress. Whatever a cell holds stays text in every format.

Tables and JSON go to standard output; notes and progress go to standard error.
"""

import functools
import json
import math
import platform
import re
import sys
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import tabulate
from rich import progress
from rich.console import Console

type Row = Mapping[str, Any]
# Row keys in order, or row key -> heading.
type Columns = Sequence[str] | Mapping[str, str] | None

_MARKDOWN_SPECIALS = re.compile(r"[\\`*\[\]|~$#!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|@")
_HTML_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
# The folders of an absolute path. A folder's name may be a few words, as "My Drive".
_WORD = r"""(?:[^\s/'"`:;<>|]|\b'\b)+"""
_FOLDERS = re.compile(rf"(?:(?<=file:)//|(?<![\w./~)\]]))/(?:{_WORD}(?: {_WORD}){{0,3}}/)+")
tabulate.MIN_PADDING = 0  # a column is as wide as its heading, and no wider
_TERMINAL = Console(stderr=True, soft_wrap=True, markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    """`text` on one line, with control characters (terminal escapes too) spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float | np.floating):
        is_whole = 1000 <= abs(float(value)) < 1e9
        return f"{value:.0f}" if is_whole else f"{value:.3g}".replace("1e+03", "1000")
    if isinstance(value, list | tuple):
        return ("; " if any(isinstance(x, str) for x in value) else ", ").join(map(cell, value))
    return printable(str(value))


def markdown(text: str) -> str:
    """`text` as Markdown that shows exactly that text."""
    return _MARKDOWN_SPECIALS.sub(r"\\\g<0>", printable(text)).translate(_HTML_ENTITIES)


def without_folders[T](value: T) -> T:
    """For a file that is sent on: each absolute path in any text of `value` is cut to its name."""
    scrubbed: Any = value
    if isinstance(value, str):
        scrubbed = _FOLDERS.sub("", value)
    elif isinstance(value, dict):
        scrubbed = {key: without_folders(item) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        scrubbed = [without_folders(item) for item in value]
    return scrubbed


def plain(value: object) -> Any:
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
    encoding = sys.stdout.encoding or "utf-8"
    lines = "\n".join(map(printable, text.split("\n")))
    print(lines.encode(encoding, "backslashreplace").decode(encoding))


def note(text: str) -> None:
    """Prints lines on standard error, which keeps them out of `--json`."""
    print("\n".join(map(printable, text.split("\n"))), file=sys.stderr, flush=True)


def size(count: float) -> str:
    """A number of bytes, for people."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024:
            return f"{count:.1f} {unit}".replace(".0 B", " B")
        count /= 1024
    return f"{count:.3g} PiB"


@functools.cache
def version(distribution: str) -> str:
    """An installed distribution's version. Ours is known in a plain checkout too."""
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        project = Path(__file__).resolve().parent.parent / "pyproject.toml"
        if distribution == "pallas-fa" and project.exists():
            return str(tomllib.loads(project.read_text("utf-8"))["project"]["version"])
        return "not installed"


def versions(*distributions: str) -> dict[str, str]:
    """For a run: those of Python, of ours and of these."""
    ours = {name: version(name) for name in ("pallas-fa", *distributions)}
    return {"python": platform.python_version(), **ours}


class Progress:
    """Counts work on standard error: a live bar on a terminal, else a line now and then."""

    QUIET_S = 5.0

    def __init__(self, label: str, total: int | None = None) -> None:
        self._bar = progress.Progress(
            label,
            progress.BarColumn(20),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            progress.TextColumn("{task.description}", markup=False),
            console=_TERMINAL,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),  # a piped table or JSON must reach its pipe
            disable=not sys.stderr.isatty(),
        )
        self._bar.add_task("", total=total)
        self._label, self._task, self._logged_s = label, self._bar.tasks[0], 0.0

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def advance(self, item: str = "") -> None:
        task, seconds = self._task, self._task.elapsed or 0.0
        self._bar.update(task.id, advance=1, description=printable(item)[:40])
        if self._bar.disable and seconds - self._logged_s >= self.QUIET_S:
            self._logged_s = seconds
            count = f"{task.completed}/{task.total}".removesuffix("/None")
            note(f"{self._label}: {count}, {seconds:.0f} s  {item}".rstrip())

    def __exit__(self, *_: object) -> None:
        self._bar.live.stop()


def track[T](label: str, items: Sequence[T]) -> Iterator[T]:
    """`items`, with their progress shown."""
    with Progress(label, len(items)) as shown:
        for item in items:
            yield item
            shown.advance(item if isinstance(item, str) else "")


def _table(rows: Sequence[Row], columns: Columns, style: str, escape: Callable[[str], str]) -> str:
    keys = columns or (key for row in rows for key in row)
    headings = columns if isinstance(columns, Mapping) else {key: key for key in keys}
    numeric = [any(is_number(row.get(key)) for row in rows) for key in headings]
    table = tabulate.tabulate(
        [[escape(cell(row.get(key))) for key in headings] for row in rows],
        [escape(cell(heading)) for heading in headings.values()],
        tablefmt=style,
        disable_numparse=True,
        colalign=["right" if number else "left" for number in numeric] if rows else None,
    )
    return "\n".join(line.rstrip() for line in table.split("\n"))


def is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)
