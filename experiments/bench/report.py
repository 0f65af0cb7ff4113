"""From a contest's outcomes to a table: its rows, their summaries, and who is missing."""

import argparse
import fnmatch
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from experiments import tables
from experiments.bench.case import Case
from experiments.bench.contest import CALLS, ROUNDS, Outcome
from experiments.tables import Row
from lab import output

METHOD = (
    "Measured in one run: device time (CUPTI) of every kernel that the call launches, the median "
    f"of {ROUNDS * CALLS} calls in {ROUNDS} rounds that alternate between the contenders. The "
    "driver's own copies and memsets count on neither side. All get "
    "the same normal random inputs, each in the layout that it likes best, and their results are "
    "checked against ours."
)
_SUMMARY = {"group": "cases", "peers": "best peer", "mean": "geometric mean", "least": "least"}


def row(outcome: Outcome) -> Row:
    """A case in which ours failed has an "error". A peer that failed is in "absent"."""
    case, us, best = outcome.case, outcome.us, outcome.best_peer
    named = {"case": case.name, "group": case.group}
    if "ours" in outcome.absent:
        return named | {"error": outcome.absent["ours"]}
    agreed = [outcome.differences[name] for name in outcome.judges(outcome.present)]
    return named | {
        **{f"{name}_us": us.get(name) for name in case.contenders},
        "spread_us": max(outcome.samples["ours"]) - min(outcome.samples["ours"]),
        "best_peer": best,
        "ratio": best and us[best] / us["ours"],
        "difference": max(agreed, default=None),
        "absent": outcome.absent,
    }


def times(rows: Sequence[Row], peers: Sequence[str]) -> dict[str, str]:
    """The columns of ours, of the peers that ran, and of their ratio."""
    ran = [name for name in peers if any(each.get(f"{name}_us") for each in rows)]
    return {f"{name}_us": f"{name} µs" for name in ("ours", *ran)} | {"ratio": "best peer ÷ ours"}


def summary(rows: Sequence[Row]) -> list[str]:
    """A group's ratios count only if all of its cases have one."""
    lines = []
    for group in dict.fromkeys(each["group"] for each in rows if each["group"]):
        own = [each for each in rows if each["group"] == group]
        line: Row = {"group": f"{group} ({len(own)})", "peers": "not all were measured"}
        if all(ratios := [each.get("ratio") or 0.0 for each in own]):
            line["peers"] = ", ".join(dict.fromkeys(each["best_peer"] for each in own))
            line |= {"mean": statistics.geometric_mean(ratios), "least": min(ratios)}
        lines.append(line)
    return [f"Best peer ÷ ours:\n\n{output.markdown_table(lines, _SUMMARY)}"] if lines else []


def gaps(rows: Sequence[Row]) -> list[str]:
    lines = [f"{each['case']} failed: {each['error']}" for each in rows if "error" in each]
    absent: dict[tuple[str, str], list[str]] = {}
    for each in rows:
        for peer_and_reason in each.get("absent", {}).items():
            absent.setdefault(peer_and_reason, []).append(each["case"])
    lines += [f"{p} did not run {'; '.join(c)}: {why}" for (p, why), c in absent.items()]
    unchecked = [each["case"] for each in rows if each.get("difference", 0) is None]
    return lines + [f"Nothing could check ours in {'; '.join(unchecked)}"] * bool(unchecked)


def versions(outcomes: Sequence[Outcome]) -> dict[str, str]:
    found = (facts["versions"] for each in outcomes for facts in each.facts.values())
    return dict(sorted(item for each in found for item in each.items()))


def choose(name: str, cases: Sequence[Case], argv: Sequence[str]) -> list[Case]:
    """The cases that the command line asks for."""
    parser: argparse.ArgumentParser = tables.parser(name)
    parser.add_argument(
        "patterns", nargs="*", metavar="CASE", help="a name or a pattern; with any, it only prints"
    )
    patterns, names = parser.parse_args(argv).patterns, [case.name for case in cases]
    if unknown := [each for each in patterns if not fnmatch.filter(names, each)]:
        parser.error(f"no case matches {unknown[0]!r}; there are: {'; '.join(names)}")
    tables.require(name)
    chosen = {name for each in patterns or ["*"] for name in fnmatch.filter(names, each)}
    return [case for case in cases if case.name in chosen]


def finish(
    name: str,
    title: str,
    rows: Sequence[Row],
    columns: Mapping[str, str],
    *,
    keep_table: bool = False,
    notes: Sequence[str] = (),
    **about: Any,
) -> int:
    """Prints the rows, and writes the table unless told to keep it. Returns the exit status."""
    notes = [*summary(rows), *tables.bullets(gaps(rows)), *notes]
    if keep_table:
        output.say(output.text_table(rows, columns))
    else:
        tables.write(name, title, rows, columns, notes=notes, **about)
    output.say("\n\n".join(["", *notes]))
    return int(any("error" in each for each in rows))
