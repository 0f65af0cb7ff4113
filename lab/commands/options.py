"""The arguments and options that several commands share."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from lab.records import BadRow, Cell

DEFAULT_STORE = Path("oplab-store")

StoreArgument = Annotated[
    Path, typer.Argument(metavar="STORE", help="The store's folder, or one case's: STORE/CASE.")
]
StoreOption = Annotated[Path, typer.Option("--store", help="The store's folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print the rows as a JSON list.")]
SHARP_HELP = "Draw values on which every standard fault shows."
Sharp = Annotated[bool, typer.Option("--sharp", help=SHARP_HELP)]
Rtol = Annotated[
    float | None,
    typer.Option("--rtol", help="Your own op: allow atol + rtol * |reference| instead."),
]
Atol = Annotated[float | None, typer.Option("--atol", help="See --rtol. Each is 0 unless given.")]
Backends = Annotated[
    list[str] | None,
    typer.Option(
        "--backends",
        metavar="A,B",
        help="Names, FILE.py:FUNCTION or MODULE:FUNCTION. Default: all that this machine has; "
        "in `capture`, none.",
    ),
]
BackendOptions = Annotated[
    list[str] | None, typer.Option("--option", metavar="KEY=VALUE", help="A backend's own setting.")
]
RunnerPython = Annotated[
    str | None,
    typer.Option(
        "--runner-python",
        metavar="PATH",
        help="The Python that has PyTorch. Default: $OPLAB_RUNNER_PYTHON.",
    ),
]
Timeout = Annotated[
    float, typer.Option("--timeout", min=0.001, help="Seconds that a backend may take on one case.")
]
Verbose = Annotated[
    bool, typer.Option("--verbose", help="Every column, and Ascend's precision report.")
]
Strict = Annotated[
    bool,
    typer.Option(
        "--strict", help="Also fail a blind or sampled pass, and a case that a backend has not run."
    ),
]
UNORDERED_HELP = "Compare chosen indices as sets, for backends that promise no order."
Unordered = Annotated[bool, typer.Option("--unordered", help=UNORDERED_HELP)]
Repeats = Annotated[int, typer.Option("--repeats", min=0, help="Timed calls; 0 for no timing.")]


def parse_settings(settings: Sequence[str]) -> dict[str, object]:
    """The pairs of `--set`. A value is a Python literal if it reads as one, and text otherwise."""
    keywords: dict[str, object] = {}
    for setting in settings:
        name, equals, text = map(str.strip, setting.partition("="))
        if not equals or not name.isidentifier():
            raise ValueError(f"--set {setting!r} must be NAME=VALUE, such as k=8")
        if text.lower() in ("yes", "no", "on", "off"):
            raise ValueError(
                f"--set {name}={text} may be a switch or text; write true or false, or quote it, "
                f"as in \"{name}='{text}'\""
            )
        keywords[name] = text
        with contextlib.suppress(ValueError):
            keywords[name] = float(text)  # such as nan, which is no literal
        with contextlib.suppress(BadRow):
            keywords[name] = Cell(text, name).literal().value if text else text
    return keywords


def flag_groups[Result](command: Callable[..., Result]) -> Callable[..., Result]:
    """Gives a command one flag for each field of its dataclass parameters.

    Of two fields with one name, the first is the flag, and the second keeps its default.
    """
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(group := parameter.annotation, type) and dataclasses.is_dataclass(group):
            groups[name] = group
            fields, taken = inspect.signature(group).parameters, {x.name for x in parameters}
            parameters += [field for field in fields.values() if field.name not in taken]
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def with_groups(**given: Any) -> Result:
        for name, group in groups.items():
            own = [field.name for field in dataclasses.fields(group) if field.name in given]
            given[name] = group(**{field: given.pop(field) for field in own})
        return command(**given)

    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    with_groups.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    with_groups.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return with_groups
