"""Processes that share a machine take turns to be timed."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from npu_runner.core.files import locked

OPTION = "turns"  # a folder to lock


def take(options: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    if OPTION not in options:
        return contextlib.nullcontext()
    return locked(Path(options[OPTION]), shared=False)
