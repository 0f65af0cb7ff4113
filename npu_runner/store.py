"""The store: a plain folder of cases and of the runs that backends made on them.

    STORE/CASE/case.json
    STORE/CASE/inputs.safetensors
    STORE/CASE/runs/BACKEND/run.json
    STORE/CASE/runs/BACKEND/outputs.safetensors
    STORE/CASE/runs/BACKEND/pending.json     only until a sweep has made the run

Needs only NumPy. Every fault in a file, a name or the disk is a `StoreError` with a one-line
message. Several processes may use one store at once.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from npu_runner import ops
from npu_runner.core import tensors
from npu_runner.core.files import Replacement, locked
from npu_runner.ops import OPS

Json = Any  # what `json.loads` gives
_Record = TypeVar("_Record", "Case", "Run", "Timing")
FORMAT_VERSION = 1
ESTIMATE = "estimate"  # the timer of a run that has only an estimated time, and no outputs
STATUSES = ("ok", "unsupported", "unavailable", "failed")
CASE_FILE, INPUTS_FILE = "case.json", "inputs.safetensors"
RUN_FILE, OUTPUTS_FILE = "run.json", "outputs.safetensors"
PENDING_FILE = "pending.json"
# An output of the last timed call is stored under this prefix, if it differs from the first call's.
LAST_CALL = "last."
UNORDERED = "unordered"  # in a run's details: it was asked for its choices in no order
UNASKED = "unasked"  # there too: nobody expected it to run this case
MAX_NAME_BYTES = 200
MAX_JSON_DEPTH = 32
MAX_TIME = 1e15  # decades, in µs


class StoreError(Exception):
    """A bad name, a missing or damaged file, or a write that the disk refused."""


@dataclass(frozen=True)
class Case:
    """What case.json holds.

    `params` are the library's non-array keyword arguments, as JSON (a window is a list). The
    tensors carry the library's argument names. A case with gradients also has `dout`, the
    cotangent of the op's first result. `ops` lists each op's arguments.
    """

    name: str
    op: str
    params: dict[str, Json]
    inputs_sha256: str
    tensors: dict[str, dict[str, Json]]  # name -> {"dtype": "bfloat16", "shape": [...]}
    source: dict[str, Json] = field(default_factory=dict)  # how the inputs were made
    format_version: int = FORMAT_VERSION

    @property
    def grad(self) -> bool:
        return any(name in self.tensors for name in OPS[self.op].names("cotangent")[:1])

    @property
    def sha256(self) -> str:
        """Identifies the question that a run answers: the op, the parameters and the inputs."""
        question: list[Json] = [self.op, self.params, self.inputs_sha256]
        if self.format_version > 2:  # such a version may give the same arguments a new meaning
            question.append(self.format_version)
        return hashlib.sha256(json.dumps(question, sort_keys=True).encode()).hexdigest()


@dataclass(frozen=True)
class Timing:
    """Times of single calls after warm-up. A case with gradients times forward plus backward."""

    timer: str  # "device", "wall" (synchronised), "interpreter" (never a kernel's time), ESTIMATE
    samples_us: list[float]
    compile_s: float | None = None  # compilation or the first call; in no sample
    method: str = ""  # such as "torch.profiler"
    parts_us: dict[str, list[float]] = field(default_factory=dict)  # stages timed apart


@dataclass(frozen=True)
class Run:
    """What run.json holds. `Store.write_run` fills in the hashes."""

    backend: str
    status: str  # one of STATUSES
    reason: str = ""  # why the status is not "ok"
    device: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    op_called: str = ""
    timing: Timing | None = None
    notes: list[str] = field(default_factory=list)  # such as how the inputs were repacked
    details: dict[str, Json] = field(default_factory=dict)  # the backend's own, as JSON
    inputs_sha256: str = ""
    case_sha256: str = ""
    outputs_sha256: str = ""

    @property
    def is_estimate(self) -> bool:
        return self.timing is not None and self.timing.timer == ESTIMATE

    def stale_reason(self, case: Case) -> str | None:
        """Why this run must not be compared as a run of `case`; None if it may."""
        if self.inputs_sha256 != case.inputs_sha256:
            return "the case's inputs changed after this run; run it again"
        if self.case_sha256 != case.sha256:
            return "the case's parameters changed after this run; run it again"
        return None


def check_name(name: str, kind: str = "case") -> str:
    """Return `name` if it is one visible folder name, and so cannot leave the store."""
    if not name.strip() or not name.isprintable():
        problem = "is empty or has an unprintable character"
    elif name.startswith(".") or "/" in name or "\\" in name:
        problem = "starts with a dot or has a slash"
    elif len(name.encode()) > MAX_NAME_BYTES:
        problem = f"is longer than {MAX_NAME_BYTES} bytes"
    else:
        return name
    raise StoreError(f"{kind} name {name!r} {problem}; use a plain folder name such as 'causal-4k'")


class Store:
    """The store at `root`. The folder is made by the first write."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root)

    def case_dir(self, name: str) -> Path:
        return self.root / check_name(name)

    def run_dir(self, name: str, backend: str) -> Path:
        return self.case_dir(name) / "runs" / check_name(backend, "backend")

    def has_case(self, name: str) -> bool:
        return (self.case_dir(name) / CASE_FILE).exists()

    def case_names(self) -> list[str]:
        if not self.root.is_dir():
            raise StoreError(f"no store at {self.root}: it is not a folder")
        return _folders_with(self.root, CASE_FILE)

    def run_names(self, name: str) -> list[str]:
        """The backends that have a run of this case, stale or not."""
        return _folders_with(self.case_dir(name) / "runs", RUN_FILE)

    def pending_names(self, name: str) -> list[str]:
        """The backends that a sweep set out to run on this case, and has not."""
        return _folders_with(self.case_dir(name) / "runs", PENDING_FILE)

    def is_pending(self, name: str, backend: str) -> bool:
        return os.path.exists(self.run_dir(name, backend) / PENDING_FILE)

    def mark_pending(self, name: str, backend: str) -> None:
        """Until `write_run`. Where the disk refuses, the run itself will fail and say why."""
        with contextlib.suppress(OSError):
            (folder := self.run_dir(name, backend)).mkdir(parents=True, exist_ok=True)
            (folder / PENDING_FILE).write_text(_dumps({"format_version": FORMAT_VERSION}))

    def clear_pending(self, name: str, backend: str) -> None:
        with contextlib.suppress(OSError):
            (self.run_dir(name, backend) / PENDING_FILE).unlink()
            self.run_dir(name, backend).rmdir()  # if it holds no run

    def write_case(
        self,
        name: str,
        op: str,
        params: Mapping[str, Json],
        inputs: Mapping[str, ArrayLike],
        source: Mapping[str, Json] | None = None,
    ) -> Case:
        """Store or replace a case. Earlier runs stay, and are stale unless nothing changed."""
        if op not in OPS:
            raise StoreError(f"case {name!r} has op {op!r}; use one of {', '.join(OPS)}")
        folder = self.case_dir(name)
        with _explained("write", folder):
            arrays = {key: tensors.as_stored(key, value) for key, value in inputs.items()}
            shapes = _described(arrays)
            plain_params, plain_source = json.loads(_dumps([dict(params), dict(source or {})]))
            with Replacement(folder) as files:
                with files.open(INPUTS_FILE) as file:
                    digest = tensors.write(file, arrays)
                version = _format_version(op, plain_params | shapes)
                case = Case(name, op, plain_params, digest, shapes, plain_source, version)
                with files.open(CASE_FILE) as file:
                    file.write(_manifest(case, named_by_folder="name"))
        return case

    def read_case(self, name: str) -> Case:
        path = self.case_dir(name) / CASE_FILE
        with _explained("read", path):
            case = _record(Case, {**_read_manifest(path), "name": name})
            if case.op not in OPS:
                raise ValueError(f"its op is {case.op!r}, not one of {', '.join(OPS)}")
            for key, entry in case.tensors.items():
                described = isinstance(entry, dict) and isinstance(entry.get("dtype"), str)
                if not (described and _is_list_of(int, entry.get("shape"))):
                    raise ValueError(f"its tensor {key!r} is {entry!r}, not a dtype and a shape")
        if case.format_version < _format_version(case.op, case.params | case.tensors):
            return dataclasses.replace(case, tensors=_described(self.read_inputs(case)))
        return case

    def read_inputs(self, case: Case) -> dict[str, np.ndarray]:
        """The case's tensors, checked against its hash. bfloat16 is `tensors.BFLOAT16`.

        Those of an earlier format are migrated, so that they mean what they did. The file stays.
        """
        path, formats = self.case_dir(case.name) / INPUTS_FILE, ops.part(case.op, "formats")
        inputs = _read_checked(path, case.inputs_sha256)
        if formats and case.format_version < formats.version(case.params | _described(inputs)):
            with _explained("read", path):
                return formats.migrated(case.params, inputs)
        return inputs

    def verify_inputs(self, case: Case) -> None:
        """Check the inputs against their hash in constant memory."""
        path = self.case_dir(case.name) / INPUTS_FILE
        with _explained("read", path), open(path, "rb") as file:
            digest = hashlib.sha256()
            while chunk := file.read(1 << 20):
                digest.update(chunk)
            _check_hash(digest.hexdigest(), case.inputs_sha256)

    def write_run(
        self, case: Case, run: Run, outputs: Mapping[str, ArrayLike] | None = None
    ) -> Run:
        """Store or replace `run.backend`'s run of `case`, and return it with its hashes."""
        if run.status not in STATUSES:
            raise StoreError(f"run status {run.status!r} is not one of {', '.join(STATUSES)}")
        folder = self.run_dir(case.name, run.backend)
        with _explained("write", folder), Replacement(folder) as files:
            digest = ""
            files.remove(PENDING_FILE)
            if outputs:
                arrays = {key: tensors.as_stored(key, value) for key, value in outputs.items()}
                with files.open(OUTPUTS_FILE) as file:
                    digest = tensors.write(file, arrays)
            else:
                files.remove(OUTPUTS_FILE)
            run = dataclasses.replace(
                run,
                inputs_sha256=case.inputs_sha256,
                case_sha256=case.sha256,
                outputs_sha256=digest,
            )
            with files.open(RUN_FILE) as file:
                file.write(_manifest(run, named_by_folder="backend"))
        return run

    def offer_run(
        self,
        case: Case,
        run: Run,
        outputs: Mapping[str, ArrayLike] | None = None,
        tried: bool = True,
    ) -> bool:
        """Whether it was stored: a backend that could not try spares a good run from elsewhere."""
        if (run.status == "unavailable" or not tried) and self.good_run(case, run.backend):
            self.clear_pending(case.name, run.backend)
            return False
        self.write_run(case, run, outputs)
        return True

    def good_run(self, case: Case, backend: str) -> Run | None:
        """The stored run, if it is readable, succeeded and is not stale."""
        with contextlib.suppress(StoreError):
            run = self.read_run(case.name, backend)
            return run if run and run.status == "ok" and not run.stale_reason(case) else None
        return None

    def read_run(self, name: str, backend: str) -> Run | None:
        """The stored run, or None. Ask `Run.stale_reason` before comparing it."""
        path = self.run_dir(name, backend) / RUN_FILE
        with _explained("read", path):
            if not path.exists():
                return None
            values = {**_read_manifest(path), "backend": backend}
            if values.get("timing") is not None:
                timing = values["timing"] = _record(Timing, values["timing"])
                times = [timing.samples_us, *timing.parts_us.values(), [timing.compile_s or 0]]
                if not all(_is_list_of((int, float), samples) for samples in times):
                    raise ValueError("its timing holds something that is not a number")
                if odd := [x for samples in times for x in samples if not 0 <= x < MAX_TIME]:
                    raise ValueError(f"its timing holds {odd[0]!r:.20}, which is no time")
            run = _record(Run, values)
            if run.status not in STATUSES:
                raise ValueError(f"its status is {run.status!r}, not one of {', '.join(STATUSES)}")
            if not _is_list_of(str, run.notes):
                raise ValueError("its notes hold something that is not text")
            if not isinstance(run.details.get("imports", {}), dict):
                raise ValueError("its imports are not a JSON object")
        return run

    def read_outputs(self, case: Case, run: Run) -> dict[str, np.ndarray]:
        """The run's tensors, checked against its hash. A stale run is refused."""
        folder = self.run_dir(case.name, run.backend)
        if reason := run.stale_reason(case):
            raise StoreError(f"{folder} is stale: {reason}")
        if not run.outputs_sha256:
            raise StoreError(f"{folder} has no outputs: its status is {run.status}")
        return _read_checked(folder / OUTPUTS_FILE, run.outputs_sha256)


