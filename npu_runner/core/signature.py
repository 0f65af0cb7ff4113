"""An op's arguments and results, one row each. Flags, checks, shrinking and backends read them."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from npu_runner.core.tensors import dtype_name

Arguments = Mapping[str, Any]  # a case's parameters and tensors, by the library's names
Sizes = dict[str, Any]  # each axis's size by its name, and the leading axes' shape under "..."
Kind = Literal["bool", "int", "float", "str", "window", "int32", "float32", "input"]
FLOATS = ("float16", "bfloat16", "float32")
_TYPES = {"bool": bool, "int": numbers.Integral, "float": numbers.Real, "str": str}


@dataclasses.dataclass(frozen=True)
class Option:
    """`kind` is a parameter's type, or a tensor's dtype, where "input" is the first input's
    (or 8 bits, for a cache), and a "float" tensor has that or float32.

    `axes` is None for a parameter. A tensor's are names, sums such as "E+n_shared" or "2*I", and
    "..." for leading axes that broadcast. An axis that is named as an int parameter has its value.
    Or they are the name of a layout parameter, such as "layout_kv", which gives them.
    """

    name: str
    kind: Kind
    axes: str | None = None
    default: bool | float | str | None = None
    differentiable: bool = False
    # "layout" says where the tokens lie. A "hint" never changes a result, so any backend takes it.
    role: Literal["input", "cotangent", "option", "layout", "hint", "result"] = "option"
    needs: str = ""  # the option without which this one means nothing
    choices: tuple[str, ...] = ()
    broadcasts: bool = False  # its axes may be 1, or missing on the left
    blocks: bool = False  # each axis may be a divisor of its size: one value for each equal block
    quantised: bool = False  # it may also have 8 bits; the library says with which scales
    indexes: str = ""  # the axis along which its values are positions
    cotangent: str = ""  # of a result that is differentiated: the tensor that holds its cotangent
    help: str = ""  # of its flag
    scalar: bool = False  # a tensor that may also be one number, which is stored as a parameter
    alias: str = ""  # a second name for its flag
    second_of: str = ""  # the option that the function takes as a pair, with this as its second
    since: int = 1  # the format version of a case that uses it, which older releases then refuse


def tensor(name: str, axes: str, kind: Kind = "input", **fields: Any) -> Option:
    return Option(name, kind, axes, **fields)


def parameter(
    name: str, kind: Kind, default: bool | float | str | None = None, **fields: Any
) -> Option:
    return Option(name, kind, None, default, **fields)


def terms(axis: str) -> list[tuple[int, str]]:
    """ "2*I+1" is [(2, "I"), (1, "")]."""
    found = []
    for term in axis.split("+"):
        factor, _, name = term.rpartition("*")
        found.append((int(name), "") if name.isdecimal() else (int(factor or 1), name))
    return found


class Signature:
    """How an op's function is called, and what it returns.

    Every case has the `inputs`, the first of which gives it one of `dtypes`. They go by position,
    unless `positional` lists others. `axes` has a noun for each axis, such as {"T": "token"}.
    """

    def __init__(
        self,
        name: str,
        inputs: Sequence[Option] = (),
        options: Sequence[Option] = (),
        results: Sequence[Option] = (),
        *,
        axes: Mapping[str, str] | None = None,
        positional: tuple[str, ...] = (),
        dtypes: tuple[str, ...] = FLOATS,
    ) -> None:
        self.name, self.axes, self.dtypes = name, dict(axes or {}), dtypes
        self.positional = positional or tuple(row.name for row in inputs)
        self.results = {row.name: dataclasses.replace(row, role="result") for row in results}
        self.cotangents = {row.name: row.cotangent for row in results if row.cotangent}
        rows = [dataclasses.replace(row, role="input") for row in inputs]
        first = ""
        for row in results:
            if row.cotangent:
                rows += [Option(row.cotangent, row.kind, row.axes, role="cotangent", needs=first)]
                first = first or row.cotangent
        self.options = {row.name: row for row in (*rows, *options)}

    def names(self, *roles: str) -> tuple[str, ...]:
        return tuple(row.name for row in self.options.values() if row.role in roles)

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(row.name for row in self.options.values() if row.axes is not None)

    @property
    def differentiable(self) -> tuple[str, ...]:
        return tuple(row.name for row in self.options.values() if row.differentiable)

    @property
    def defaults(self) -> dict[str, Any]:
        return {row.name: row.default for row in self.options.values() if row.default is not None}

    def of(self, arguments: Arguments) -> Signature:
        """With the axes of one call."""
        return self

    def row(self, name: str) -> Option:
        """That of an argument, a cotangent or a result. A gradient has its argument's."""
        return self.options.get(name) or self.results.get(name) or self.options[name[1:]]

    def keywords(self, arguments: Arguments) -> dict[str, Any]:
        """Stored arguments as a function takes them: a window, or two tensors, as a pair."""
        given = dict(arguments)
        for row in self.options.values():
            if row.kind == "window" and given.get(row.name):
                given[row.name] = tuple(given[row.name])
            elif row.second_of and given.get(row.name) is not None:
                given[row.second_of] = given.get(row.second_of), given.pop(row.name)
        return given

    def unpaired(self, arguments: Arguments) -> dict[str, Any]:
        """The inverse of `keywords` for a pair of tensors."""
        given = dict(arguments)
        for row in self.options.values():
            pair = given.get(row.second_of)
            if isinstance(pair, (tuple, list)) and len(pair) == 2 and np.ndim(pair[0]) == 2:
                given[row.second_of], given[row.name] = pair
        return given

    def in_use(self, arguments: Arguments) -> list[str]:
        """The arguments that can change the result. One that is not in the table always can."""
        defaults, hints = self.defaults, self.names("hint")
        return [
            name
            for name, value in arguments.items()
            if value is not None and name not in hints
            if not (isinstance(value, (int, float, str)) and value == defaults.get(name))
        ]

    def check(self, arguments: Arguments) -> Sizes:
        """`sizes`, and ValueError for an argument that its row does not allow."""
        given = {name: x for name, x in arguments.items() if x is not None}
        for name, value in given.items():
            if (row := self.options.get(name)) is None:
                raise ValueError(f"{self.name} has no {name!r}; it takes {', '.join(self.options)}")
            if row.needs and row.needs not in given:
                raise ValueError(f"{name} was given without {row.needs}; give that too")
            if row.choices and value not in row.choices:
                raise ValueError(f"{name}={value!r} must be one of {', '.join(row.choices)}")
            if row.axes is None and row.kind in _TYPES and not _is_of(row.kind, value):
                raise ValueError(f"{name}={value!r} must be of type {row.kind}")
        sizes, first = self.sizes(given), self.tensors[0]
        dtype = dtype_name(given[first])
        for name in self.tensors:
            kind = self.options[name].kind
            floats = (dtype, "float32") if dtype in FLOATS else FLOATS
            kinds = {"input": (dtype,), "float": floats}.get(kind, (kind,))
            allowed = self.dtypes if name == first else kinds
            allowed += ("int8", "float8_e4m3fn") * self.options[name].quantised
            if hasattr(given.get(name), "dtype") and dtype_name(given[name]) not in allowed:
                raise ValueError(
                    f"{name} has dtype {dtype_name(given[name])}; use {' or '.join(allowed)}"
                )
        return sizes

    def sizes(self, arguments: Arguments) -> Sizes:
        """What the tensors' shapes and the int parameters make each axis, or ValueError."""
        given = self.defaults | {name: x for name, x in arguments.items() if x is not None}
        if missing := [name for name in self.names("input") if name not in given]:
            raise ValueError(f"{self.name} needs {' and '.join(missing)}, which the case lacks")
        rows = [row for row in self.options.values() if row.name in given]
        sizes: Sizes = {x.name: given[x.name] for x in rows if (x.kind, x.axes) == ("int", None)}
        for row in rows:
            if row.axes and row.axes not in self.options and hasattr(given[row.name], "shape"):
                shape, known = tuple(given[row.name].shape), dict(sizes)
                if not _bind(row, shape, sizes):
                    axes = row.axes.split()
                    names = [name for axis in axes for _, name in terms(axis) if name in known]
                    where = ", ".join(f"{name} = {known[name]}" for name in names)
                    raise ValueError(
                        f"{row.name} has shape {shape}; it must be ({', '.join(axes)})"
                        + " or divide that" * row.blocks
                        + f", where {where}" * bool(where)
                    )
        return sizes

    def shape(self, name: str, sizes: Sizes) -> tuple[int, ...]:
        shape: list[int] = []
        for axis in (self.row(name).axes or "").split():
            shape += sizes[axis] if axis == "..." else [_total(terms(axis), sizes)]
        return tuple(shape)


