"""oplab top_k"""

from typing import Annotated

import typer

from lab import cases
from lab.cases.values import Normal, Random, float_dtype
from lab.commands import options
from lab.commands.run_flags import RunFlags, run_generated


@options.flag_groups
def command(
    *,
    rows: Annotated[int, typer.Option("--T", "--rows", min=1)] = 128,
    width: Annotated[int, typer.Option("--N", "--width", min=1, help="Values in a row.")] = 256,
    k: Annotated[int, typer.Option("--k", help="How many of them to keep.")] = 8,
    dtype: Annotated[str, typer.Option(help="float16, bfloat16 or float32.")] = "bfloat16",
    seed: int = 42,
    name: Annotated[str, typer.Option(help="The case's name.")] = "top_k",
    store_path: options.StoreOption = options.DEFAULT_STORE,
    flags: RunFlags,
    unordered: options.Unordered = False,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> int:
    """Store one top_k case (normal values), run it and compare."""
    x = Random((rows, width), float_dtype(dtype), Normal())
    recipe = cases.from_tensors(name, "top_k", {"x": x}, {"k": k}, seed=seed)
    return run_generated(store_path, recipe, flags, as_json, verbose, unordered)
