"""Rows as files: JUnit XML for a CI job, and CSV for a spreadsheet."""

import collections
import contextlib
import csv
import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO
from xml.etree.ElementTree import Element, ElementTree, SubElement
from xml.sax.saxutils import XMLGenerator
from xml.sax.xmlreader import AttributesImpl

from lab.compare.rows import Row
from lab.output import cell, is_number, printable, without_folders
from npu_runner.core.files import Replacement

_ELEMENTS = {"skipped": "skipped", "estimate": "skipped", "pass": None}
_ELEMENTS |= dict.fromkeys(("mismatch", "regression", "blind", "sampled"), "failure")
_TOTALS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
_FIGURES = (
    *("ratio", "ascend_rule", "max_abs_error", "time_us", "timer", "device", "sampled"),
    *("blind_to", "rows", "rows_judged", "bits_repeat", "ascend_rule_too_strict", "speedup"),
    *("module", "blind_to_16_bit"),
)


_CSV_COLUMNS = ("case", "backend", "verdict", "reason", *_FIGURES)
_FORMULA_STARTS = ("=", "+", "-", "@")


@contextlib.contextmanager
def _whole(flag: str, path: Path) -> Iterator[BinaryIO]:
    """The file appears at the end, whole."""
    if path.is_dir():
        raise ValueError(f"{flag} {path} is a folder; name a file")
    with Replacement(path.parent) as files, files.open(path.name) as file:
        yield file


@contextlib.contextmanager
def spreadsheet(path: Path) -> Iterator[Callable[[Row], object]]:
    """Gives a function that adds a row."""
    # Excel needs the byte order mark to read UTF-8.
    with _whole("--csv", path) as file, io.TextIOWrapper(file, "utf-8-sig", newline="") as text:
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(_CSV_COLUMNS)
        yield lambda row: writer.writerow(csv_cell(row.get(key)) for key in _CSV_COLUMNS)


def csv_cell(value: object) -> object:
    """Numbers in full. Text that a spreadsheet would run as a formula gets a leading quote."""
    if is_number(value):
        return value
    text = cell(without_folders(value))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text


@contextlib.contextmanager
def junit(path: Path) -> Iterator[Callable[[Row], None]]:
    """Gives a function that adds a row as a test."""
    counts: collections.Counter[str | None] = collections.Counter()
    # The totals come first, and memory must stay flat.
    with _whole("--junit", path) as file, tempfile.TemporaryFile() as tests:

        def add(row: Row) -> None:
            counts[kind := _ELEMENTS.get(row["verdict"], "error")] += 1
            ElementTree(_test(without_folders(row), kind)).write(tests, "utf-8")

        yield add
        totals = {name: str(counts[kind]) for name, kind in _TOTALS.items()}
        totals["tests"] = str(counts.total())
        xml = XMLGenerator(file, "utf-8")
        xml.startDocument()
        xml.startElement("testsuites", AttributesImpl(totals))
        xml.startElement("testsuite", AttributesImpl({"name": "oplab", **totals}))
        tests.seek(0)
        shutil.copyfileobj(tests, file)
        xml.endElement("testsuite")
        xml.endElement("testsuites")


def _test(row: Row, kind: str | None) -> Element:
    case, backend = printable(row["case"]), cell(row["backend"] or "case")
    test = Element("testcase", classname=case, name=backend)
    properties = SubElement(test, "properties")
    for key in _FIGURES:
        if row.get(key) not in (None, []):
            SubElement(properties, "property", name=key, value=cell(row[key]))
    if kind:
        message = printable(f"{row['verdict']}: {row['reason']}")
        SubElement(test, kind, message=message).text = message
    return test