class Varying(Signature):
    """Its axes depend on the call, as on a layout. `table` gives its keywords of `Signature`."""

    def __init__(self, name: str, table: Callable[[Arguments], Mapping[str, Any]]) -> None:
        super().__init__(name, **table({}))
        self._table = table

    def of(self, arguments: Arguments) -> Signature:
        return Signature(self.name, **self._table(arguments))

    def sizes(self, arguments: Arguments) -> Sizes:
        return (own := self.of(arguments)).sizes(arguments) | {"signature": own}

    def shape(self, name: str, sizes: Sizes) -> tuple[int, ...]:
        return (sizes.get("signature") or self.of(sizes)).shape(name, sizes)


def _is_of(kind: str, value: object) -> bool:
    value = value.item() if isinstance(value, np.generic) else value
    return isinstance(value, _TYPES[kind]) and isinstance(value, bool) == (kind == "bool")


def _total(parts: Sequence[tuple[int, str]], sizes: Sizes) -> int:
    return sum(factor * (sizes[name] if name else 1) for factor, name in parts)


def _bind(row: Option, shape: tuple[int, ...], sizes: Sizes) -> bool:
    """Whether the shape fits. An axis that is new, of which a sum may have one, joins `sizes`."""
    axes = (row.axes or "").split()
    if axes[0] == "...":
        leading = max(len(shape) - len(axes) + 1, 0)
        try:
            sizes["..."] = np.broadcast_shapes(sizes.get("...", ()), shape[:leading])
        except ValueError:
            return False
        axes, shape = axes[1:], shape[leading:]
    if len(shape) > len(axes) or (len(shape) < len(axes) and not row.broadcasts):
        return False
    for axis, size in zip(axes[::-1], shape[::-1]):
        if size == 1 and row.broadcasts:
            continue
        if row.blocks and size and _total(terms(axis), sizes) % size == 0:
            continue
        known = [term for term in terms(axis) if not term[1] or term[1] in sizes]
        rest = size - _total(known, sizes)
        for factor, name in set(terms(axis)) - set(known):
            sizes[name], rest = divmod(rest, factor) if rest >= 0 else (0, rest)
        if rest:
            return False
    return True
