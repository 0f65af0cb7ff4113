"""Writing a table to results/: Markdown to read, and JSON with every figure in full."""

import argparse
import datetime
import importlib
import json
import os
import platform
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from experiments import EXPERIMENTS, needs
from experiments.fingerprint import fingerprint
from lab import output
from npu_runner.core.files import Replacement

type Row = dict[str, Any]  # a column's key -> its cell

RESULTS_VARIABLE = "OPLAB_RESULTS"
RESULTS = Path(__file__).parent.parent / "results"


def results_folder() -> Path:
    return Path(os.environ.get(RESULTS_VARIABLE) or RESULTS)


def write(
    name: str,
    title: str,
    rows: Sequence[output.Row],
    columns: output.Columns = None,
    *,
    device: str,
    method: str,
    versions: Mapping[str, str] | None = None,
    flags: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> Path:
    """Writes results/NAME.md and results/NAME.json, and prints the table.

    `method` says how the figures were obtained: measured, estimated or published. It and `notes`
    are Markdown; cells are text. `versions` add to those of Python, pallas-fa and jax. `flags` are
    those that a run needs to give the same rows.
    """
    installed = {package: output.version(package) for package in ("pallas-fa", "jax")}
    all_versions = {"python": platform.python_version(), **installed, **(versions or {})}
    about = {
        "title": title,
        "command": shlex.join(["python", "-m", "experiments", name, *flags]),
        "fingerprint": fingerprint(name),
        "device": device,
        "versions": all_versions,
        "date": datetime.date.today().isoformat(),
        "method": method,
        "notes": list(notes),
    }
    listed = ", ".join(f"{package} {version}" for package, version in all_versions.items())
    facts = (
        f"- Command: `{about['command']}`\n- Device: {output.markdown(device)}\n"
        f"- Versions: {output.markdown(listed)}\n- Date: {about['date']}\n"
        f"- Data: [{name}.json]({name}.json)"
    )
    table = [output.markdown_table(rows, columns)] if rows else []
    page = "\n\n".join([f"# {title}", method, facts, *table, *notes]) + "\n"
    lines = ",\n".join(f"  {json.dumps(output.plain(row))}" for row in rows)
    data = f'{json.dumps(about, indent=1)[:-2]},\n "rows": [\n{lines}\n ]\n}}\n'
    with Replacement(results_folder()) as files:
        for suffix, text in (("md", page), ("json", data)):
            with files.open(f"{name}.{suffix}") as file:
                file.write(text.encode())
    if rows:
        output.say(output.text_table(rows, columns))
    return results_folder() / f"{name}.md"


def bullets(lines: Sequence[str]) -> list[str]:
    """Lines of text as one of a table's `notes`, or as none."""
    return ["\n".join(f"- {output.markdown(line)}" for line in lines)] if lines else []


def read(name: str, folder: Path | None = None) -> dict[str, Any]:
    """The table's JSON; empty if there is none."""
    path = (folder or results_folder()) / f"{name}.json"
    return json.loads(path.read_bytes()) if path.exists() else {}


def parser(name: str) -> argparse.ArgumentParser:
    """For a script's flags."""
    description = importlib.import_module(f"experiments.{EXPERIMENTS[name].script}").__doc__
    return argparse.ArgumentParser(f"python -m experiments {name}", description=description)


def require(name: str) -> None:
    """Ends the script if this machine lacks what it needs."""
    if reason := needs.lacking(name):
        not_run(name, reason)


def not_run(name: str, reason: str) -> NoReturn:
    raise SystemExit(f"{name}: not run, table kept: {reason}")
