"""The arguments and options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

DEFAULT_STORE = Path("oplab-store")

StoreArgument = Annotated[
    Path, typer.Argument(metavar="STORE", help="The store's folder, or one case's: STORE/CASE.")
]
StoreOption = Annotated[Path, typer.Option("--store", help="The store's folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print the rows as a JSON list.")]
Sharp = Annotated[
    bool, typer.Option("--sharp", help="Draw values on which every standard fault shows.")
]
Backends = Annotated[
    list[str] | None,
    typer.Option(
        "--backends",
        metavar="A,B",
        help="Backend names, or FILE.py:FUNCTION. Default: all that this machine has.",
    ),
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
Unordered = Annotated[
    bool,
    typer.Option(
        "--unordered", help="Compare chosen indices as sets, for backends that promise no order."
    ),
]
Repeats = Annotated[int, typer.Option("--repeats", min=0, help="Timed calls; 0 for no timing.")]


def flag_groups[Result](command: Callable[..., Result]) -> Callable[..., Result]:
    """Gives a command one flag for each field of its dataclass parameters."""
    parameters: list[inspect.Parameter] = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        if isinstance(parameter.annotation, type) and dataclasses.is_dataclass(
            parameter.annotation
        ):
            groups[name] = parameter.annotation
            parameters += inspect.signature(groups[name]).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def with_groups(**given: Any) -> Result:
        for name, group in groups.items():
            given[name] = group(**{f.name: given.pop(f.name) for f in dataclasses.fields(group)})
        return command(**given)

    flat = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    with_groups.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    with_groups.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return with_groups
