"""Reproduces every table that this machine can: python -m experiments [NAME]..."""

import argparse
import subprocess
import sys
from pathlib import Path

from experiments import EXPERIMENTS, tables
from lab import devices, output


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m experiments", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(EXPERIMENTS))
    names = parser.parse_args(argv).names
    if unknown := [name for name in names if name not in EXPERIMENTS]:
        parser.error(f"no experiment is called {unknown[0]!r}; use {', '.join(EXPERIMENTS)}")
    rows, failed = [], False
    for name in names or EXPERIMENTS:
        if reason := devices.absent(EXPERIMENTS[name][1]):
            result = f"not run, table kept: {reason}"
            failed |= bool(names)
        else:
            output.note(f"== {name}")
            command = [sys.executable, "-m", f"experiments.{name}"]
            status = subprocess.run(command, cwd=Path(__file__).parent.parent).returncode
            results = {0: "done", tables.NOT_RUN: "not run, table kept: it lacks an input"}
            result = results.get(status, f"failed with status {status}")
            failed |= status not in results
        rows.append({"experiment": name, "result": result})
    output.print_rows(rows)
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
