"""Refusing a case that this machine's memory or disk cannot hold."""

import contextlib
import os
import shutil
from pathlib import Path

from lab.output import size

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_bytes() -> int:
    """The machine's memory, or its container's limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def require_memory(name: str, input_bytes: int, result_elements: int = 0) -> None:
    # A backend holds the inputs twice (as read, and on its device); the reference is float64.
    needed, have = 2 * input_bytes + 8 * result_elements, memory_bytes()
    if needed > have:
        raise ValueError(
            f"case {name!r} is too large: its inputs take {size(input_bytes)}, checking it needs "
            f"{size(needed)} of memory, and this machine has {size(have)}; use a smaller batch, "
            "fewer heads or shorter sequences"
        )


def require_disk(name: str, folder: Path, needed: int) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise ValueError(
            f"case {name!r} is too large: with one run it takes {size(needed)} of disk, and "
            f"{existing} has {size(free)} free; free some space, or use another --store"
        )
