"""`oplab shrink`: cut a failing case down to a small one that still fails."""

import dataclasses
import functools
import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from lab import backends, cases, output, sweep
from lab.commands import options
from lab.commands.run_flags import RunFlags
from lab.compare.judging import Policy
from lab.compare.rows import Row
from lab.explain import explain
from lab.intake import storing
from lab.ops.recipe import OPTIONAL
from lab.report.contents import options_of
from lab.shrink import Failure, Shrunk, shrink
from npu_runner.ops.custom import CUSTOM_OP
from npu_runner.ops.module import MODULE_OP
from npu_runner.store import MAX_NAME_BYTES, Store

SUFFIX = "-shrunk"
_SCRATCH = "candidate"


def command(
    path: Annotated[Path, typer.Argument(metavar="STORE/CASE", help="The failing case's folder.")],
    backend: Annotated[
        str | None,
        typer.Option(
            "--backend",
            "--backends",
            help="A backend's name, or FILE.py:FUNCTION. Default: the first that failed.",
        ),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help=f"The new case's name. Default: CASE{SUFFIX}.")
    ] = None,
    seconds: Annotated[
        float, typer.Option(min=0, help="Stop after this long, and keep the best.")
    ] = 600.0,
    option: options.BackendOptions = None,
    runner_python: options.RunnerPython = None,
    timeout: options.Timeout = sweep.Settings.timeout_s,
    as_json: options.Json = False,
) -> int:
    """Cut a case's batch, heads, lengths and options while a backend fails in the same way.

    The small case is stored beside the original, with that backend's run. The exit status is 1
    when one was stored, since it is a mismatch, and 0 when the backend does not fail.
    """
    store, names = cases.locate(path)
    if len(names) != 1:
        raise ValueError(f"{path} holds {len(names)} cases; name one, as in {path}/CASE")
    case = store.read_case(names[0])
    if case.op in (CUSTOM_OP, MODULE_OP):
        raise ValueError(
            f"a {case.op} case cannot be shrunk; `oplab explain` says where it is wrong"
        )
    typed = backend is not None
    backend = backend or _first_failing(store, case.name)
    if backend is None:
        return _nothing(f"every stored run of {case.name!r} agrees", as_json)
    if name is not None and store.has_case(name):
        raise ValueError(f"the store already has a case {name!r}; give another --name")
    # A backend whose bits change may fail only on a later call.
    stored = store.read_run(case.name, backends.stored_name(backend))
    repeats = 2 * bool(stored and stored.details.get("bits_repeat") is False)
    settings = RunFlags(None, runner_python, timeout, repeats, warmup=0, option=option).settings()
    entry = _runnable(store, case.name, backend, typed, settings)
    source = {"kind": "shrunk", "from": case.name, "backend": entry.name}
    source[OPTIONAL] = case.source.get(OPTIONAL, [])
    recipe = cases.from_tensors(case.name, case.op, store.read_inputs(case), case.params, source)

    with tempfile.TemporaryDirectory(prefix=".shrink-", dir=store.root) as folder:
        scratch = Store(folder)
        with sweep.Session(scratch, entry, settings) as session:
            attempt = functools.partial(_attempt, scratch, session)
            if (failure := attempt(recipe, first=True)) is None:
                return _nothing(f"{entry.name} passes {case.name!r} now", as_json)
            state = Shrunk(recipe, failure)
            try:
                with output.Progress("shrinking") as progress:
                    for _ in shrink(state, attempt, seconds):
                        progress.advance(_sizes(state.recipe))
            except KeyboardInterrupt:
                output.note("interrupted: storing the smallest case so far")
    name = _store(store, state, name)

    rows = [
        {"case": case.name, **_describe(recipe)},
        {"case": name, **_describe(state.recipe), "runs": state.runs, "finished": state.finished},
    ]
    rows[1] |= {"backend": entry.name, "reason": state.failure.reason}
    output.print_rows(rows, ("case", "tensors", "options", "size"), as_json=as_json)
    output.note(f"{entry.name} still fails, after {state.runs} runs: {state.failure.reason}")
    if not state.finished:
        output.note("some cuts were not tried; shrink the new case to go on")
    output.note(f"next: oplab explain {shlex.quote(str(store.case_dir(name)))}")
    return 1


