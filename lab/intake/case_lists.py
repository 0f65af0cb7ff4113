"""Lists of cases, one a row, as CSV or JSON Lines. Its op says what a row means."""

import os
from pathlib import Path

from lab import records
from lab.cases import Recipe
from lab.intake.text import read_text
from lab.ops import parts
from lab.records import BadRow

MAX_ROWS_NAMED = 20
DEFAULT_SEED = 42


def read_case_list(path: str | os.PathLike[str], seed: int = DEFAULT_SEED) -> list[Recipe]:
    """Every case of the list; ValueError, naming each bad row's line and column, if any is bad."""
    cases, problems = read_rows(path, seed)
    if problems:
        raise ValueError(summarize(path, problems))
    return cases


def read_rows(
    path: str | os.PathLike[str], seed: int = DEFAULT_SEED
) -> tuple[list[Recipe], list[str]]:
    """The list's good cases, and what is wrong with each of its other rows."""
    text = read_text(path)
    if not text.strip():
        raise ValueError(f"{path} is empty")
    readers = [module.READER for module in parts("listed_case")]
    marks = tuple(column for reader in readers for column in reader.columns)
    rows = records.json_records(text) if records.is_json(text) else records.csv_records(text, marks)
    cases: dict[str, Recipe] = {}
    problems = []
    try:
        for row in rows:
            try:
                if isinstance(row, BadRow):
                    raise row
                reader = max(readers, key=lambda each: len(row.cells.keys() & each.columns))
                case = reader.parse(row, Path(path).name, seed)
                # Some file systems ignore case, and a store is copied between machines.
                first = cases.setdefault(case.name.casefold(), case)
                if not is_same(first, case):
                    raise row[next(filter(row.cells.get, reader.names))].error(
                        f"line {first.source['line']} gives the name {first.name!r} to another "
                        "case; rename one"
                    )
            except BadRow as error:
                problems.append(str(error))
    except BadRow as error:
        raise ValueError(f"{path}: {error}") from None
    if not cases and not problems:
        raise ValueError(f"{path} lists no cases")
    return list(cases.values()), problems


def summarize(path: str | os.PathLike[str], problems: list[str]) -> str:
    lines = [f"{path}, {problem}" for problem in problems[:MAX_ROWS_NAMED]]
    if len(problems) > MAX_ROWS_NAMED:
        lines.append(f"and {len(problems) - MAX_ROWS_NAMED} more bad rows")
    return "\n".join(lines)


def is_same(one: Recipe, other: Recipe) -> bool:
    return one is other or _content(one) == _content(other)


def _content(case: Recipe) -> object:
    tensors = {key: x.tolist() if hasattr(x, "tolist") else x for key, x in case.tensors.items()}
    return case.name, case.params, tensors
