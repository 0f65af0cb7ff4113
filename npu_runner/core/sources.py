"""The local files that a user's function is made of, and whether they have changed since a run."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

_INSTALLED = {"site-packages", "dist-packages"}
_OURS = ("__main__", "lab", "npu_runner")


def source_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


class Imports:
    """Hashes each module of this process that is not installed, when it is first seen."""

    def __init__(self, main: Path) -> None:
        self._main, self._library = Path(os.path.abspath(main)), Path(sysconfig.get_path("stdlib"))
        self._seen: set[str] = set()
        self._hashes: dict[str, str] = {}
        self.so_far()

    def so_far(self) -> dict[str, str]:
        """By path, which is relative for a file in or below the folder of `main`."""
        for name in set(sys.modules.copy()) - self._seen:
            self._seen.add(name)
            # Not getattr, which would make a lazy module load.
            file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
            if not isinstance(file, str) or name.partition(".")[0] in _OURS:
                continue
            key = path = Path(os.path.abspath(file))
            if self._library in path.parents or path == self._main:
                continue
            if self._main.parent in path.parents:
                key = path.relative_to(self._main.parent)
            if not _INSTALLED & set(key.parts) and path.is_file():
                self._hashes[str(key)] = source_hash(path)
        return dict(sorted(self._hashes.items()))


def changed(main: Path, hashes: Mapping[str, object]) -> list[str]:
    """Those of these files that now differ. One far from `main` may be on another machine."""
    return [
        name
        for name, recorded in hashes.items()
        if (now := _current_hash(main.parent / name)) != recorded
        if now or not os.path.isabs(name)
    ]


def _current_hash(path: Path) -> str | None:
    try:
        return _cached_hash(path, path.stat().st_ctime_ns) if path.is_file() else None
    except (OSError, ValueError):
        return None


@functools.lru_cache(maxsize=1024)
def _cached_hash(path: Path, changed_ns: int) -> str:
    return source_hash(path)