@contextlib.contextmanager
def _explained(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or str(error)
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = "the disk is full; free some space and run again (what was stored is intact)"
        raise StoreError(f"cannot {verb} {path}: {cause}") from error
    except ValueError as error:
        raise StoreError(f"cannot {verb} {path}: {error}") from error


def _folders_with(parent: Path, file_name: str) -> list[str]:
    with _explained("list", parent):
        found = (path.parent.name for path in parent.glob(f"*/{file_name}"))
        return sorted(name for name in found if not name.startswith("."))


def _check_hash(found: str, recorded: str) -> None:
    if found != recorded:
        raise ValueError(
            f"it was changed or truncated after it was stored (SHA-256 {found[:12]}, recorded "
            f"{recorded[:12]}); copy it again or make it anew"
        )


def _read_checked(path: Path, sha256: str) -> dict[str, np.ndarray]:
    with _explained("read", path), open(path, "rb") as file:
        arrays, digest = tensors.read(file)
        _check_hash(digest, sha256)
    return arrays


def _dumps(value: object) -> str:
    def plain(item: object) -> Json:
        if isinstance(item, (np.generic, np.ndarray)):
            return item.tolist()
        raise ValueError(f"{item!r} cannot be stored as JSON")

    return json.dumps(value, indent=1, default=plain) + "\n"


def _manifest(record: Case | Run, named_by_folder: str) -> bytes:
    values = dataclasses.asdict(record)
    del values[named_by_folder]
    return _dumps({"format_version": FORMAT_VERSION, **values}).encode()


def _described(arrays: Mapping[str, np.ndarray]) -> dict[str, dict[str, Json]]:
    return {n: {"dtype": tensors.dtype_name(x), "shape": list(x.shape)} for n, x in arrays.items()}


def _format_version(op: str, given: Mapping[str, Json]) -> int:
    """The first whose readers give these arguments our meaning. A later one means more."""
    rows = OPS[op].options.values() if op in OPS else ()
    versions = [FORMAT_VERSION, *(row.since for row in rows if row.name in given)]
    if formats := ops.part(op, "formats"):
        versions.append(formats.version(given))
    return max(versions)


def _read_manifest(path: Path) -> dict[str, Json]:
    # The lock waits out a writer that has replaced the tensors but not yet the manifest.
    with locked(path.parent, shared=True):
        data = path.read_bytes()
    try:
        values = json.loads(data)  # given bytes, this takes a BOM and UTF-16 too
        depth = _depth(values)
    except RecursionError:
        depth = MAX_JSON_DEPTH + 1
    except ValueError as error:
        raise ValueError(f"it is truncated or not JSON ({error}); copy it again") from None
    if depth > MAX_JSON_DEPTH:
        raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} deep, so it is damaged")
    version = values.get("format_version") if isinstance(values, dict) else None
    if not isinstance(version, int):
        raise ValueError("it has no format_version, so it is not a file of a pallas-fa store")
    parts = (values.get(key) for key in ("params", "tensors"))
    given = {name: x for part in parts if isinstance(part, dict) for name, x in part.items()}
    if version > (known := _format_version(str(values.get("op")), given)):
        raise ValueError(
            f"it has format version {version} and this release reads such a file up to {known}; "
            "upgrade pallas-fa"
        )
    return values


def _depth(value: Json) -> int:
    items = list(value.values()) if isinstance(value, dict) else value
    return 1 + max(map(_depth, items), default=0) if isinstance(items, list) else 0


def _is_list_of(kind: type | tuple[type, ...], values: Json) -> bool:
    return isinstance(values, list) and all(isinstance(value, kind) for value in values)


def _record(kind: type[_Record], values: Json) -> _Record:
    """Build a dataclass from JSON. Unknown keys are skipped, so later releases may add some."""
    if not isinstance(values, dict):
        raise ValueError(f"its {kind.__name__.lower()} is not a JSON object")
    known = {}
    for item in dataclasses.fields(kind):
        if item.name in values:
            value = known[item.name] = values[item.name]
            expected = {"str": str, "dict": dict, "list": list}.get(str(item.type).split("[")[0])
            if expected and not isinstance(value, expected):
                raise ValueError(f"its {item.name!r} is {value!r}, not a {expected.__name__}")
        elif item.default is item.default_factory is dataclasses.MISSING:
            raise ValueError(f"it lacks {item.name!r}")
    return kind(**known)
