"""What an archive from `oplab pack` does when Python runs it."""

from __future__ import annotations

import argparse
import json
import shlex
import shutil
import signal
import sys
import tarfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from npu_runner import cli
from npu_runner.core import supervisor
from npu_runner.core.files import Replacement
from npu_runner.core.remote import programs
from npu_runner.store import (
    CASE_FILE,
    INPUTS_FILE,
    OUTPUTS_FILE,
    PENDING_FILE,
    RUN_FILE,
    Json,
    Store,
    StoreError,
)

SETTINGS_MEMBER = ".settings.json"  # no case's name starts with a dot
_AS_RUNNER = "runner"


def main(path: str, argv: Sequence[str]) -> int:
    if argv and argv[0] == _AS_RUNNER:
        return cli.main(argv[1:])
    archive = Path(path)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:  # nohup has its way
            signal.signal(number, signal.default_int_handler)
    try:
        with tarfile.open(archive, "r:") as tar:
            members: dict[str, Any] = {
                item.name: tar.extractfile(item) for item in tar if item.isfile()
            }
            settings = json.load(members[SETTINGS_MEMBER])
            args = (_parse_replay if "port" in settings else _parse)(archive, settings, argv)
            store = Store(args.work)
            names = _unpack(members, store)
        try:
            if "port" in settings:
                return _replay(archive, store, names, args)
            return int(not _run(archive, store, names, args, settings["programs"]))
        finally:
            _collect(store, names, args.out)
    except KeyboardInterrupt:
        _say("Interrupted. Run the same command to go on.")
        return 130
    except (tarfile.TarError, KeyError, ValueError) as error:
        _say(f"error: {archive} is damaged ({error}); copy it again")
    except (StoreError, OSError) as error:
        _say(f"error: {error}")
    return 2


def _parser(archive: Path, what: str, timeout_s: float) -> argparse.ArgumentParser:
    def new_file(text: str) -> Path:
        if Path(text).is_dir() or Path(text).resolve() == archive.resolve():
            parser.error(f"--out {text} is a folder or the archive itself; name a new file")
        return Path(text)

    parser = argparse.ArgumentParser(
        f"python {archive.name}",
        description=f"{what}, and write the runs to one file for `oplab merge`.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--timeout", type=float, default=timeout_s, help="seconds for one case, or for a replay")
    add("--lab-python", default=sys.executable, help="has pallas-fa, for JAX or NumPy functions")
    add("--work", type=Path, default=f"{archive.stem}.store", help="where to unpack the cases")
    add("--out", type=new_file, default=f"{archive.stem}.runs.zip", help="the file to carry back")
    return parser


def _parse_replay(
    archive: Path, settings: dict[str, Json], argv: Sequence[str]
) -> argparse.Namespace:
    port = settings["port"]
    parser = _parser(archive, "Replay a port against the packed golden run", port["timeout_s"])
    parser.epilog = "Other flags, such as --device and --dtype, go to the replay."
    parser.allow_abbrev = False
    parser.add_argument("--port", help="a checkpoint or a PyTorch FILE.py:FUNCTION that is here")
    parser.add_argument("--name", default=port["name"], help="the port's name as a backend")
    args, flags = parser.parse_known_args(argv)
    port |= {"name": args.name, "timeout_s": args.timeout, "flags": [*port["flags"], *flags]}
    if args.port:
        port |= {"checkpoint": args.port, "in_lab": False, "sources": {}}
    if not (port["sources"] or port["checkpoint"]):
        parser.error("no port was packed; name one with --port")
    args.port = port
    return args


def _replay(archive: Path, store: Store, names: Sequence[str], args: argparse.Namespace) -> int:
    for name in names:
        store.mark_pending(name, args.name)
    runner = [sys.executable, str(archive), _AS_RUNNER]
    return programs.replay(args.port, store.root, store.root / ".sources", runner, args.lab_python)


