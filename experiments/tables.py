"""Writing a table to results/: Markdown to read, and JSON with every figure in full."""

import datetime
import json
import os
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lab import devices, output
from npu_runner.core.files import Replacement

type Row = dict[str, Any]  # a column's key -> its cell

RESULTS_VARIABLE = "OPLAB_RESULTS"
NOT_RUN = 77  # the exit status of a script that lacks an input, and so kept its table


def results_folder() -> Path:
    return Path(os.environ.get(RESULTS_VARIABLE) or Path(__file__).parent.parent / "results")


def write(
    name: str,
    title: str,
    rows: Sequence[output.Row],
    columns: output.Columns = None,
    *,
    device: str,
    method: str,
    versions: Mapping[str, str] | None = None,
    command: str | None = None,
    notes: Sequence[str] = (),
) -> Path:
    """Writes results/NAME.md and results/NAME.json, and prints the table.

    `method` says how the figures were obtained: measured, estimated or published. It and `notes`
    are Markdown; cells are text. `versions` add to those of Python, pallas-fa and jax.
    """
    installed = {package: output.version(package) for package in ("pallas-fa", "jax")}
    all_versions = {"python": platform.python_version(), **installed, **(versions or {})}
    about = {
        "title": title,
        "command": command or f"python -m experiments.{name}",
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


def not_run(name: str, title: str, reason: str, command: str | None = None) -> None:
    """For a script whose device is absent: keeps its table, or else writes one that says so."""
    output.note(f"{name}: not run: {reason}")
    if not (results_folder() / f"{name}.md").exists():
        write(name, title, [], device="none", method=f"not run: {reason}", command=command)


def require_gpu(name: str, title: str) -> None:
    if reason := devices.absent("cuda"):
        not_run(name, title, reason)
        raise SystemExit(0)
