"""Rows as a JUnit XML file, for a CI job."""

import collections
import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement
from xml.sax.saxutils import XMLGenerator
from xml.sax.xmlreader import AttributesImpl

from lab.compare.rows import Row
from lab.output import cell, printable, without_folders
from npu_runner.core.files import Replacement

_ELEMENTS = {"skipped": "skipped", "estimate": "skipped", "pass": None}
_ELEMENTS |= dict.fromkeys(("mismatch", "regression", "blind", "sampled"), "failure")
_TOTALS = {"failures": "failure", "errors": "error", "skipped": "skipped"}
FIGURES = (
    *("ratio", "ascend_rule", "max_abs_error", "time_us", "timer", "device", "sampled"),
    *("blind_to", "rows", "rows_judged", "bits_repeat", "ascend_rule_too_strict", "speedup"),
    *("module", "blind_to_16_bit"),
)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Callable[[Row], None]]:
    """Gives a function that adds a row as a test. The file appears at the end, whole."""
    if path.is_dir():
        raise ValueError(f"--junit {path} is a folder; name a file")
    counts: collections.Counter[str | None] = collections.Counter()
    with (
        Replacement(path.parent) as files,
        files.open(path.name) as file,
        tempfile.TemporaryFile() as tests,  # the totals come first, and memory must stay flat
    ):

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
    test = Element(
        "testcase", classname=printable(row["case"]), name=cell(row["backend"] or "case")
    )
    properties = SubElement(test, "properties")
    for key in FIGURES:
        if row.get(key) not in (None, []):
            SubElement(properties, "property", name=key, value=cell(row[key]))
    if kind:
        message = printable(f"{row['verdict']}: {row['reason']}")
        SubElement(test, kind, message=message).text = message
    return test
