"""Which tables there are, whether each still describes the code, and what remaking it takes."""

import ast

from experiments import EXPERIMENTS, needs, tables
from experiments.fingerprint import fingerprint, source_of
from lab import output

_PAGE = """\
# Results

`python -m experiments --index` writes this page. A table is `fresh` if the code that it measures
has not changed since it was made, `stale` if it has, and `never` if nobody has made it. The minutes
are rough guides, not measurements. [Reproducing a table](../docs/results.md) has the commands.

| table | question | status | needs | minutes |
| --- | --- | --- | --- | --- |
"""
_LINE = "| {link} | {question} | {status} | {needs} | {minutes} |\n"


def show(as_json: bool) -> None:
    listed = [row | {"can_run": not needs.lacking(row["name"])} for row in _rows()]
    if as_json:
        output.print_json(listed)
    else:
        keys = "name", "status", "needs", "can_run", "minutes", "question"
        output.print_rows(listed, {key: key.replace("_", " ") for key in keys})


def page() -> str:
    lines = []
    for row in _rows():
        link = "{name}" if row["status"] == "never" else "[{name}]({name}.md)"
        lines.append(_LINE.format(link=link.format(**row), **row))
    return _PAGE + "".join(lines)


def write() -> None:
    if tables.results_folder().is_dir():
        (tables.results_folder() / "README.md").write_text(page(), "utf-8")


def question(name: str) -> str:
    source = source_of(f"experiments.{EXPERIMENTS[name].script}").read_text("utf-8")
    return str(ast.get_docstring(ast.parse(source))).splitlines()[0]


def status(name: str) -> str:
    if not (table := tables.read(name)):
        return "never"
    return "fresh" if table.get("fingerprint") == fingerprint(name) else "stale"


def _rows() -> list[tables.Row]:
    return [
        {
            "name": name,
            "question": question(name),
            "status": status(name),
            "needs": needs.described(name),
            "minutes": experiment.minutes,
        }
        for name, experiment in EXPERIMENTS.items()
    ]
