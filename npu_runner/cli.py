"""`python -m npu_runner`: the table of the runner's backends, over the loop in `worker`."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable, Sequence

from npu_runner import worker


def _loaded_late(factory: str) -> Callable[[worker.Settings], worker.Backend]:
    """Import only the chosen backend, so that a missing library is a row and not a crash."""

    def make(settings: worker.Settings) -> worker.Backend:
        if factory.startswith("pytorch."):
            worker.require_torch()
        return pkgutil.resolve_name(f"npu_runner.{factory}")(settings)

    return make


BACKENDS = {
    "ascend": _loaded_late("ascend.backend:AscendBackend"),
    "torch-cpu": _loaded_late("pytorch.backend:on_cpu"),
    "torch-cuda": _loaded_late("pytorch.backend:on_cuda"),
}


def _user_function(name: str, settings: worker.Settings) -> worker.Backend:
    place, _, function = name.rpartition(":")
    named = {"file" if place.endswith(".py") else "module": place, "function": function}
    settings = dataclasses.replace(settings, options={**named, **settings.options})
    return _loaded_late("pytorch.function:TorchFunction")(settings)


class _WithFunctions(dict):
    """The table, and under FILE.py:FUNCTION or MODULE:FUNCTION any PyTorch function."""

    def __missing__(self, name: str) -> Callable[[worker.Settings], worker.Backend]:
        if ":" not in name:
            raise KeyError(name)
        return functools.partial(_user_function, name)


# Each is a module with a function `main(arguments)`.
COMMANDS = {
    "capture": "npu_runner.commands.capture",
    "doctor": "npu_runner.pytorch.doctor",
    "read-pt": "npu_runner.pytorch.pt_files",
    "replay": "npu_runner.commands.replay",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in COMMANDS:
        return importlib.import_module(COMMANDS[argv[0]]).main(argv[1:])
    return worker.main(_WithFunctions(BACKENDS), argv, prog="python -m npu_runner")
