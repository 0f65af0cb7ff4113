"""Rows as a CSV file, for a spreadsheet."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from lab.compare.junit import FIGURES
from lab.compare.rows import Row
from lab.output import csv_line, without_folders
from npu_runner.core.files import Replacement

_COLUMNS = ("case", "backend", "verdict", "reason", *FIGURES)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Callable[[Row], object]]:
    """Gives a function that adds a row. The file appears at the end, whole."""
    if path.is_dir():
        raise ValueError(f"--csv {path} is a folder; name a file")
    with Replacement(path.parent) as files, files.open(path.name) as file:
        file.write(csv_line(_COLUMNS).encode("utf-8-sig"))  # Excel needs the mark to read UTF-8
        yield lambda row: file.write(
            csv_line(without_folders(row.get(x)) for x in _COLUMNS).encode()
        )
