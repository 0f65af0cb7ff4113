"""How a backend or a port is started, from what `describe` in `lab.remote` says of it."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from npu_runner.core.files import Replacement
from npu_runner.store import Json

NEEDS_LAB = "must name a Python there that has pallas-fa"
LAB_REPLAY = ("-P", "-m", "lab.ports")
REPLAY_TIMEOUT_S = 3600.0


def place(program: Mapping[str, Json], folder: Path) -> Path | None:
    """Writes a user's files below `folder`, and returns the one that holds the function."""
    if not (sources := program["sources"]):
        return None
    root = folder.absolute() / hashlib.sha256(json.dumps(sources).encode()).hexdigest()[:16]
    for name, content in sources.items():
        relative = PurePosixPath(name)
        if relative.is_absolute() or ".." in relative.parts:
            raise ValueError(f"the source file {name!r} lies outside its folder")
        with Replacement((root / name).parent) as files, files.open(relative.name) as file:
            file.write(base64.b64decode(content))
    return root / next(iter(sources))


def command(
    program: Mapping[str, Json],
    file: Path | None,
    arguments: Sequence[str],
    runner: Sequence[str],
    lab_python: str,
) -> list[str]:
    """`file` is from `place`, `arguments` are the worker's, and `runner` starts the runner."""
    name, options = program["name"], dict(program["options"])
    if file:
        options |= {"origin": options["file"], "file": str(file)}
    arguments = [*arguments, *(f"--option={key}={value}" for key, value in options.items())]
    if not program["in_lab"]:
        return [*runner, *arguments]
    python = _executable(lab_python)
    return [python, "-P", "-m", "lab.remote", str(file.parent / name) if file else name, *arguments]


def replay(
    port: Mapping[str, Json], store: Path, folder: Path, runner: Sequence[str], lab_python: str
) -> int:
    """Replays a port that was sent here. Its files go below `folder`."""
    program = [_executable(lab_python), *LAB_REPLAY] if port["in_lab"] else [*runner, "replay"]
    return run_replay(port, place(port, folder), store, program)


def run_replay(
    port: Mapping[str, Json],
    file: Path | None,
    store: Path,
    program: Sequence[str],
    environment: Mapping[str, str] | None = None,
) -> int:
    """Runs `program`, which is the runner's `replay` or the lab's, and returns 0, 1 or 2.

    `file` holds the port's function, unless the port is a checkpoint.
    """
    named = f"{file}:{port['options']['function']}" if file else port["checkpoint"]
    with tempfile.TemporaryDirectory(prefix="oplab-") as folder:
        flags = [f"--name={port['name']}", *port["flags"]]
        if port["names"] is not None:
            (names := Path(folder, "names.json")).write_text(json.dumps(port["names"]))
            flags.append(f"--names={names}")
        try:
            status = subprocess.run(
                [*program, *flags, "--", str(store), named],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                timeout=port["timeout_s"],
            ).returncode
        except subprocess.TimeoutExpired:
            status, problem = 1, f"the replay took over {port['timeout_s']:g} s; see --timeout"
        except OSError as error:
            status, problem = 2, f"cannot run {program[0]}: {error.strerror}"
        else:
            problem = f"the replay died of signal {-status}; is memory short?" * (status < 0)
    if problem:
        print(f"error: {problem}", file=sys.stderr, flush=True)
    return status if status in (0, 2) else 1


def _executable(python: str) -> str:
    python = os.path.expanduser(python)
    return shutil.which(os.path.join(python, "bin", "python")) or python
