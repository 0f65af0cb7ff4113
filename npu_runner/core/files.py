"""Replacing several files of a folder together, and reading them as one consistent set."""

from __future__ import annotations

import contextlib
import fcntl
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def locked(folder: Path, *, shared: bool) -> Iterator[None]:
    """Hold an advisory lock on a folder. It leaves no file behind and dies with its process."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        # Some network file systems cannot lock a folder. Hashes still expose a mixed set there.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


class Replacement:
    """New versions of a folder's files. Nothing changes unless all were written in full."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._staged: dict[Path, Path] = {}
        self._removed: list[Path] = []

    def __enter__(self) -> Replacement:
        self._folder.mkdir(parents=True, exist_ok=True)
        return self

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        temporary = self._folder / f".{name}.{uuid.uuid4().hex}.tmp"
        self._staged[temporary] = self._folder / name
        with open(temporary, "xb") as file:
            yield file

    def remove(self, name: str) -> None:
        self._removed.append(self._folder / name)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            if error_type is None:
                with locked(self._folder, shared=False):
                    try:
                        self._commit()
                    except KeyboardInterrupt:  # stopping halfway would spoil both versions
                        self._commit(resuming=True)
                        raise
        finally:
            for temporary in self._staged:
                temporary.unlink(missing_ok=True)

    def _commit(self, resuming: bool = False) -> None:
        for temporary, path in self._staged.items():
            if not resuming or temporary.exists():
                os.replace(temporary, path)
        for path in self._removed:
            path.unlink(missing_ok=True)
