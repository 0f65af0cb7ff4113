"""The report as one HTML page, with no script and nothing to fetch.

The page is built as a tree of elements, so whatever a user wrote is serialised as text.
"""

from collections.abc import Sequence
from importlib import resources
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from lab import output
from lab.compare import Row, display
from lab.output import cell
from lab.report import contents, heat
from lab.report.contents import Report, Result, Section

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
MAX_SEQUENCE_TICKS = 32
OPEN_SECTIONS = 12
COLUMNS = (
    "backend",
    "verdict",
    "ratio",
    "ascend",
    "max_abs_error",
    "time_us",
    "tflops",
    "gb_per_s",
    "compile_s",
)


def _add(parent: Element, tag: str, text: Any = None, kind: str = "", **attributes: str) -> Element:
    given = {key: output.printable(value) for key, value in attributes.items()}
    element = SubElement(parent, tag, given | ({"class": kind} if kind else {}))
    element.text = None if text is None else cell(text)
    return element


def _tone(row: Row) -> str:
    return {"pass": "good", "mismatch": "bad", "skipped": "idle"}.get(row["verdict"], "warn")


def render(report: Report) -> str:
    page = Element("html", lang="en")
    head = _add(page, "head")
    _add(head, "meta", charset="utf-8")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy", "content": POLICY})
    _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    _add(head, "title", f"oplab report: {report.title}")
    _add(head, "style").text = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    body = _add(_add(page, "body"), "main")
    _add(body, "p", f"oplab report · {report.title}", "eyebrow")
    _add(body, "h1", report.headline)
    totals = _add(body, "p", kind="totals")
    for verdict, count in report.counts.most_common():
        _add(totals, "span", f"{count} {verdict}", f"chip {_tone({'verdict': verdict})}")

    _add(body, "h2", "Verdicts")
    _add(
        body,
        "p",
        "Against the float64 reference. The figure is the worst error over what honest rounding "
        "allows: above 1 fails.",
        "hint",
    )
    _matrix(body, report)
    _add(body, "h2", "Cases")
    _legend(body)
    for note in contents.omissions(report):
        _add(body, "p", note, "hint")
    for number, section in enumerate(report.sections):
        _section(body, section, number)
    _add(body, "h2", "Devices and versions")
    _table(
        body, report.machines(), {key: key for key in ("backend", "device", "versions", "called")}
    )
    _add(body, "p", f"Made by oplab {output.version('pallas-fa')}.", "hint")
    return f"<!doctype html>\n{tostring(page, 'unicode', method='html')}\n"


def _table(parent: Element, rows: Sequence[Row], columns: dict[str, str]) -> None:
    table = _add(_add(parent, "div", kind="scroll"), "table")
    kinds = {
        key: "number" * any(isinstance(row.get(key), float) for row in rows) for key in columns
    }
    line = _add(_add(table, "thead"), "tr")
    for key, heading in columns.items():
        _add(line, "th", heading, kinds[key])
    body = _add(table, "tbody")
    for row in rows:
        line = _add(body, "tr")
        for key in columns:
            if key == "verdict":
                _add(_add(line, "td"), "span", row[key], f"chip {row['tone']}")
            else:
                _add(line, "td", row.get(key), kinds[key] or key)


def _matrix(parent: Element, report: Report) -> None:
    table, backends = (
        _add(_add(parent, "div", kind="scroll tall"), "table", kind="matrix"),
        report.backends,
    )
    line = _add(_add(table, "thead"), "tr")
    for heading in ("case", *backends):
        file, is_function, function = heading.rpartition(".py:")
        box = _add(line, "th", function, scope="col")
        if is_function:
            _add(box, "small", f"{file}.py")
    body = _add(table, "tbody")
    for number, section in enumerate(report.sections):
        line, results = _add(body, "tr"), {x.row["backend"]: x for x in section.results}
        _add(_add(line, "th", scope="row"), "a", section.name, href=f"#case-{number}")
        if whole := results.get(""):
            row = whole.row
            _add(
                line,
                "td",
                f"{row['verdict']}: {row['reason']}",
                _tone(row),
                colspan=str(max(len(backends), 1)),
            )
            continue
        for backend in backends:
            if (result := results.get(backend)) is None:
                _add(line, "td", "–", "idle")
                continue
            row = result.row
            box = _add(line, "td", kind=_tone(row), title=row["reason"])
            _add(box, "b", row["verdict"])
            _add(box, "span", " ".join([cell(row["ratio"]), "sampled" * bool(row["sampled"])]))
            if result.explanation:
                causes = " + ".join(cause.name for cause in result.explanation.causes)
                likely = "likely " * (result.explanation.result == "likely")
                _add(box, "small", likely + causes or "cause unknown")


