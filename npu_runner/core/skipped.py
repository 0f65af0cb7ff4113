"""The calls that a recording saw and did not store: STORE/NAME.skipped.json, one a recording."""

from __future__ import annotations

import dataclasses
import glob
import json
from collections.abc import Sequence

from npu_runner.core.files import Replacement
from npu_runner.store import FORMAT_VERSION, Store, StoreError

SUFFIX = ".skipped.json"


@dataclasses.dataclass(frozen=True)
class Skipped:
    call: str
    module: str  # its path in the model; empty outside any module
    reason: str
    count: int


def write(store: Store, name: str, calls: Sequence[Skipped]) -> None:
    """Replaces the list of the recording `name`. An empty list has no file."""
    listed = {"format_version": FORMAT_VERSION, "calls": list(map(dataclasses.asdict, calls))}
    try:
        with Replacement(store.root) as files:
            if calls:
                with files.open(name + SUFFIX) as file:
                    file.write(json.dumps(listed, indent=1).encode() + b"\n")
            else:
                files.remove(name + SUFFIX)
    except OSError as error:
        raise StoreError(f"cannot write {store.root / name}{SUFFIX}: {error.strerror}") from error


def read(store: Store, name: str | None = None) -> list[Skipped]:
    """Those of the recording `name`, or of every one."""
    found = []
    for path in sorted(store.root.glob(f"{glob.escape(name) if name else '[!.]*'}{SUFFIX}")):
        try:
            found += [
                Skipped(str(x["call"]), str(x["module"]), str(x["reason"]), int(x["count"]))
                for x in json.loads(path.read_bytes())["calls"]
            ]
        except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
            raise StoreError(
                f"cannot read {path}: it is no list of skipped calls; copy it again, or delete it"
            ) from None
    return found
