"""The loop that every backend process runs. Needs only NumPy.

A process is started once for many cases, and calls `main` with its maker of backends::

    PROGRAM --store S --backend NAME [--repeats N] [--warmup N] [--option KEY=VALUE]...
            [--cases-from FILE] [--] [CASE]...

With no case named it runs the whole store. `--cases-from` takes one name a line, in UTF-8; `-` is
standard input, read lazily, so a parent may hand cases over one at a time. `--repeats 0` turns
timing off. Every named case is run: the parent decides what is already done.

Standard output carries only events, one JSON object a line, each flushed at once. Whatever else
the process or its native libraries print goes to standard error::

    {"event": "ready", "backend": NAME, "device": "...", "versions": {...}}
    {"event": "unavailable", "backend": NAME, "reason": "..."}        (in place of "ready")
    {"event": "start", "case": CASE}
    {"event": "finish", "case": CASE, "status": "ok", "reason": "", "stored": true}
    {"event": "done"}

A run is on disk before its "finish". Its status is ok, unsupported, unavailable or failed; an
unavailable backend still writes a run for each case. `stored` is false when no run was written:
the case is unreadable, the disk is full, or the backend is unavailable here and the store holds a
good run of it from another machine, which is kept.

A parent starts a case's time limit at "start". If the limit passes or the process dies, the parent
writes that case's failed run and starts a new process for the cases that have no "finish". It does
the same when the process ends without "done" after a "finish", which means that the case left the
device unusable. The exit status is 0 if all runs are ok, 1 if not, and 2 for bad usage.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from npu_runner.core.sources import Imports
from npu_runner.ops import OPS
from npu_runner.store import LAST_CALL, Case, Json, Run, Store, StoreError, Timing, check_name

Event = dict[str, Json]
_Value = TypeVar("_Value")
MAX_REASON_LENGTH = 600
BUDGET_US = 1e6  # for the warm-up, and again for the timed calls


class Unsupported(Exception):
    """The backend cannot run this case. NotImplementedError is taken the same way."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


class Unavailable(Exception):
    """The backend cannot run on this machine: no device, or a library is missing."""


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise Unavailable(
            f"PyTorch is not installed for {sys.executable}; pip install torch there, or name "
            "another Python with --runner-python or OPLAB_RUNNER_PYTHON"
        )


class DeviceLost(Exception):
    """The case failed and left the device unusable, so the other cases need a new process."""


NO_TRACE = "wall time, since the profiler gave no complete trace"


@dataclass(frozen=True)
class Settings:
    repeats: int = 15  # timed calls; 0 for no timing
    warmup: int = 3
    options: Mapping[str, str] = field(default_factory=dict)  # the backend's own

    def choice(self, option: str, allowed: Sequence[str]) -> str:
        """The option's value, which is the first of `allowed` unless it was given."""
        if (value := self.options.get(option, allowed[0])) not in allowed:
            raise Unavailable(f"there is no {option}={value}; use one of {', '.join(allowed)}")
        return value


@dataclass(frozen=True)
class Result:
    """What a backend made of one case. `outputs` are the first call's; see also `store.Run`."""

    outputs: Mapping[str, ArrayLike]
    op_called: str
    timing: Timing | None = None
    notes: Sequence[str] = ()
    details: Mapping[str, Json] = field(default_factory=dict)
    last: Mapping[str, ArrayLike] | None = None  # the outputs of the last timed call


class Backend(Protocol):
    """Made once a process by a function of `Settings`, which may raise `Unavailable`."""

    device: str
    versions: dict[str, str]

    def run(self, case: Case, inputs: dict[str, np.ndarray]) -> Result: ...


def check_takes(case: Case, takes: Mapping[str, Collection[str]], backend: str) -> None:
    """Refuse a case unless `takes`, from op to options, lists all that can change its result."""
    if case.op not in takes:
        raise Unsupported(f"{backend} has no {case.op}")
    op = OPS[case.op]
    used = op.in_use(op.keywords({**case.params, **case.tensors}))
    if refused := sorted(set(used) - set(takes[case.op])):
        raise Unsupported(f"{backend} has no argument {', '.join(refused)}, which this case uses")


class KeepLast(Generic[_Value]):
    """Wraps a call that is being timed, so that its last result can be judged too."""

    last: _Value

    def __init__(self, call: Callable[[], _Value]) -> None:
        self._call = call

    def __call__(self) -> _Value:
        vars(self).pop("last", None)  # its memory is free for this call, as it would be unwrapped
        self.last = self._call()
        return self.last


def time_wall(call: Callable[[], object], settings: Settings) -> list[float]:
    """Wall times in µs of `call`, which must wait for its device. Slow calls get fewer samples."""
    samples: list[float] = []
    for count in (settings.warmup, settings.repeats):
        samples = []
        while len(samples) < count and sum(samples) < BUDGET_US:
            start = time.perf_counter()
            call()
            samples.append((time.perf_counter() - start) * 1e6)
    return samples


def one_line(error: BaseException) -> str:
    """An exception as a table cell."""
    text = " ".join(str(error).split())
    explained = (Unsupported, Unavailable, DeviceLost, StoreError, NotImplementedError)
    if not text or not isinstance(error, explained):
        text = f"{type(error).__name__}: {text}".rstrip(": ")
    return text if len(text) <= MAX_REASON_LENGTH else text[: MAX_REASON_LENGTH - 3] + "..."


