"""oplab matmul"""

from typing import Annotated

import typer

from lab import cases
from lab.cases.values import Normal, Random, float_dtype
from lab.commands import options
from lab.commands.run_flags import RunFlags, run_generated


@options.flag_groups
def command(
    *,
    m: Annotated[int, typer.Option("--M", min=1, help="Rows of a.")] = 256,
    k: Annotated[int, typer.Option("--K", min=1, help="Terms of each sum.")] = 1024,
    n: Annotated[int, typer.Option("--N", min=1, help="Columns of b.")] = 256,
    dtype: Annotated[str, typer.Option(help="float16, bfloat16 or float32.")] = "bfloat16",
    seed: int = 42,
    name: Annotated[str, typer.Option(help="The case's name.")] = "matmul",
    store_path: options.StoreOption = options.DEFAULT_STORE,
    flags: RunFlags,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> int:
    """Store one case of a @ b (normal values), run it and compare."""
    shapes = {"a": (m, k), "b": (k, n)}
    tensors = {key: Random(shape, float_dtype(dtype), Normal()) for key, shape in shapes.items()}
    recipe = cases.from_tensors(name, "matmul", tensors, seed=seed)
    return run_generated(store_path, recipe, flags, as_json, verbose)