def _legend(parent: Element) -> None:
    legend = _add(parent, "p", "Error over allowance:", "legend hint")
    for colour, text in [(level[1], level[3]) for level in heat.LEVELS] + [heat.UNCHECKED[::2]]:
        _add(_add(legend, "span"), "i", style=f"background:{colour}").tail = text


def _section(parent: Element, section: Section, number: int) -> None:
    box = _add(parent, "details", kind="case" if section.ok else "case failing")
    if number < OPEN_SECTIONS:
        box.set("open", "")
    title = _add(box, "summary")
    _add(title, "b", section.name)
    _add(title, "span", section.summary, "hint")
    # Browsers open a closed section when a link leads inside it.
    inside = _add(box, "div", kind="inside", id=f"case-{number}")
    rows = [display.shown(x.row) | {"tone": _tone(x.row)} for x in section.results]
    used = display.used_columns(rows)
    _table(inside, rows, {key: used[key].replace(" us", " µs") for key in COLUMNS if key in used})
    for result in sorted(section.results, key=lambda x: x.row["ok"]):
        if lines := contents.remarks(result):
            remark = _add(inside, "div", kind=f"remark {_tone(result.row)}")
            _add(remark, "h3", result.row["backend"] or "case")
            terms, last = _add(remark, "dl"), ""
            for label, text in lines:
                _add(terms, "dt", "" if label == last else label)
                _add(terms, "dd", text, "cause" * (label in ("Cause", "Likely")))
                last = label
    if any(result.maps for result in section.results):
        maps = _add(inside, "div", kind="maps")
        for result in section.results:
            for each in result.maps:
                _heat_map(maps, result.row["backend"], each)
    for timer, results in section.timed().items():
        _bars(inside, timer, results)


def _heat_map(parent: Element, backend: str, each: heat.HeatMap) -> None:
    figure = _add(parent, "figure")
    _add(_add(figure, "figcaption"), "b", backend).tail = f" {each.tensor}"
    plot = _add(figure, "div", kind="plot")
    down = _add(plot, "div", kind="down")
    _add(down, "span", f"{each.down} 0")
    _add(down, "span", each.lines - 1 or None)
    frame = _add(
        plot, "div", kind="frame", style=f"height:{min(max(9 * len(each.levels), 36), 128)}px"
    )
    _add(
        frame,
        "img",
        src=each.png(),
        alt=f"errors in {each.tensor}, by {each.down} and {each.across}",
    )
    for start in each.starts[1:] if len(each.starts) <= MAX_SEQUENCE_TICKS else ():
        _add(frame, "i", style=f"left:{100 * start / each.columns:.2f}%")
    across = _add(plot, "div", kind="across")
    several = f"s of {len(each.starts)} sequences, end to end" * (len(each.starts) > 1)
    for text in (0, each.across + several, each.columns - 1):
        _add(across, "span", text)


def _bars(parent: Element, timer: str, results: list[Result]) -> None:
    heading = _add(parent, "h3", f"Measured {timer}")
    _add(heading, "span", " median, with the quartiles and the range", "hint")
    chart = _add(parent, "div", kind="bars")
    # One stalled call must not flatten every bar.
    full = min(max(x.row["max_us"] for x in results), 2 * max(x.row["time_us"] for x in results))
    for result in results:
        row = result.row
        _add(_add(chart, "div", row["backend"]), "small", row["device"])
        track = _add(
            chart, "div", kind="track", title=f"{cell(row['min_us'])} to {cell(row['max_us'])} µs"
        )
        for kind, (low, high) in (
            (f"bar {_tone(row)}", (0.0, row["time_us"])),
            ("range", (row["min_us"], row["max_us"])),
            ("quartiles", result.quartiles_us or (0.0, 0.0)),
        ):
            left, right = (100 * min(value / full, 1) for value in (low, high))
            _add(track, "i", kind=kind, style=f"left:{left:.2f}%;width:{right - left:.2f}%")
        figure = _add(chart, "div", f"{cell(row['time_us'])} µs", "number")
        _add(figure, "small", f"IQR {cell(row['spread_us'])}" + ", wrong result" * (not row["ok"]))
