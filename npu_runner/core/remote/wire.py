"""Messages over a pair of pipes: a line of JSON, then the bytes of the files that it lists."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import IO

from npu_runner.core.files import Replacement
from npu_runner.store import Json

GREETING = b"pallas-fa agent ready\n"
_CHUNK_BYTES = 1 << 20
_CUT_SHORT = "the connection closed in the middle of a file"
_LONGEST_LINE = 1 << 24


class Disconnected(Exception):
    """The other side has gone, or sent something that is not a message."""


class Wire:
    """`on_data` is called before each wait for the other side."""

    def __init__(
        self, incoming: IO[bytes], outgoing: IO[bytes], on_data: Callable[[], object] = lambda: None
    ) -> None:
        self._incoming, self._outgoing, self._on_data = incoming, outgoing, on_data

    def send(self, message: Mapping[str, Json], files: Sequence[Path] = ()) -> None:
        sizes = {path.name: os.path.getsize(path) for path in files}
        self.write(json.dumps({**message, "files": sizes}).encode() + b"\n")
        for path in files:
            with open(path, "rb") as file:
                self._copy(file, self.write, sizes[path.name], f"{path} changed while it was sent")

    def write(self, data: bytes) -> None:
        self._on_data()
        try:
            self._outgoing.write(data)
            self._outgoing.flush()
        except OSError:
            raise Disconnected("the connection closed") from None

    def receive(self, folder: Path | None = None, names: Collection[str] = ()) -> dict[str, Json]:
        """The next message. Its files, which must be among `names`, go into `folder` together."""
        self._on_data()
        line = self._incoming.readline(_LONGEST_LINE)
        if not line.endswith(b"\n"):
            raise Disconnected("the connection closed")
        try:
            message = json.loads(line)
            sizes = {name: int(size) for name, size in message["files"].items()}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Disconnected(f"unexpected output {line[:80]!r}") from None
        if any(name not in names or size < 0 for name, size in sizes.items()):
            raise Disconnected(f"unexpected files {sizes}")
        if sizes and folder:
            with Replacement(folder) as files:
                for name, size in sizes.items():
                    with files.open(name) as file:
                        self._copy(self._incoming, file.write, size, _CUT_SHORT)
        return message

    def _copy(self, file: IO[bytes], write: Callable[[bytes], object], size: int, why: str) -> None:
        while size:
            self._on_data()
            if not (chunk := file.read(min(size, _CHUNK_BYTES))):
                raise Disconnected(why)
            write(chunk)
            size -= len(chunk)
