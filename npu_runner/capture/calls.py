"""A call that the program made, and the case that an op's reader makes of it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Argument = Any  # of a torch function
Values = dict[str, Any]  # arguments by name
_IN_PLACE = re.compile(r"(?!requires_grad)\w*[^_]_|__(setitem|i(add|sub|mul|truediv|and|or))__")


class Call(NamedTuple):
    """`args` and `kwargs` are as the function got them, even if it then wrote into `written`."""

    name: str
    function: Argument
    args: Sequence[Argument]
    kwargs: Mapping[str, Argument]
    result: Argument
    written: Sequence[Tensor] = ()

    def named(self, *order: str) -> Values:
        """The arguments that are not None. `order` names the positional ones; a schema can too."""
        names = order or [argument.name for argument in schema_of(self.function).arguments]
        given = {**dict(zip(names, self.args)), **self.kwargs}
        return {name: value for name, value in given.items() if value is not None}


class Recorded(NamedTuple):
    """A case's arguments by the library's names, and the program's own outputs for it.

    Tensors may be PyTorch's or NumPy's. What is None is left out.
    """

    op: str
    arguments: Values
    outputs: Values
    notes: tuple[str, ...] = ()
    unordered: bool = False  # the program asked for its choices in no order
    source: Mapping[str, Any] = {}  # more for the case's `source`
    summary: Mapping[str, Any] = {}  # for the table that a capture prints
    weights: tuple[str, ...] = ()  # the arguments that are large weights of the model's


def tensors_in(values: Sequence[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from (item for item in value if isinstance(item, Tensor))


def written_by(
    name: str, function: Argument, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[Tensor]:
    """The arguments that this call will write into."""
    targets = [kwargs.get("out")]
    if schema := schema_of(function):
        given = {**{x.name: value for x, value in zip(schema.arguments, args)}, **kwargs}
        writes = (x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write)
        targets += [given.get(name) for name in writes if name != "out" or "out" not in kwargs]
    elif _IN_PLACE.fullmatch(name) or kwargs.get("inplace"):
        targets += args[:1]
    return list(tensors_in(targets))


def storage_of(tensor: Tensor) -> tuple[int, int] | None:
    """Its memory's address and size. A sparse tensor, or one within `torch.vmap`, has none."""
    with contextlib.suppress(RuntimeError):
        storage = tensor.untyped_storage()
        return storage.data_ptr(), storage.nbytes()
    return None


def version_of(tensor: Tensor) -> int:
    """It counts the writes into the tensor, outside inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def schema_of(function: Argument) -> torch.FunctionSchema | Any:
    return getattr(getattr(function, "default", function), "_schema", None)
