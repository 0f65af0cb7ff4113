"""The runner's commands that run a whole model. They check their arguments before PyTorch loads."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

from npu_runner import worker
from npu_runner.core.signature import Option, parameter
from npu_runner.store import StoreError

DTYPES = ("bfloat16", "float16", "float32")
PLACING = (
    parameter("device", "str", help="Such as cpu, cuda:1 or npu. Default: a card, if any."),
    parameter(
        "device_map", "str", help="auto, balanced, sequential, or JSON from modules to devices."
    ),
)


def add_flags(parser: argparse.ArgumentParser, rows: Iterable[Option]) -> None:
    """`oplab` makes its own flags of the same rows, and passes them on."""
    for row in rows:
        typed: dict[str, Any] = {
            "type": {"int": int, "float": float}.get(row.kind, str),
            "choices": row.choices or None,
        }
        how = {"action": "store_true"} if row.kind == "bool" else typed | {"default": row.default}
        parser.add_argument(f"--{row.name.replace('_', '-')}", help=row.help, **how)


def imported(name: str) -> ModuleType:
    # PyTorch's idle threads would spin through the NumPy work between its ops.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ValueError(
            f"this needs torch, and for a checkpoint transformers, in {sys.executable} ({error}); "
            "install them there (in a clone, `make setup` does), or name another Python with "
            "--runner-python"
        ) from error


def status_of(command: Callable[[], worker.Event]) -> int:
    """Prints what it returns as JSON, or its error as one line."""
    with worker.event_stream() as emit, warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        try:
            emit(command())
        except KeyboardInterrupt:
            return 130
        except Exception as error:
            bad_input = isinstance(error, (ValueError, StoreError, NotImplementedError))
            print(f"error: {worker.one_line(error).removeprefix('ValueError: ')}", file=sys.stderr)
            return 2 if bad_input else 1
    return 0
