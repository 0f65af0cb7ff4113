"""What every reader of a call gives."""

from __future__ import annotations

from typing import Any, NamedTuple

Values = dict[str, Any]  # arguments by name


class Recorded(NamedTuple):
    """A case's arguments by the library's names, and the model's own outputs for it."""

    arguments: Values
    outputs: Values
    notes: tuple[str, ...] = ()
    op: str = "attention"
    unordered: bool = False  # the model asked for its experts in no order
