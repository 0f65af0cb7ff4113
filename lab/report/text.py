"""The report as Markdown, for a pull request or an issue."""

from lab import output
from lab.compare import display
from lab.compare.rows import verdict_and_ratio
from lab.output import cell, markdown, markdown_table
from lab.report import contents, heat
from lab.report.contents import Report, Section

BAR_WIDTH = 24


def render(report: Report) -> str:
    totals = ", ".join(f"{count} {verdict}" for verdict, count in report.counts.most_common())
    columns = {"": "case"} | {f":{backend}": backend for backend in report.backends}
    matrix = [
        {f":{x.row['backend']}": verdict_and_ratio(x.row) for x in section.results}
        | {
            "": display.labelled(section.results[0].row)
            + "".join(f" ({x.row['verdict']})" for x in section.results if not x.row["backend"])
        }
        for section in report.listed
    ]
    legend = {level[2]: level[3].removeprefix("up to ") for level in heat.LEVELS}
    parts = [
        f"# oplab report: {markdown(report.title)}",
        f"**{report.headline}.** Runs: {totals or 'none'}.",
        *_model(report),
    ]
    if report.listed:
        parts += [
            "## Verdicts",
            f"Against {report.reference}. The figure is the worst error over what honest rounding "
            "allows: above 1 fails.",
            markdown_table(matrix, columns),
            "## Cases",
            "Heat maps are drawn for mismatches. The error over the allowance is at most: "
            + ", ".join(f"`{mark}` {bound}" for mark, bound in legend.items())
            + ". A blank was not sampled.",
            *contents.omissions(report),
        ]
    for section in report.listed:
        parts += _section(section)
    parts += ["## Devices and versions", markdown_table(report.machines())]
    return "\n\n".join(filter(None, parts)) + f"\n\nMade by oplab {output.version('pallas-fa')}.\n"


def _model(report: Report) -> list[str]:
    parts, (lines, columns) = [], report.layers.table()
    if report.skipped:
        reasons = [f"- {markdown(row['reason'])}" for row in report.skipped]
        parts += ["## Skipped calls", "\n".join(reasons)]
    parts += ["## Layers"] * bool(lines) + [*map(markdown, report.layers.sentences())]
    return [*parts, markdown_table(lines, columns)] if lines else parts


def _section(section: Section) -> list[str]:
    rows = [display.shown(result.row) for result in section.results]
    columns = {key: text for key, text in display.used_columns(rows).items() if key != "case"}
    table = markdown_table(rows, columns)
    parts = [f"### {markdown(section.name)}", markdown(section.summary), table]
    for result in section.results:
        if lines := contents.remarks(result):
            parts.append(f"**{markdown(result.row['backend'].strip() or 'case')}**")
            parts.append("\n".join(f"- {label}: {markdown(text)}" for label, text in lines))
        for each in result.maps if not result.row["ok"] else ():
            title = f"{each.tensor}: {each.lines} {each.down}s by {each.columns} {each.across}s"
            parts.append("\n".join(["```", title, *(f"|{line}|" for line in each.text()), "```"]))
    for timer, results in section.timed().items():
        slowest = results[-1].row["time_us"]
        bars = [
            {
                "backend": result.row["backend"],
                "device": result.row["device"],
                "median µs": result.row["time_us"],
                "quartiles": " to ".join(map(cell, result.quartiles_us or ())),
                f"measured {timer}": "█"
                * max(1, round(BAR_WIDTH * result.row["time_us"] / slowest)),
            }
            for result in results
        ]
        parts.append(markdown_table(bars))
    return parts
