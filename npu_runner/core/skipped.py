"""The calls that a recording saw and did not store: STORE/NAME.skipped.json, one a recording."""

from __future__ import annotations

import dataclasses
import glob
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from npu_runner.core.files import Replacement
from npu_runner.store import FORMAT_VERSION, Json, Store, StoreError

SUFFIX = ".skipped.json"
_Entry = TypeVar("_Entry")


@dataclasses.dataclass(frozen=True)
class Skipped:
    call: str
    module: str  # its path in the model; empty outside any module
    reason: str
    count: int


def write(store: Store, name: str, calls: Sequence[Skipped]) -> None:
    write_list(store, name + SUFFIX, "calls", calls)


def read(store: Store, name: str | None = None) -> list[Skipped]:
    """Those of the recording `name`, or of every one."""

    def call(x: Json) -> Skipped:
        return Skipped(str(x["call"]), str(x["module"]), str(x["reason"]), int(x["count"]))

    lists = read_lists(store, name, SUFFIX, "calls", "list of skipped calls", call)
    return [x for calls in lists.values() for x in calls]


def write_list(store: Store, file_name: str, key: str, entries: Sequence[Any]) -> None:
    """Replaces a recording's list of dataclasses. An empty list has no file."""
    listed = {"format_version": FORMAT_VERSION, key: list(map(dataclasses.asdict, entries))}
    try:
        with Replacement(store.root) as files:
            if entries:
                with files.open(file_name) as file:
                    file.write(json.dumps(listed, indent=1).encode() + b"\n")
            else:
                files.remove(file_name)
    except OSError as error:
        raise StoreError(f"cannot write {store.root / file_name}: {error.strerror}") from error


def read_lists(
    store: Store,
    name: str | None,
    suffix: str,
    key: str,
    what: str,
    parse: Callable[[Json], _Entry],
) -> dict[str, list[_Entry]]:
    """The list of the recording `name`, or of every one."""
    found = {}
    for path in sorted(store.root.glob(f"{glob.escape(name) if name else '[!.]*'}{suffix}")):
        try:
            entries = json.loads(path.read_bytes())[key]
            found[path.name.removesuffix(suffix)] = list(map(parse, entries))
        except (OSError, ValueError, LookupError, TypeError, OverflowError, RecursionError):
            raise StoreError(
                f"cannot read {path}: it is no {what}; copy it again, or delete it"
            ) from None
    return found
