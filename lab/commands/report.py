"""`oplab report`: a store as one HTML page and as Markdown."""

from pathlib import Path
from typing import Annotated

import typer

from lab import backends, cases, output
from lab.commands import options
from lab.compare.judging import Policy
from lab.compare.layers import Layers
from lab.compare.rows import skipped_calls
from lab.report import contents, page, text
from npu_runner.core.files import Replacement

RENDERERS = {".html": page.render, ".htm": page.render, ".md": text.render}


def command(
    path: options.StoreArgument,
    files: Annotated[
        list[Path] | None,
        typer.Option(
            "--output",
            "--out",
            "-o",
            metavar="FILE",
            help="A .html or .md file; may be repeated. Default: report.html and .md in STORE.",
        ),
    ] = None,
    named: Annotated[
        list[str] | None, typer.Option("--backends", metavar="A,B", help="Only these backends.")
    ] = None,
    strict: options.Strict = False,
    unordered: options.Unordered = False,
    rtol: options.Rtol = None,
    atol: options.Atol = None,
    as_json: options.Json = False,
) -> int:
    """Write the verdicts, causes, error heat maps, timings and devices of what is stored.

    The page is self-contained. The exit status is that of `oplab compare`.
    """
    store, names = cases.locate(path)
    files = files or [path / "report.html", path / "report.md"]
    for file in files:
        if file.suffix.lower() not in RENDERERS or file.is_dir():
            raise ValueError(f"--output {file} must be a file whose name ends in .html or .md")
    wanted = backends.split(named)
    stored = wanted and list(map(backends.stored_name, wanted))
    policy = Policy.of(store, wanted, unordered, strict).within(rtol, atol, store, names)
    report = contents.gather(store, names, stored, policy)
    if store.root == path:
        report.layers.modules = Layers.of(store).modules
        report.skipped = output.without_folders(skipped_calls(store, strict))
    for file in files:
        rendered = RENDERERS[file.suffix.lower()](report)
        with Replacement(file.parent) as folder, folder.open(file.name) as stream:
            stream.write(rendered.encode())
    if as_json:
        about = {"ok": report.agrees, "flops_covered": report.layers.least_covered()}
        output.print_json({"file": file, **about} for file in files)
    else:
        output.say(f"{report.headline}.")
        for line in report.layers.sentences():
            output.say(output.printable(line))
        for file in files:
            output.say(f"Wrote {output.printable(str(file))}")
    return int(not report.agrees)
