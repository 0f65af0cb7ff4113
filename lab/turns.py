"""Processes that share a machine take turns to be timed."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from npu_runner.core.files import locked

OPTION = "turns"  # a folder to lock
# For code that uses a device but is given no options, as the reference on a GPU
OF_THIS_PROCESS: dict[str, str] = {}


def take(options: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    if OPTION not in options:
        return contextlib.nullcontext()
    return locked(Path(options[OPTION]), shared=False)
