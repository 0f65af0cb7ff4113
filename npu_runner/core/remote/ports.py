"""How a port is replayed on any machine, from what `lab.remote.ports.describe` says of it."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from npu_runner.store import Json

TIMEOUT_S = 3600.0


def replay(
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
