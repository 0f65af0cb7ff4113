"""Rows as a JUnit XML file, for a CI job."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from lab.compare.rows import Row
from lab.output import cell, printable, without_folders
from npu_runner.core.files import Replacement

_ELEMENTS = {"skipped": "skipped", "estimate": "skipped", "pass": None}
_ELEMENTS |= dict.fromkeys(("mismatch", "regression", "blind", "sampled"), "failure")
_TOTALS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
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
    suites = Element("testsuites")
    suite = SubElement(suites, "testsuite", name="oplab")
    with Replacement(path.parent) as files, files.open(path.name) as file:
        yield lambda row: suite.append(_test(without_folders(row)))
        for total, tag in _TOTALS.items():
            for element in (suites, suite):
                element.set(total, str(len(suite.findall(f".//{tag}"))))
        ElementTree(suites).write(file, "utf-8", xml_declaration=True)


def _test(row: Row) -> Element:
    test = Element(
        "testcase", classname=printable(row["case"]), name=cell(row["backend"] or "case")
    )
    properties = SubElement(test, "properties")
    for key in FIGURES:
        if row.get(key) not in (None, []):
            SubElement(properties, "property", name=key, value=cell(row[key]))
    if kind := _ELEMENTS.get(row["verdict"], "error"):
        message = printable(f"{row['verdict']}: {row['reason']}")
        SubElement(test, kind, message=message).text = message
    return test
