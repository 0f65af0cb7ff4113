"""One file that holds the runner and its cases, for a host with no route."""

import io
import json
import tarfile
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path

from lab import runner_process
from lab.output import track
from npu_runner.core.files import Replacement
from npu_runner.core.remote.packed import SETTINGS_MEMBER
from npu_runner.store import CASE_FILE, INPUTS_FILE, Json, Store


def pack(store: Store, names: Sequence[str], settings: Mapping[str, Json], path: Path) -> None:
    """Writes a tar of the cases, followed by the runner as a zipapp.

    Python finds a zipapp from the end of a file and tar reads from the start. Cases inside the zip
    would not do: before 3.13, Python cannot run a zip of more than a few GiB.
    """
    boot = resources.files("npu_runner.core.remote").joinpath("boot.py").read_text("utf-8")
    with Replacement(path.parent) as files, files.open(path.name) as file:
        with tarfile.open(fileobj=file, mode="w") as tar:
            text = json.dumps(settings).encode()
            tar.addfile(_member(SETTINGS_MEMBER, len(text)), io.BytesIO(text))
            for name in track("pack", names):
                store.verify_inputs(store.read_case(name))
                for part in (INPUTS_FILE, CASE_FILE):
                    source = store.case_dir(name) / part
                    with open(source, "rb") as content:
                        tar.addfile(_member(f"{name}/{part}", source.stat().st_size), content)
        file.write(runner_process.bundle_bytes(boot))


def _member(name: str, size: int) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.size = size
    return member