def _nothing(why: str, as_json: bool) -> int:
    output.note(f"{why}: there is nothing to shrink")
    if as_json:
        output.print_json([])
    return 0


def _first_failing(store: Store, name: str) -> str | None:
    stored = [backend for backend in store.run_names(name) if backend != backends.REFERENCE]
    if not stored:
        raise ValueError(f"case {name!r} has no runs; say which backend fails, with --backend")
    case, stale, as_run = store.read_case(name), None, Policy(current=False)
    for backend in sorted(stored, key=lambda each: each not in backends.BACKENDS):
        run = store.read_run(name, backend)
        if run is None or run.is_estimate or run.status in ("unsupported", "unavailable"):
            continue
        if run.stale_reason(case):
            stale = stale or backend
        elif run.status == "failed" or explain(store, case, backend, as_run).problems:
            return backend
    return stale


def _runnable(
    store: Store, name: str, backend: str, typed: bool, settings: sweep.Settings
) -> backends.Entry:
    run = store.read_run(name, backends.stored_name(backend))
    if run is not None and run.details.get("imported") and backend not in backends.BACKENDS:
        raise ValueError(
            f"the outputs of {backend!r} were computed elsewhere, and shrinking must run the "
            "backend again; give --backend FILE.py:FUNCTION"
        )
    if ":" in backend and not typed:
        known = (run and backends.name_to_type(run)) or backend
        raise ValueError(
            f"only the command line names code to run, never a store; if you trust it, add "
            f"--backend {shlex.quote(known)}"
        )
    return sweep.entries_of([backend], settings)[0]


def _attempt(
    scratch: Store, session: sweep.Session, recipe: cases.Recipe, first: bool = False
) -> Failure | None:
    case = scratch.write_case(_SCRATCH, recipe.op, recipe.params, recipe.inputs(), recipe.source)
    outcome = session.run(_SCRATCH)
    run = scratch.read_run(_SCRATCH, session.entry.name)
    if outcome.status == "ok" and run is not None:
        found = explain(scratch, case, run.backend)
        if not found.problems:
            return None
        return Failure(found.problems[0], found, run, scratch.read_outputs(case, run))
    if outcome.status == "failed" and outcome.started:
        return Failure(outcome.reason, None, run)
    if first:
        raise ValueError(f"{session.entry.name} cannot run this case here: {outcome.reason}")
    return None


def _store(store: Store, state: Shrunk, name: str | None) -> str:
    """Under `name`, or else CASE-shrunk, numbered if another case has that name."""
    stem = state.recipe.name.encode()[: MAX_NAME_BYTES - 2 * len(SUFFIX)].decode(errors="ignore")
    small, number = dataclasses.replace(state.recipe, name=name or stem + SUFFIX), 1
    while storing.standing(store, small) == "replaced":
        number += 1
        small = dataclasses.replace(small, name=f"{stem}{SUFFIX}-{number}")
    case = small.write(store)
    # The very run that failed: a fault that comes and goes may pass the next one.
    if state.failure.run is not None:
        store.write_run(case, state.failure.run, state.failure.outputs)
    return small.name


def _sizes(recipe: cases.Recipe) -> str:
    main = recipe.record.inputs[:2]
    return ", ".join(f"{name} {'x'.join(map(str, recipe.tensors[name].shape))}" for name in main)


def _describe(recipe: cases.Recipe) -> Row:
    described = {"tensors": _sizes(recipe), "options": " ".join(options_of(recipe))}
    return described | {"size": output.size(recipe.nbytes), "bytes": recipe.nbytes}
