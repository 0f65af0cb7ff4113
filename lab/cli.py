"""The `oplab` command. Only the module of the command that was asked for is imported."""

import functools
import importlib
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer

from lab import output
from lab.commands.op import command_of, has_command
from lab.ops import OPS
from npu_runner.store import StoreError

AGREE, MISMATCH, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
DEBUG_VARIABLE = "OPLAB_TRACEBACK"

# Each is the function `command` of lab.commands.NAME. Every other op's command is derived.
COMMANDS: dict[str, str] = {
    "add": "Store case lists, tensors, or outputs computed elsewhere.",
    "explain": "Say why a backend differs from the reference.",
    "shrink": "Cut a failing case down to a small one that still fails.",
    "demo": "Run built-in cases on every backend that this machine has.",
    "attention": "Store, run and compare one attention case.",
    "run": "Run backends on stored cases.",
    "compare": "Judge the stored runs, and show their times.",
    "report": "Write an HTML page and Markdown of a store's results.",
    "capture": "Store a Hugging Face model's calls, or its golden run.",
    "replay": "Judge each module of a model's port against a golden run.",
    "cycles": "Compile for a TPU without one, and estimate the cycles.",
    "plan": "Show how an attention call is split over the cores, or decode Ascend's split.",
    "pack": "Write the runner and the cases to one file, for a host with no route.",
    "merge": "Take the runs that came back from another machine into a store.",
    "doctor": "Show what each platform has and lacks, and test its devices.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `oplab` and returns its exit status."""
    arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if argv is None:
        # As on Ctrl-C, so that backend processes are ended and no half-written file is left.
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
    try:
        typer.main.get_command(_app(arguments[0])).main(arguments, prog_name="oplab")
    except SystemExit as stop:
        return int(stop.code or 0)
    except KeyboardInterrupt:
        return INTERRUPTED
    return AGREE


def _app(chosen: str) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_oplab)
    for name, summary in COMMANDS.items():
        function = _listed_only
        if name == chosen:
            function = _guarded(importlib.import_module(f"lab.commands.{name}").command)
        app.command(name, short_help=summary)(function)
    for name, op in OPS.items():
        if name not in COMMANDS and has_command(op):
            function = _guarded(command_of(op)) if name == chosen else _listed_only
            app.command(name, short_help=f"Store, run and compare one {name} case.")(function)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"oplab {output.version('pallas-fa')}")
        raise typer.Exit


def _oplab(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Run an op's backends on identical stored inputs, and compare them.

    Exit status: 0 all agree, 1 a mismatch or a failed run, 2 bad input or usage.
    """


def _listed_only() -> None:
    raise typer.BadParameter("put the command first, as in: oplab demo")


def _guarded(command: Callable[..., int | None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(*arguments: Any, **keywords: Any) -> None:
        try:
            status = command(*arguments, **keywords) or AGREE
            sys.stdout.flush()
        except (typer.Exit, typer.Abort, typer.BadParameter):
            raise
        except KeyboardInterrupt:
            output.note("oplab: interrupted. What had finished is stored; run again to resume.")
            status = INTERRUPTED
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            status = 128 + signal.SIGPIPE
        except Exception as error:
            if os.environ.get(DEBUG_VARIABLE):
                raise
            status, message = _explain(error)
            output.note(f"oplab: {message}")
        raise typer.Exit(status)

    return run


def _explain(error: Exception) -> tuple[int, str]:
    if isinstance(error, OSError) and error.filename is not None:
        return BAD_INPUT, f"error: {error.filename}: {error.strerror}"
    if isinstance(error, ValueError | StoreError | OSError | NotImplementedError):
        return BAD_INPUT, f"error: {error}"
    if isinstance(error, MemoryError):
        return BAD_INPUT, f"error: out of memory ({error}); use a smaller case"
    return MISMATCH, f"{type(error).__name__}: {error} (set {DEBUG_VARIABLE}=1 for the traceback)"
