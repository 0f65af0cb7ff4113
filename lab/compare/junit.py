"""Rows as a JUnit XML file, for a CI job."""

import collections
import contextlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, tostring

from lab.compare.rows import Row
from lab.output import cell, printable
from npu_runner.core.files import Replacement

_ELEMENTS = {"skipped": "skipped", "estimate": "skipped", "pass": None}
_ELEMENTS |= dict.fromkeys(("mismatch", "regression", "blind", "sampled"), "failure")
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
        tempfile.TemporaryFile() as body,
    ):

        def add(row: Row) -> None:
            kind = _ELEMENTS.get(row["verdict"], "error")
            counts[kind] += 1
            body.write(tostring(_test(row, kind), "utf-8") + b"\n")

        yield add
        totals = (
            f'tests="{counts.total()}" failures="{counts["failure"]}" errors="{counts["error"]}" '
            f'skipped="{counts["skipped"]}"'
        )
        opening = f'<?xml version="1.0" encoding="utf-8"?>\n<testsuites {totals}>\n'
        file.write(f'{opening}<testsuite name="oplab" {totals}>\n'.encode())
        body.seek(0)
        shutil.copyfileobj(body, file)
        file.write(b"</testsuite>\n</testsuites>\n")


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
