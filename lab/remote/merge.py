"""Taking runs that were made elsewhere into a store.

Nothing that comes back is trusted: it is staged apart, read as a store, checked against the case
and against its own hashes, and only then written, by the store itself.
"""

import contextlib
import dataclasses
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from npu_runner.core import room
from npu_runner.store import (
    OUTPUTS_FILE,
    PENDING_FILE,
    RUN_FILE,
    Case,
    Json,
    Run,
    Store,
    StoreError,
)

type Row = dict[str, Json]

_RUN_FILES = (RUN_FILE, OUTPUTS_FILE, PENDING_FILE)


@contextlib.contextmanager
def staging(store: Store) -> Iterator[Store]:
    """An empty store, hidden inside `store`: temporary folders are often too small."""
    with tempfile.TemporaryDirectory(prefix=".incoming-", dir=store.root) as folder:
        yield Store(folder)


def adopt(
    store: Store, case: Case, source: Store, backend: str, details: Mapping[str, Json]
) -> tuple[Run, bool]:
    """Checks `source`'s run of `case` and stores it. Also returns whether it was stored."""
    run = source.read_run(case.name, backend)
    if run is None:
        raise StoreError(f"no {RUN_FILE} came back")
    if reason := run.stale_reason(case):
        raise StoreError(reason)
    has_outputs = run.outputs_sha256 or (run.status == "ok" and not run.is_estimate)
    outputs = source.read_outputs(case, run) if has_outputs else None
    run = dataclasses.replace(run, details={**run.details, **details})
    return run, store.offer_run(case, run, outputs)


def merge(store: Store, returned: Path) -> list[Row]:
    """Merges a zip of runs, or a copy of a store. A bad run is a row, and the others go on."""
    known = set(store.case_names())
    with contextlib.ExitStack() as stack:
        source = Store(returned)
        if not returned.is_dir():
            source = stack.enter_context(staging(store))
            _unpack(returned, source)
        found = sorted(path.parts[-4:-1:2] for path in source.root.glob(f"*/runs/*/{RUN_FILE}"))
        if not found:
            raise ValueError(f"{returned} holds no runs; give the .runs.zip that the archive wrote")
        rows = []
        for name, backend in found:
            row: Row = {"case": name, "backend": backend}
            try:
                if name not in known:
                    raise StoreError(f"{store.root} has no such case")
                run, stored = adopt(store, store.read_case(name), source, backend, {})
                reason = run.reason if stored else f"kept the good run; {run.reason}"
                status = "skipped" if run.details.get("judged_at") else run.status
                row |= {"status": status, "merged": stored, "reason": reason}
            except StoreError as error:
                reason = str(error).replace(f"{source.root}{os.sep}", "")
                row |= {"status": "refused", "merged": False, "reason": reason}
            rows.append(row)
        for name in sorted(known):
            for backend in source.pending_names(name):
                store.mark_pending(name, backend)
                row = {"case": name, "backend": backend, "status": "missing", "merged": False}
                rows.append(row | {"reason": "the sweep there was stopped before this run"})
    return rows


def _unpack(path: Path, target: Store) -> None:
    """Copies out the members that end in CASE/runs/BACKEND/FILE, as plain files."""
    try:
        with zipfile.ZipFile(path) as archive:
            wanted = {}
            for member in archive.infolist():
                parts = member.filename.replace("\\", "/").split("/")
                if ".." in parts or not parts[0]:
                    raise ValueError(
                        f"{path} has a member that points outside it, {member.filename!r}, so "
                        "nothing was merged"
                    )
                if parts[-3:-2] == ["runs"] and parts[-1] in _RUN_FILES and parts[3:]:
                    wanted[target.run_dir(parts[-4], parts[-2]) / parts[-1]] = member
            room.require_disk(path.name, target.root, 2 * sum(m.file_size for m in wanted.values()))
            for destination, member in wanted.items():
                destination.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as packed, open(destination, "wb") as file:
                    shutil.copyfileobj(packed, file)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise ValueError(
            f"{path} is damaged, cut short or not a zip file ({error}); copy it again, or give the "
            "folder of runs"
        ) from None
