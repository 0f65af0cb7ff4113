"""`oplab capture`: the runner stores a model's calls, and this lists or compares the new cases."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from lab import output, runner_process
from lab.commands import options
from lab.commands.parameter_flags import flags_of
from lab.commands.run_flags import RunFlags, run_and_compare
from lab.compare.display import Display, wrapped
from lab.compare.layers import Layers
from lab.compare.rows import Row, skipped_calls
from lab.intake.text import read_text
from npu_runner.commands.capture import FLAGS
from npu_runner.store import Case, Store

_COLUMNS = ("case", "module", "tokens", "heads", "kv_heads", "head_dim", "dtype", "features")
CaptureFlags: Any = flags_of(FLAGS)  # the runner takes them as they are


@options.flag_groups
def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hugging Face model, or a checkpoint's folder.")
    ],
    *,
    store: options.StoreOption = options.DEFAULT_STORE,
    text: Annotated[
        str | None, typer.Option(help="What the model reads. Default: a built-in passage.")
    ] = None,
    text_file: Annotated[Path | None, typer.Option(help="A file that holds the text.")] = None,
    ops: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Other ATen ops to store, such as rms_norm,silu."),
    ] = None,
    capture: CaptureFlags,
    flags: RunFlags,
    as_json: options.Json = False,
) -> int:
    """Store a Hugging Face model's calls, each with the model's own output.

    With --backends, also run those on every call, and say at which layer each first departs. A
    --device that is a bare number is then their card.
    """
    if text_file is not None:
        if text is not None:
            raise ValueError("give --text or --text-file, not both")
        text = read_text(text_file).rstrip()
    if capture.device and capture.device.isdecimal():
        flags.device, capture.device = int(capture.device), None
    if capture.golden and flags.listed is not None:
        raise ValueError(
            "only a port can run a golden run's cases; use `oplab replay`, not --backends"
        )
    if flags.listed is not None:
        flags.check()
    elif flags != RunFlags(runner_python=flags.runner_python):
        raise ValueError("the flags of a run, such as --repeats and --option, need --backends")
    given = {"store": store, "ops": ",".join(ops or ()), **capture.given()}
    given |= {} if text is None else {"text": "-"}
    words = [f"--{key.replace('_', '-')}" + f"={x}" * (x is not True) for key, x in given.items()]
    output.note(f"Loading {model} and running it.")
    arguments, read = ["capture", *words, "--", model], (text or "").encode(errors="replace")
    finished = runner_process.run(arguments, flags.runner_python, read)
    if finished.returncode < 0:
        output.note(f"oplab: the runner died of signal {-finished.returncode}; is memory short?")
    if finished.returncode:
        return 2 if finished.returncode == 2 else 1
    made, opened = json.loads(finished.stdout), Store(store)
    if capture.golden:
        if as_json:
            sources = ((name, opened.read_case(name).source) for name in made["cases"])
            output.print_json(
                {"case": n, "module": x["module"], "order": x["order"]} for n, x in sources
            )
        output.note(f"Stored {len(made['cases'])} modules' calls. Next: oplab replay {store} PORT")
        return 0
    skipped = skipped_calls(opened, recording=made["recording"])
    if made["cases"] and flags.listed is not None:
        return _compare(opened, made["cases"], flags, skipped, as_json)
    cases = map(opened.read_case, made["cases"])
    output.print_rows((_row(x, made["about"][x.name]) for x in cases), _COLUMNS, as_json=as_json)
    for row in skipped:
        output.note(wrapped(row["reason"]))
    if not made["cases"]:
        output.note(f"oplab: no call of {model} was stored")
    return int(not made["cases"])


def _compare(
    store: Store, names: Sequence[str], flags: RunFlags, skipped: list[Row], as_json: bool
) -> int:
    recording = store.read_case(names[0]).source["recording"]
    own = [name for name in store.run_names(names[0]) if name.startswith("recorded-")]
    compared = run_and_compare(store, names, flags, own)
    display = Display(as_json, by_layer=True, layers=Layers.of(store, recording))
    display.show([*compared, skipped])
    return display.status


def _row(case: Case, about: Row) -> Row:
    """`about` is what the op's recording rule says of the case."""
    row = {"case": case.name, "module": case.source["module"]}
    return dict.fromkeys(_COLUMNS) | row | about
