"""What a host must be told to start a backend, with the files of a user's function."""

import base64
from pathlib import Path

from lab import output
from lab.backends import Entry, user_files
from npu_runner.store import Json

MAX_SOURCE_BYTES = 2**23


def describe(entry: Entry) -> dict[str, Json]:
    """For `npu_runner.core.remote.programs`. The function's own file is the first source."""
    sources = {}
    if entry.source:
        main = Path(entry.options["file"])
        files = user_files.local_sources(main)
        if (size := sum(path.stat().st_size for path in files)) > MAX_SOURCE_BYTES:
            raise ValueError(
                f"{main.name} imports {output.size(size)} of source beside it, and at most "
                f"{output.size(MAX_SOURCE_BYTES)} is sent; install that on the host, and move "
                f"{main.name} to a folder of its own"
            )
        for path in files:
            name = path.relative_to(main.parent).as_posix()
            sources[name] = base64.b64encode(path.read_bytes()).decode()
    options = dict(entry.options)
    return {"name": entry.name, "in_lab": entry.in_lab, "options": options, "sources": sources}
