"""Tensors from `torch.save` and msprobe. The runner opens the files, and only for their weights."""

import json
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from lab import output, runner_process
from npu_runner.core import tensors
from npu_runner.core.tensors import Arrays

SUFFIXES = (".pt", ".pth")


def read(paths: Sequence[Path], runner_python: str | None) -> dict[Path, Arrays]:
    """Each file's tensors. The items of a tuple or a list are `input.N`."""
    if not paths:
        return {}
    with tempfile.TemporaryDirectory(prefix="oplab-pt-") as folder:
        arguments = ["read-pt", folder, *map(str, paths)]
        finished = runner_process.run(arguments, runner_python, stderr=subprocess.PIPE)
        if finished.returncode:
            died = f"the runner ended with status {finished.returncode} on reading {paths[0]}"
            raise ValueError([died, *finished.stderr.decode(errors="replace").splitlines()][-1])
        found = {}
        others = json.loads(finished.stdout.splitlines()[-1])
        for number, path in enumerate(paths):
            if others[number]:
                names = ", ".join(name or "its value" for name in others[number])
                output.note(f"note: {path.name}: no tensor, and so left out: {names}; see --set")
            with open(Path(folder, f"{number}.safetensors"), "rb") as file:
                found[path] = {_name(path, key): x for key, x in tensors.read(file)[0].items()}
    return found


def _name(path: Path, key: str) -> str:
    return f"input.{key}" if key.isdecimal() else key or path.stem
