"""Remakes the tables in results/. With no NAME, all that this machine can."""

import argparse
import importlib
import inspect
import itertools
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from experiments import EXPERIMENTS, index, needs, reproduce, tables
from lab import output

_OURS = ("--check", "--index", "--json")


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "python -m experiments",
        description=__doc__,
        epilog="After a single NAME, flags go to its script: see python -m experiments NAME --help",
        allow_abbrev=False,
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--list", action="store_true", help="show each table's status and needs")
    mode.add_argument(
        "--check", action="store_true", help="keep the table, and say whether a new run repeats it"
    )
    mode.add_argument("--index", action="store_true", help="only rewrite results/README.md")
    parser.add_argument("--json", action="store_true", help="with --list")
    if argv and argv[0] in EXPERIMENTS and not {*argv[1:]} & {*_OURS, *EXPERIMENTS}:
        return _run(argv[0], argv[1:])
    given = parser.parse_args(argv)
    for name in itertools.filterfalse(EXPERIMENTS.__contains__, given.names):
        parser.error(f"no experiment is called {name!r}; --list shows them")
    if given.json and not given.list:
        parser.error("--json goes with --list")
    if given.names and (given.list or given.index):
        parser.error("--list and --index take no NAME")
    if given.list:
        index.show(given.json)
    elif given.index:
        index.write()
    else:
        return _run_each(given.names, given.check)
    return 0


def _run(name: str, flags: list[str]) -> int:
    """In this process. A script with flags may have work that needs nothing, such as --help."""
    if "libtpu" in EXPERIMENTS[name].needs:  # its kernels' outputs are checked in the interpreter
        os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")
    script = importlib.import_module(f"experiments.{EXPERIMENTS[name].script}")
    has_flags = bool(inspect.signature(script.main).parameters)
    if not has_flags:
        tables.parser(name).parse_args(flags)
    if not flags:
        tables.require(name)
    status = script.main(flags) if has_flags else script.main()
    index.write()
    return status or 0


def _run_each(names: list[str], check: bool) -> int:
    """Each in its own process. What this machine cannot run is a failure only if it was named."""
    rows, failed = [], False
    for name in names or EXPERIMENTS:
        reason = needs.lacking(name)
        if check and index.status(name) == "never":
            reason = "there is no table to check"
        if reason:
            passed, result = not names, f"not run, table kept: {reason}"
        else:
            output.note(f"== {name}")
            passed, result = _check(name) if check else _remake(name, [], tables.results_folder())
        rows.append({"experiment": name, "result": result})
        failed |= not passed
    output.print_rows(rows)
    return int(failed)


def _remake(name: str, flags: list[str], folder: Path) -> tuple[bool, str]:
    command = [sys.executable, "-m", "experiments", name, *flags]
    variables = os.environ | {tables.RESULTS_VARIABLE: str(folder.absolute())}
    status = subprocess.run(command, cwd=Path(__file__).parent.parent, env=variables).returncode
    return not status, f"failed with status {status}" if status else "done"


def _check(name: str) -> tuple[bool, str]:
    stored = tables.read(name)
    flags = shlex.split(stored["command"].partition(name)[2])  # those that the table was made with
    with tempfile.TemporaryDirectory() as folder:
        passed, result = _remake(name, flags, Path(folder))
        remade = tables.read(name, Path(folder)).get("rows", [])
    found = list(reproduce.differences(EXPERIMENTS[name].check, stored["rows"], remade))
    for difference in found:
        output.note(f"{name}: {difference}")
    if found:
        return False, f"does not reproduce: {len(found)} difference(s)"
    return passed, "reproduces" if passed else result


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(130)
