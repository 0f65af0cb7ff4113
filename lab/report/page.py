"""The report as one HTML page, with no script and nothing to fetch. The layout is page.html."""

from collections.abc import Sequence

import jinja2

from lab import output
from lab.compare import display
from lab.compare.rows import AT_PARENT, Row
from lab.report import contents, heat, model
from lab.report.contents import Report, Result, Section

COLUMNS = (
    *("backend", "verdict", "ratio", "judged", "max_abs_error", "bits_repeat", "time_us", "speed"),
    *("flat", "ascend"),
)


def render(report: Report) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("lab.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        # Values look as they do in the terminal's table. A macro's result is HTML already.
        finalize=lambda value: value if hasattr(value, "__html__") else output.cell(value),
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html").render(
        report=report,
        version=output.version("pallas-fa"),
        legend=[(level[1], level[3]) for level in heat.LEVELS] + [heat.UNCHECKED[::2]],
        omissions=contents.omissions,
        remarks=contents.remarks,
        tone=_tone,
        runs=_runs,
        holds_numbers=lambda rows, key: any(isinstance(row.get(key), float) for row in rows),
        span=_span,
        model=model,
        places={section.name: place for place, section in enumerate(report.listed)},
    )


def _tone(verdict: str) -> str:
    """A verdict's CSS class."""
    tones = dict.fromkeys(("skipped", "estimate", AT_PARENT), "idle")
    return (tones | {"pass": "good", "mismatch": "bad"}).get(verdict, "warn")


def _runs(section: Section) -> tuple[list[Row], dict[str, str]]:
    """The rows and the headings of a case's table."""
    rows = [display.shown(x.row) | {"tone": _tone(x.row["verdict"])} for x in section.results]
    used = display.used_columns(rows)
    return rows, {key: used[key].replace(" us", " µs") for key in COLUMNS if key in used}


def _span(chart: Sequence[Result], low_us: float, high_us: float) -> str:
    """The CSS that places a stretch of time on a chart's axis."""
    # One stalled call must not flatten every bar.
    full = min(max(x.row["max_us"] for x in chart), 2 * max(x.row["time_us"] for x in chart))
    left, right = (100 * min(value / full, 1) for value in (low_us, high_us))
    return f"left:{left:.2f}%;width:{right - left:.2f}%"
