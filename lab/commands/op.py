"""`oplab OP`: an op's own command, with a flag for each axis and argument of its signature."""

import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import Annotated, Any

from lab.commands import options
from lab.commands.parameter_flags import TYPES, flag_of, option
from lab.commands.run_flags import RunFlags, run_and_compare, store_generated
from lab.compare.display import Display
from lab.ops import recipe
from lab.ops.op import Op
from lab.ops.shrinkers import axes_of
from npu_runner.store import Store

# Second names of an axis's flag, from before the flags were derived
RELEASED = {"router": {"E": ("--N",)}, "top_k": {"...": ("--T",), "N": ("--width",)}}


def has_command(op: Op) -> bool:
    """Whether its first sample is given by sizes, which flags can change."""
    return bool(next(iter(op.samples.values()), {}).keys() & _sized_axes(op))


def _sized_axes(op: Op) -> list[str]:
    return [axis for axis in axes_of(op.signature) if axis not in op.signature.options]


def command_of(op: Op) -> Callable[..., int]:
    signature, sample = op.signature, next(iter(op.samples.values()))
    listed = dict(_flags(op))
    fields = [(f"flag{n}", annotation, None) for n, annotation in enumerate(listed.values())]
    case_flags: Any = dataclasses.make_dataclass("Flags", fields)

    @options.flag_groups
    def command(
        *,
        given: case_flags,
        seed: int = 42,
        name: Annotated[str, option(help=f"The case's name. Default: {op.name}.")] = op.name,
        store_path: options.StoreOption = options.DEFAULT_STORE,
        flags: RunFlags,
        verbose: options.Verbose = False,
        as_json: options.Json = False,
    ) -> int:
        # A default of a later format is left out, or earlier releases would refuse the case.
        settings = {n: x for n, x in signature.defaults.items() if signature.row(n).since == 1}
        settings |= sample
        for key, value in zip(listed, vars(given).values(), strict=True):
            if value is not None and key in signature.tensors:
                settings[key] = _drawn_as(op, key) if value else None
            elif value is not None:
                settings[key] = value
        unordered = settings.pop("unordered", False)
        made = recipe.drawn(op, name, seed=seed, **settings)
        if not made.result_elements:
            raise ValueError(f"{op.outputs[0]} would be empty, so nothing can be judged")
        flags.check()
        store, display = Store(store_path), Display(as_json, pairs=True, details=verbose)
        store_generated(store, made)
        display.show(run_and_compare(store, [made.name], flags, unordered=unordered))
        return flags.status(display)

    command.__doc__ = f"Store one {op.name} case with seeded values, run it and compare."
    return command


def _drawn_as(op: Op, tensor: str) -> object:
    return next((each[tensor] for each in op.samples.values() if tensor in each), None)


def _flags(op: Op) -> Iterator[tuple[str, object]]:
    """Each setting of `recipe.drawn`, with the annotation that makes its flag."""
    signature, sample = op.signature, next(iter(op.samples.values()))
    defaults = {"dtype": recipe.DEFAULT_DTYPE, **signature.defaults, **sample}

    def flag(key: str, kind: Any, text: str, *names: str, **limits: int) -> tuple[str, object]:
        if isinstance(default := defaults.get(key), int | float | str):
            text += f" Default: {default}."
        return key, Annotated[kind | None, option(*names, help=text.strip(), **limits)]

    nouns = {axis: re.sub("(?<=[^aeo])ys$", "ies", f"{x}s") for axis, x in signature.axes.items()}
    for axis in filter(sample.__contains__, _sized_axes(op)):
        noun = nouns.get(axis, "a size")
        names = [axis.strip("."), noun.replace(" ", "-") * (list(nouns.values()).count(noun) == 1)]
        released = RELEASED.get(op.name, {}).get(axis, ())
        yield flag(
            axis, int, f"{noun.capitalize()}.", *(f"--{x}" for x in names if x), *released, min=1
        )
    for name, row in signature.options.items():
        switch = f"{flag_of(row)}/--no-{flag_of(row)[2:]}"
        if row.axes is None and row.kind in TYPES:
            names = [switch if row.kind == "bool" else flag_of(row), *filter(None, [row.alias])]
            yield flag(name, TYPES[row.kind], row.help, *names)
        elif row.role == "option" and _drawn_as(op, name) is not None:
            given = "With" if name in sample else "Without"
            yield flag(name, bool, f"{given} this tensor by default.", switch)
    for name, text in op.switches.items():
        yield flag(name, bool, text, f"--{name}")
    yield flag("dtype", str, f"Of {op.inputs[0]}.", "--dtype")
    if signature.cotangents:
        yield flag("grad", bool, "Also compare gradients, and time them.", "--grad")
    if op.has_sharp_values:
        yield flag("sharp", bool, options.SHARP_HELP, "--sharp")
    if any(row.indexes for row in signature.results.values()):
        yield flag("unordered", bool, options.UNORDERED_HELP, "--unordered")
