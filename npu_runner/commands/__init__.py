"""The runner's commands that run a whole model. They check their arguments before PyTorch loads."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
import warnings
from collections.abc import Callable
from types import ModuleType

from npu_runner import worker
from npu_runner.store import StoreError

DTYPES = ("bfloat16", "float16", "float32")


def add_placing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="such as cpu, cuda:1 or npu; default: a card, if any")
    parser.add_argument(
        "--device-map", help="auto, balanced, sequential, or JSON: module -> device"
    )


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