def _parse(archive: Path, settings: dict[str, Json], argv: Sequence[str]) -> argparse.Namespace:
    parser = _parser(archive, "Run the packed cases", settings["timeout_s"])
    add, known = parser.add_argument, [*{**cli.BACKENDS, **settings["programs"]}]
    add("--backends", default=",".join(settings["backends"]), help=", ".join(known))
    add("--option", action="append", default=settings["options"], help="KEY=VALUE for a backend")
    add("--device", help="the card's number; short for --option device=N")
    add("--repeats", type=int, default=settings["repeats"], help="timed calls; 0 for no timing")
    add("--again", action="store_true", help="also run what has already succeeded")
    args = parser.parse_args(argv)
    args.backends = [x.strip() if ":" in x else x.strip().lower() for x in args.backends.split(",")]
    args.option += [f"device={args.device}"] if args.device else []
    if unknown := [name for name in args.backends if name not in known]:
        parser.error(f"there is no backend {unknown[0]!r} here; use {', '.join(known)}")
    if bad := [option for option in args.option if "=" not in option]:
        parser.error(f"--option {bad[0]!r} is not KEY=VALUE")
    if args.repeats < 0 or not args.timeout > 0:
        parser.error("--repeats must be 0 or more, and --timeout more than 0")
    return args


def _unpack(members: dict[str, Any], store: Store) -> list[str]:
    """Only a case's two files are ever written, under a name that the store accepts."""
    suffix = f"/{CASE_FILE}"
    names = [name[: -len(suffix)] for name in members if name.endswith(suffix)]
    for name in names:
        with Replacement(store.case_dir(name)) as files:
            for part in (INPUTS_FILE, CASE_FILE):
                with files.open(part) as file:
                    shutil.copyfileobj(members[f"{name}/{part}"], file)
    return names


def _run(
    archive: Path,
    store: Store,
    names: Sequence[str],
    args: argparse.Namespace,
    packed: dict[str, Json],
) -> bool:
    """`packed` describes the backends that `oplab pack` was given."""
    all_ok, commands, waiting = True, {}, set()
    for backend in args.backends:
        plain = {"name": backend, "in_lab": False, "options": {}, "sources": {}}
        program = packed.get(backend, plain)
        file = programs.place(program, store.root / ".sources")
        arguments = [f"--store={store.root.absolute()}", f"--backend={backend}", "--cases-from=-"]
        arguments += [f"--repeats={args.repeats}", *(f"--option={x}" for x in args.option)]
        runner = [sys.executable, str(archive), _AS_RUNNER]
        commands[backend] = programs.command(program, file, arguments, runner, args.lab_python)
        for name in names:
            run = store.good_run(store.read_case(name), backend)
            # The folder of a user's file is named for its contents, so an edit shows in its path.
            if args.again or not run or (file and run.versions.get("file") != str(file)):
                store.mark_pending(name, backend)
                waiting.add((name, backend))
    for backend, command in commands.items():
        with supervisor.Supervisor(supervisor.Launch(command), args.timeout) as worker:
            for number, name in enumerate(names, start=1):
                result = "already done"
                if (name, backend) in waiting or store.is_pending(name, backend):
                    outcome = worker.run(name)
                    supervisor.record(store, backend, outcome)
                    all_ok &= outcome.status == "ok"
                    result = f"{outcome.status} {outcome.reason}".strip()
                    never_started = outcome.status == "failed" and not outcome.started
                    if never_started and "lab.remote" in command:
                        result += f"; --lab-python {programs.NEEDS_LAB}"
                _say(f"[{number}/{len(names)}] {backend} on {name}: {result}")
    return all_ok


def _collect(store: Store, names: Sequence[str], out: Path) -> None:
    runs = [store.run_dir(name, backend) for name in names for backend in store.run_names(name)]
    paths = [run / part for run in runs for part in (RUN_FILE, OUTPUTS_FILE)]
    paths += store.root.glob(f"*/runs/*/{PENDING_FILE}")
    with Replacement(out.parent) as files, files.open(out.name) as file:
        archive = zipfile.ZipFile(file, "w", strict_timestamps=False)
        with archive:
            for path in filter(Path.exists, paths):
                archive.write(path, path.relative_to(store.root))
    _say(f"Wrote {len(runs)} run(s) to {out}. Carry it back, and run:")
    _say(f"  oplab merge STORE {shlex.quote(out.name)}")


def _say(text: str) -> None:
    print("".join(c if c.isprintable() else " " for c in text), file=sys.stderr, flush=True)
