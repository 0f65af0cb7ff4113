"""oplab router"""

from typing import Annotated

import typer

from lab import cases
from lab.commands import options
from lab.commands.run_flags import RunFlags, run_generated


@options.flag_groups
def command(
    *,
    tokens: Annotated[int, typer.Option("--T", "--tokens", help="Tokens.")] = 128,
    experts: Annotated[int, typer.Option("--N", "--experts", help="Routed experts.")] = 256,
    shared: Annotated[
        int | None,
        typer.Option("--shared", "--n-shared", help="Shared experts. Default: 1; with softmax, 0."),
    ] = None,
    k: Annotated[int, typer.Option("--k", help="Routed experts that a token gets.")] = 6,
    dtype: Annotated[str, typer.Option(help="float16, bfloat16 or float32.")] = "float16",
    route_scale: float = 1.5,
    global_scale: float = 2.0,
    scoring: Annotated[str, typer.Option(help="sigmoid or softmax.")] = "sigmoid",
    renormalize: bool = True,
    bias: bool = True,
    n_groups: int = 1,
    top_groups: int = 1,
    grad: Annotated[bool, typer.Option("--grad", help="Also compare dlogits.")] = False,
    sharp: options.Sharp = False,
    seed: int = 42,
    name: Annotated[str, typer.Option(help="The case's name.")] = "router",
    store_path: options.StoreOption = options.DEFAULT_STORE,
    flags: RunFlags,
    unordered: options.Unordered = False,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> int:
    """Store one router case (logits 2 x normal, bias 0.1 x normal), run it and compare."""
    recipe = cases.router(
        name,
        tokens,
        experts,
        k,
        n_shared=int(scoring != "softmax") if shared is None else shared,
        dtype=dtype,
        bias=bias,
        grad=grad,
        sharp=sharp,
        seed=seed,
        route_scale=route_scale,
        global_scale=global_scale,
        scoring=scoring,
        renormalize=renormalize,
        n_groups=n_groups,
        top_groups=top_groups,
    )
    return run_generated(store_path, recipe, flags, as_json, verbose, unordered)
