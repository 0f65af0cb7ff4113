"""`oplab capture`: the runner stores a model's activations, and this lists the new cases."""

import json
import subprocess
from pathlib import Path
from typing import Annotated, Any

import typer

from lab import output, runner_process
from lab.commands import options
from lab.intake.text import read_text
from npu_runner.store import Case, Store

_COLUMNS = ("case", "tokens", "heads", "kv_heads", "head_dim", "dtype", "features")


def command(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A Hugging Face model, or a checkpoint's folder.")
    ],
    store: options.StoreOption = options.DEFAULT_STORE,
    text: Annotated[
        str | None, typer.Option(help="What the model reads. Default: a built-in passage.")
    ] = None,
    text_file: Annotated[Path | None, typer.Option(help="A file that holds the text.")] = None,
    layers: Annotated[str, typer.Option(help="Such as 0,7,20-29.")] = "all",
    max_tokens: Annotated[int, typer.Option(min=1, help="The text is cut to this length.")] = 512,
    dtype: Annotated[str, typer.Option(help="bfloat16, float16 or float32.")] = "bfloat16",
    name: Annotated[
        str | None, typer.Option(help="Cases are called NAME-layerNN. Default: the model's name.")
    ] = None,
    runner_python: options.RunnerPython = None,
    as_json: options.Json = False,
) -> int:
    """Store the q, k and v that each attention layer of a Hugging Face model sees on a text."""
    if text_file is not None:
        if text is not None:
            raise ValueError("give --text or --text-file, not both")
        text = read_text(text_file).rstrip()
    given = {"store": store, "layers": layers, "max-tokens": max_tokens, "dtype": dtype}
    given |= {"name": name, "text": None if text is None else "-"}
    flags = [f"--{flag}={value}" for flag, value in given.items() if value is not None]
    output.note(f"Loading {model} and running it once.")
    finished = subprocess.run(
        runner_process.command(["capture", *flags, "--", model], runner_python),
        env=runner_process.environment(runner_python),
        input=(text or "").encode(errors="replace"),
        stdout=subprocess.PIPE,
    )
    if finished.returncode < 0:
        output.note(f"oplab: the runner died of signal {-finished.returncode}; is memory short?")
    if finished.returncode:
        return 2 if finished.returncode == 2 else 1
    cases = map(Store(store).read_case, json.loads(finished.stdout)["cases"])
    output.print_rows(map(_row, cases), _COLUMNS, as_json=as_json)
    return 0


def _row(case: Case) -> dict[str, Any]:
    _, tokens, heads, head_dim = case.tensors["q"]["shape"]
    features = ["causal"] if case.params.get("causal") else []
    features += [f"{key} {case.params[key]}" for key in ("window", "softcap") if key in case.params]
    features += [key for key in ("mask", "sinks") if key in case.tensors]
    kv_heads, dtype = case.tensors["k"]["shape"][2], case.tensors["q"]["dtype"]
    values = (case.name, tokens, heads, kv_heads, head_dim, dtype, features)
    return dict(zip(_COLUMNS, values, strict=True))
