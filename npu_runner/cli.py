"""`python -m npu_runner`: the table of the runner's backends, over the loop in `worker`."""

from __future__ import annotations

import dataclasses
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from npu_runner import worker

# A backend's factory is imported only if it is chosen, so a missing library is a row, not a crash.
BACKENDS = {
    "ascend": "ascend.backend:AscendBackend",
    "torch-cpu": "pytorch.backend:on_cpu",
    "torch-cuda": "pytorch.backend:on_cuda",
}
# Each is a module with a function `main(arguments)`.
COMMANDS = {
    "capture": "npu_runner.commands.capture",
    "doctor": "npu_runner.pytorch.doctor",
    "read-pt": "npu_runner.pytorch.pt_files",
    "replay": "npu_runner.commands.replay",
}


def _make(name: str, settings: worker.Settings) -> worker.Backend:
    """One of the table, or under FILE.py:FUNCTION or MODULE:FUNCTION any PyTorch function."""
    if name not in BACKENDS:
        place, _, function = name.rpartition(":")
        named = {"file" if place.endswith(".py") else "module": place, "function": function}
        settings = dataclasses.replace(settings, options={**named, **settings.options})
    if (factory := BACKENDS.get(name, "pytorch.function:TorchFunction")).startswith("pytorch."):
        worker.require_torch()
    return pkgutil.resolve_name(f"npu_runner.{factory}")(settings)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] in COMMANDS:
        return importlib.import_module(COMMANDS[argv[0]]).main(argv[1:])
    return worker.main(_make, argv, "python -m npu_runner", BACKENDS)
