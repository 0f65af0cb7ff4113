"""What this machine's memory and disk can hold."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

MAX_WEIGHTS_GIB = 4.0  # of a model's weights that a recording stores, by default
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_bytes() -> int:
    """The machine's memory, or its container's limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def free_bytes(folder: Path) -> int:
    """On the disk that holds the folder, or would."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return shutil.disk_usage(existing).free


def require_disk(what: str, folder: Path, needed: int) -> None:
    if needed > (free := free_bytes(folder)):
        raise ValueError(
            f"{what} needs {needed / 1e6:,.0f} MB of disk, and {folder} has {free / 1e6:,.0f} MB "
            "free; free some space, use another store, or make it smaller"
        )
