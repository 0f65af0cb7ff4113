"""The rows of a CSV or JSON Lines file as records whose every value knows where it stood."""

import ast
import csv
import io
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

DELIMITERS = ",;\t|"
MAX_CELL_CHARACTERS = 2**24
_WORDS = {"none": None, "null": None, "true": True, "false": False, "inf": math.inf}
_AUTOCORRECTED = str.maketrans("‘’“”−–", "''\"\"--")
_BETWEEN_OBJECTS = re.compile(r"(?:[\s,\[\]]|#.*|//.*|```.*)*")
_TITLE = re.compile(r"(?:[^{}\n]*\n)*")  # what is left of a damaged case still has a brace


class BadRow(ValueError):
    """A row that is no valid case. The message starts with its line and column."""


@dataclass(frozen=True)
class Cell:
    value: Any
    place: str  # such as "line 3, column 6 (attributes)"

    def error(self, problem: str) -> BadRow:
        return BadRow(f"{self.place}: {problem}")

    def literal(self) -> "Cell":
        """The cell with its text read as a Python literal. Nothing is ever evaluated."""
        if not isinstance(self.value, str):
            return self
        text = as_typed(self.value)
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = _Words().visit(ast.parse(text or "None", mode="eval"))
            return Cell(ast.literal_eval(tree), self.place)
        except SyntaxError as error:
            cause = f"{error.msg} at character {error.offset}"
        except (ValueError, TypeError, MemoryError, RecursionError):
            cause = "only numbers, strings, tuples, lists and dicts are read, never code"
        raise self.error(f"{shorten(text)} is not a Python literal ({cause})")


@dataclass(frozen=True)
class Record:
    line: int
    cells: Mapping[str, Cell]

    def __getitem__(self, key: str) -> Cell:
        return self.cells.get(key) or Cell(None, f"line {self.line}, column {key}")


@dataclass(frozen=True)
class Reader[Case]:
    """How a row describes a case."""

    columns: tuple[str, ...]  # any one of them marks a CSV's header
    names: tuple[str, ...]  # the columns that may hold the case's name
    parse: Callable[[Record, str, int], Case]  # (row, the file's name, seed)


class _Words(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        word = node.id.lower()
        return ast.Constant(_WORDS[word]) if word in _WORDS else node


def shorten(value: object, most: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= most else text[: most - 3] + "..."


def as_typed(text: object) -> str:
    """Undoes autocorrect, and the full-width forms of a Chinese keyboard."""
    return unicodedata.normalize("NFKC", str(text)).translate(_AUTOCORRECTED).strip()


def canonical_key(text: object) -> str:
    return re.sub(r"[\s_-]+", "_", as_typed(text).strip('"').lower())


def is_json(text: str) -> bool:
    return re.search(r'\A(?:\s|#.*\n|//.*\n)*+(?:\[\s*)?\{|^\{\s*"', text, re.MULTILINE) is not None


def json_records(text: str) -> Iterator[Record | BadRow]:
    """One object a line, or several lines each, or all in one array."""
    decoder = json.JSONDecoder(object_pairs_hook=tuple)
    title = _TITLE.match(text)
    at, counted, line = title.end() if title else 0, 0, 1
    while (gap := _BETWEEN_OBJECTS.match(text, at)) and (at := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, at), at
        try:
            if text[at] != "{":
                raise json.JSONDecodeError("a case starts with {", text, at)
            pairs, end = decoder.raw_decode(text, at)
            yield _json_record(text, at, end, line, pairs)
        except (ValueError, RecursionError) as error:
            following = re.compile(r"\n\s*\{").search(text, at)
            end = following.start() if following else len(text)
            fault = min(getattr(error, "pos", at), len(text[:end].rstrip()))
            cause = getattr(error, "msg", "too large or too deeply nested")
            yield BadRow(f"{_place(text, at, line, fault)}: not valid JSON ({cause})")
        at = end


def _place(text: str, start: int, line: int, at: int) -> str:
    return f"line {line + text.count('\n', start, at)}, column {at - text.rfind('\n', 0, at)}"


def _json_record(
    text: str, start: int, end: int, line: int, pairs: tuple[tuple[str, object], ...]
) -> Record | BadRow:
    cells: dict[str, Cell] = {}
    for key, value in pairs:
        at = max(text.find(f'"{key}"', start, end), start)
        cell = Cell(value, f"{_place(text, start, line, at)} ({key})")
        if cells.setdefault(canonical_key(key), cell).value is not value:
            return cell.error("this key is given twice; keep one")
    return Record(line, cells)


def csv_records(text: str, marks: tuple[str, ...]) -> Iterator[Record | BadRow]:
    """The rows below the header, which is the first line with a column named in `marks`."""
    csv.field_size_limit(MAX_CELL_CHARACTERS)
    lines = io.StringIO(text).readlines()
    skipped, delimiter, header = _find_header(lines, marks)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True)
    while True:
        line = skipped + reader.line_num + 1
        try:
            values = [value.strip() for value in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            yield BadRow(f"line {line}, column 1: {error}; check this row's quotes")
            continue
        is_comment = bool(values) and values[0].startswith(("#", "```"))
        if not any(values) or is_comment or [canonical_key(value) for value in values] == header:
            continue
        cut_off = skipped + reader.line_num == len(lines) and not text.endswith("\n")
        if any(values[len(header) :]):
            yield BadRow(
                f"line {line}, column {len(header) + 1}: the row has {len(values)} cells and the "
                f"header {len(header)}; put double quotes around a cell that holds {delimiter!r}"
            )
        elif cut_off and (any(header[len(values) :]) or "".join(lines[line - 1 :]).count('"') % 2):
            yield BadRow(
                f"line {line}, column {len(values)} ({header[len(values) - 1]}): the file ends "
                "in the middle of this row; copy it again"
            )
        else:
            cells = {
                key: Cell(value or None, f"line {line}, column {column} ({key})")
                for column, (key, value) in enumerate(zip(header, values, strict=False), 1)
            }
            yield Record(line, cells)


def _find_header(lines: list[str], marks: tuple[str, ...]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines, 1):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            header = [canonical_key(cell) for cell in cells]
            if not set(header) & set(marks):
                continue
            for column, key in enumerate(header, 1):
                if key and key in header[: column - 1]:
                    raise BadRow(f"line {number}, column {column}: a second {key} column; keep one")
            return number, delimiter, header
    raise BadRow(
        f"no line is a header with a column {' or '.join(marks)}, and none is a JSON object, "
        "so this is not a case list"
    )
