"""`oplab plan`."""

from pathlib import Path
from typing import Annotated, Any

import jax
import typer

from lab import cases, output
from lab.commands import options
from lab.commands.attention.flags import AttentionFlags
from lab.commands.plan import display, metadata, rows
from lab.ops.values import Random
from npu_runner.store import CASE_FILE, Case, Store, StoreError
from pallas_fa.attention.arguments import describe
from pallas_fa.attention.gpu.scheduler.plan import make_plan
from pallas_fa.backends import H100_SMS

MOST_CORES = 4096


@options.flag_groups
def command(
    flags: AttentionFlags,
    path: Annotated[
        Path | None, typer.Argument(metavar="[STORE/CASE]", help="Default: the case of the flags.")
    ] = None,
    cores: Annotated[
        int, typer.Option(min=1, max=MOST_CORES, help="Cores to plan for: an H100's by default.")
    ] = H100_SMS,
    file: Annotated[
        Path | None,
        typer.Option("--metadata", help="An Ascend metadata buffer: raw, .npy, safetensors, text."),
    ] = None,
    items: Annotated[bool, typer.Option("--items", help="List every item of every core.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show how an attention call is split over the cores: ranges, merges and imbalance.

    Ascend's split is shown beside ours when the case has a run with metadata, or with --metadata.
    That option alone only decodes the buffer.
    """
    jax.config.update("jax_platforms", "cpu")  # planning needs no accelerator
    if path and path.is_file() and path.name != CASE_FILE and not file:
        path, file = None, path
    has_flags = flags != AttentionFlags()
    if path and has_flags:
        raise ValueError(f"give either {path} or flags that describe a case, not both")
    theirs = metadata.read_metadata(file) if file else None
    found, call = [], None
    if path or has_flags or not file:
        if path:
            store, case = _stored_case(path)
            arguments = cases.keywords(case, store.read_inputs(case))
            theirs = theirs or _stored_metadata(store, case)
        else:
            recipe = flags.recipe()
            arguments = cases.keywords(recipe, {k: _undrawn(x) for k, x in recipe.tensors.items()})
        spec, operands = describe(**arguments)
        call = spec, operands.sequences
        found += rows.our_rows(make_plan(*call, cores))
    if theirs:
        found += rows.ascend_rows(theirs, call)
    if as_json:
        output.print_json(found)
    else:
        display.show(found, items)


def _undrawn(tensor: Any) -> Any:
    is_drawn = not isinstance(tensor, Random)
    return tensor if is_drawn else jax.ShapeDtypeStruct(tensor.shape, tensor.dtype)


def _stored_case(path: Path) -> tuple[Store, Case]:
    store, names = cases.locate(path.parent if path.name == CASE_FILE else path)
    if len(names) != 1:
        raise ValueError(f"{path} holds {len(names)} cases; name one, as STORE/CASE")
    case = store.read_case(names[0])
    if case.op != "attention":
        raise ValueError(f"{path} is a {case.op} case; only attention has a plan")
    return store, case


def _stored_metadata(store: Store, case: Case) -> metadata.Metadata | None:
    run = store.read_run(case.name, "ascend")
    if run is None or run.status != "ok":
        return None
    try:
        words = store.read_outputs(case, run).get("metadata")
        if words is None:
            raise ValueError(f"{run.op_called} has none")
        return metadata.decode(words)
    except (ValueError, StoreError) as error:
        output.note(f"The metadata of the ascend run is not shown: {error}")
        return None