def serve(
    store: Store,
    name: str,
    make_backend: Callable[[], Backend],
    cases: Iterable[str],
    emit: Callable[[Event], None],
) -> bool:
    """Run the cases, store each run, and report as described above. True if all were ok."""
    backend: Backend | None = None
    try:
        backend = make_backend()
    except Exception as error:
        if not isinstance(error, (Unavailable, ImportError)):
            traceback.print_exc()
        blank = Run(name, "unavailable", one_line(error))
        emit({"event": "unavailable", "backend": name, "reason": blank.reason})
    else:
        blank = Run(name, "ok", device=backend.device, versions=backend.versions)
        emit(
            {"event": "ready", "backend": name, "device": blank.device, "versions": blank.versions}
        )

    imports = Imports(Path(blank.versions["file"])) if "file" in blank.versions else None
    all_ok = True
    for case_name in cases:
        emit({"event": "start", "case": case_name})
        run, outputs, stored, lost = blank, None, False, False
        try:
            case = store.read_case(case_name)
            if backend is not None:
                run, outputs, lost = _attempt(store, case, backend, blank)
            if imports:  # after the call, since a function may import more
                run = dataclasses.replace(run, details={**run.details, "imports": imports.so_far()})
            stored = store.offer_run(case, run, outputs)
        except StoreError as error:
            run = dataclasses.replace(blank, status="failed", reason=one_line(error))
        all_ok &= run.status == "ok"
        outcome = {"status": run.status, "reason": run.reason, "stored": stored}
        emit({"event": "finish", "case": case_name, **outcome})
        if lost:
            return False
    emit({"event": "done"})
    return all_ok


def _attempt(
    store: Store, case: Case, backend: Backend, blank: Run
) -> tuple[Run, Mapping[str, np.ndarray] | None, bool]:
    """The run, its outputs, and whether the device was lost."""
    try:
        result = backend.run(case, store.read_inputs(case))
        outputs = {key: np.asarray(value) for key, value in result.outputs.items()}
        details = dict(result.details)
        if result.last is not None:
            last = {key: np.asarray(value) for key, value in result.last.items()}
            if missing := [key for key in outputs if key not in last]:
                raise ValueError(f"the last timed call gave no {missing[0]}, and the first did")
            other = {
                LAST_CALL + key: last[key] for key in outputs if _differ(outputs[key], last[key])
            }
            outputs, details["bits_repeat"] = outputs | other, not other
    except Exception as error:
        status = "failed"
        if isinstance(error, (Unsupported, NotImplementedError)):
            status = "unsupported"
        elif isinstance(error, Unavailable):
            status = "unavailable"
        elif not isinstance(error, (StoreError, ValueError)):
            traceback.print_exc()
        run = dataclasses.replace(blank, status=status, reason=one_line(error))
        return run, None, isinstance(error, DeviceLost)
    run = dataclasses.replace(
        blank,
        op_called=result.op_called,
        timing=result.timing,
        notes=list(result.notes),
        details=details,
    )
    return run, outputs, False


def _differ(a: np.ndarray, b: np.ndarray) -> bool:
    return (a.shape, a.dtype) != (b.shape, b.dtype) or a.tobytes() != b.tobytes()


@contextlib.contextmanager
def event_stream() -> Iterator[Callable[[Event], None]]:
    """Reserve standard output for events; from now on, all else printed goes to standard error."""
    sys.stdout.flush()
    with os.fdopen(os.dup(1), "w") as events:
        os.dup2(2, 1)
        yield lambda event: print(json.dumps(event), file=events, flush=True)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return int(text)


def _option(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    return key, value


def _parser(prog: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog, description="Run one backend on stored cases.")
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="default: every case in the store")
    add("--store", required=True, help="the store's folder")
    add("--backend", required=True, help="the backend's name")
    add("--cases-from", metavar="FILE", help="case names, one a line; - for standard input")
    add("--repeats", type=_count, default=Settings.repeats, help="timed calls; 0 for no timing")
    add("--warmup", type=_count, default=Settings.warmup, help="calls before timing")
    add("--device", type=_count, metavar="N", help="which Ascend card; as --option device=N")
    add("--option", type=_option, action="append", default=[], metavar="KEY=VALUE")
    return parser


def main(
    make: Callable[[str, Settings], Backend],
    argv: Sequence[str] | None = None,
    prog: str | None = None,
    known: Collection[str] = (),
) -> int:
    """The command line of a backend process. If names are `known`, any other is a function's."""
    parser = _parser(prog)
    args = parser.parse_args(argv)
    if known and args.backend not in known and ":" not in args.backend:
        parser.error(f"unknown backend {args.backend!r}; use one of {', '.join(known)}")
    store = Store(args.store)
    if args.device is not None:
        args.option.append(("device", str(args.device)))
    settings = Settings(args.repeats, args.warmup, dict(args.option))
    with contextlib.ExitStack() as stack:
        try:
            check_name(args.backend, "backend")
            cases: Iterable[str] = args.cases or store.case_names()
            if args.cases_from:
                source = 0 if args.cases_from == "-" else args.cases_from
                lines = stack.enter_context(open(source, encoding="utf-8-sig", errors="replace"))
                cases = (line.rstrip("\n") for line in lines if line.strip())
            elif not cases:
                parser.error(f"the store {store.root} has no cases")
            else:
                for name in set(cases) & set(store.case_names()):
                    store.mark_pending(name, args.backend)
        except (StoreError, OSError) as error:
            parser.error(str(error))
        emit = stack.enter_context(event_stream())
        try:
            return int(
                not serve(store, args.backend, lambda: make(args.backend, settings), cases, emit)
            )
        except KeyboardInterrupt:
            return 130
