"""Lists of attention cases in Ascend's terms: JSON Lines, and the CSV of Huawei's test kit."""

import difflib
import os
from collections.abc import Iterable
from pathlib import Path

from lab.cases import Recipe
from lab.intake import records
from lab.intake.listed_case import FIELDS, INDEX_FIELDS, parse_case
from lab.intake.records import BadRow, Cell, Record, canonical_key, shorten
from lab.intake.text import read_text

# The order of the tensors in a row of Huawei's CSV.
KIT_TENSORS = ("q", "k", "v", "block_table", *INDEX_FIELDS, "sinks", "attn_mask", "metadata")
# These follow from the shapes and lengths, or steer only the vendor's own harness.
KIT_DERIVED = frozenset(
    {"batch_size", "max_seqlen_q", "max_seqlen_kv", "block_size", "head_dim", "head_dim_v"}
    | {"num_heads_q", "num_heads_kv", "deterministic", "is_grad_enabled"}
)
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
    marks = ("tensor_view_shapes", "testcase_name", "q_shape")
    rows = records.json_records(text) if records.is_json(text) else records.csv_records(text, marks)
    cases: dict[str, Recipe] = {}
    problems = []
    try:
        for row in rows:
            try:
                if isinstance(row, BadRow):
                    raise row
                case = _case(row, Path(path).name, seed)
                # Some file systems ignore case, and a store is copied between machines.
                first = cases.setdefault(case.name.casefold(), case)
                if not is_same(first, case):
                    raise row["name" if "name" in row.cells else "testcase_name"].error(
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


def _case(row: Record, file_name: str, seed: int) -> Recipe:
    notes: list[str] = []
    if row.cells.keys() & {"tensor_view_shapes", "testcase_name"}:
        row = _from_kit(row, notes)
    else:
        for key, cell in row.cells.items():
            if key and key not in FIELDS:
                _pass_over(key, cell, FIELDS - row.cells.keys(), notes)
    return parse_case(row, file_name, seed, notes)


def _pass_over(key: str, cell: Cell, missing: Iterable[str], notes: list[str]) -> None:
    """An unknown key is only noted, unless passing over it would change the case."""
    if cell.value in (None, 0, ""):
        return
    if close := difflib.get_close_matches(key, sorted(missing), 1, 0.85):
        raise cell.error(f"unknown key {key!r}; did you mean {close[0]!r}?")
    if key.startswith("dropout"):
        raise cell.error(f"{key}={shorten(cell.value)} is not supported; set it to 0")
    notes.append(f"{key} is not used")


def _from_kit(row: Record, notes: list[str]) -> Record:
    """A row of Huawei's CSV under the keys of the JSON Lines form."""
    api = row["api_name"]
    if api.value and not _is_forward_attention(str(api.value)):
        raise api.error(f"{shorten(api.value)} is not flash_attn, the only op that a list can hold")
    for key in ("tensor_view_shapes", "tensor_dtypes", "attributes"):
        if row[key].value is None:
            raise row[key].error("this cell is empty or missing")
    shapes, dtypes = _per_tensor(row["tensor_view_shapes"]), _per_tensor(row["tensor_dtypes"])
    if len({str(dtypes[name].value).lower() for name in "qkv"} - {"none"}) > 1:
        raise row["tensor_dtypes"].error("q, k and v must have the same dtype")
    cells = {f"{name}_shape": shapes[name] for name in ("q", "k", "v", "block_table")}
    cells |= {"name": row["testcase_name"], "dtype": dtypes["q"]}
    cells["sinks"] = Cell(shapes["sinks"].value is not None, shapes["sinks"].place)
    cells["value_range"] = row["input_data_ranges"]
    cells["tolerance"] = row["precision_tolerances"]

    attributes = row["attributes"].literal()
    if not isinstance(attributes.value, dict):
        raise attributes.error(f"{shorten(attributes.value)} must be a dict")
    given = {
        canonical_key(key).removesuffix("_values"): Cell(value, f"{attributes.place}, key {key!r}")
        for key, value in attributes.value.items()
    }
    for key, cell in given.items():
        if key in FIELDS:
            cells[key] = cell
        elif key not in KIT_DERIVED:
            _pass_over(key, cell, FIELDS - given.keys() - cells.keys(), notes)
    for name in INDEX_FIELDS:
        if shapes[name].value is not None and name not in given:
            raise attributes.error(f"the shapes list {name}, but '{name}_values' is missing")
    return Record(row.line, cells)


def _is_forward_attention(api_name: str) -> bool:
    name = api_name.lower().replace("_", "")
    return "flashatt" in name and not any(word in name for word in ("grad", "metadata", "quant"))


def _per_tensor(cell: Cell) -> dict[str, Cell]:
    values = cell.literal().value
    if not isinstance(values, tuple | list):
        raise cell.error(f"{shorten(values)} must be a tuple with an entry for each tensor")
    padded = [*values, *[None] * len(KIT_TENSORS)]
    return {name: Cell(value, cell.place) for name, value in zip(KIT_TENSORS, padded, strict=False)}
