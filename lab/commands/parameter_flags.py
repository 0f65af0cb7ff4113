"""Flags for the library's parameters, made from the table of options."""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lab.ops import OPS
from npu_runner.core.signature import Option

type Numbers = int | list[int | None]

TYPES = {"bool": bool, "int": int, "float": float, "float32": float, "str": str}


def option(*names: str, help: str, **more: Any) -> object:
    return typer.Option(*names, help=help, show_default=False, **more)


class TableFlags:
    """The base of a dataclass that has a field for each of `rows`."""

    rows: tuple[Option, ...]

    def given(self) -> dict[str, object]:
        """The flags that were set, as the library's keyword arguments."""
        return {
            row.name: value if row.kind in TYPES else numbers(flag_of(row), value, row)
            for row in self.rows
            if (value := getattr(self, row.name)) is not None
        }


def flags_of(rows: Iterable[Option]) -> type[TableFlags]:
    """A dataclass for `flag_groups`, with a flag for each row that has help."""
    chosen = {row.name: row for row in rows if row.help}
    fields = []
    for row in chosen.values():
        names = flag_of(row) + f"/--no-{flag_of(row)[2:]}" * (row.default is True), row.alias
        metavar = None if row.kind in TYPES else "LEFT,RIGHT" if row.kind == "window" else "N,.."
        flag = option(*filter(None, names), help=row.help, metavar=metavar)
        fields.append((row.name, Annotated[TYPES.get(row.kind, str) | None, flag], None))
    namespace = {"rows": tuple(chosen.values())}
    return dataclasses.make_dataclass("Flags", fields, bases=(TableFlags,), namespace=namespace)


def flag_of(row: Option) -> str:
    return f"--{row.name.replace('_', '-')}"


def numbers(flag: str, text: str, row: Option) -> Numbers:
    """A list of whole numbers, or just one where the row allows that."""
    window = row.kind == "window"
    words = re.split(r"[,\s]+", text.strip("[]() "))
    try:
        found = [-1 if window and word.lower() == "none" else int(word) for word in words]
    except ValueError:
        raise ValueError(f"{flag} {text} must be whole numbers, such as 5 or 5,9,2") from None
    if any(abs(number) >= 2**31 for number in found):
        raise ValueError(f"{flag} {text!r} must fit 32-bit integers")
    if row.scalar and len(found) == 1:
        return found[0]
    return [None if window and number == -1 else number for number in found]


def _of_all_ops() -> Iterator[Option]:
    """A row for each name, as the first op that gives it help has it. --set reaches the rest."""
    found: dict[str, list[tuple[str, Option]]] = {}
    for op in OPS.values():
        for row in op.signature.options.values():
            if row.help:
                found.setdefault(row.name, []).append((op.name, row))
    aliases = {row.alias for rows in found.values() for _, row in rows}
    for rows in found.values():
        ops, row = ", ".join(name for name, _ in rows), rows[0][1]
        if flag_of(row) not in aliases:
            is_on = any(each.default is True for _, each in rows)  # then it has a --no- form
            yield dataclasses.replace(row, help=f"{ops}: {row.help}", default=is_on)


if TYPE_CHECKING:
    ParameterFlags = TableFlags
else:
    ParameterFlags = flags_of(_of_all_ops())
