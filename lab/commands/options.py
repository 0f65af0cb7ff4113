"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_STORE = Path("oplab-store")

StoreArgument = Annotated[
    Path, typer.Argument(metavar="STORE", help="The store's folder, or one case's: STORE/CASE.")
]
StoreOption = Annotated[Path, typer.Option("--store", help="The store's folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print the rows as a JSON list.")]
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
Repeats = Annotated[int, typer.Option("--repeats", min=0, help="Timed calls; 0 for no timing.")]
