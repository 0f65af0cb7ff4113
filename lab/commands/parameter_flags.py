"""Flags for the library's parameters, made from the table of options."""

import dataclasses
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

import typer

from lab.ops import OPS
from npu_runner.core.signature import Option

type Numbers = int | list[int | None]

_TYPES = {"bool": bool, "int": int, "float": float, "float32": float, "str": str}


def option(*names: str, help: str, metavar: str | None = None) -> object:
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


class TableFlags:
    """The base of a dataclass that has a field for each of `rows`."""

    rows: tuple[Option, ...]

    def given(self) -> dict[str, object]:
        """The flags that were set, as the library's keyword arguments."""
        return {
            row.name: value if row.kind in _TYPES else numbers(_flag(row), value, row)
            for row in self.rows
            if (value := getattr(self, row.name)) is not getattr(type(self), row.name)
        }


def flags_of(rows: Iterable[Option]) -> type[TableFlags]:
    """A dataclass for `flag_groups`, with a flag for each row that has help."""
    chosen = {row.name: row for row in rows if row.help}
    fields = []
    for row in chosen.values():
        switch = row.kind == "bool"
        names = _flag(row) + f"/--no-{_flag(row)[2:]}" * (row.default is True), row.alias
        metavar = None if row.kind in _TYPES else "LEFT,RIGHT" if row.kind == "window" else "N,.."
        flag = option(*filter(None, names), help=row.help, metavar=metavar)
        kind = bool if switch else _TYPES.get(row.kind, str) | None
        fields.append((row.name, Annotated[kind, flag], bool(row.default) if switch else None))
    namespace = {"rows": tuple(chosen.values())}
    return dataclasses.make_dataclass("Flags", fields, bases=(TableFlags,), namespace=namespace)


def _flag(row: Option) -> str:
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


if TYPE_CHECKING:
    ParameterFlags = TableFlags
else:
    ParameterFlags = flags_of(row for op in OPS.values() for row in op.signature.options.values())
