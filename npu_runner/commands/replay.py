"""`python -m npu_runner replay`: all that a host needs to replay a PyTorch port."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from npu_runner import worker
from npu_runner.commands import DTYPES, PLACING, add_flags, imported, status_of
from npu_runner.core import loading
from npu_runner.core.sources import source_hash
from npu_runner.signoff.cases import Golden
from npu_runner.signoff.names import Names
from npu_runner.signoff.rounding import PRECISIONS
from npu_runner.store import check_name


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m npu_runner replay",
        description="Run a port against a store's golden run. `oplab compare` gives the verdicts.",
    )
    add = parser.add_argument
    add("store", help="a store with a golden run")
    add("port", help="a checkpoint, or FILE.py:FUNCTION, which returns a torch.nn.Module")
    add("--name", default="port", help="the port's name as a backend")
    add("--dtype", choices=DTYPES, help="default: bfloat16 for a checkpoint, or as returned")
    add("--attention", choices=("eager", "sdpa"), help="for a checkpoint; default: transformers'")
    add("--names", metavar="FILE", help="JSON from the port's modules to the golden model's")
    add("--precision", choices=PRECISIONS, help="what it computes in, if that is not its dtype")
    add_flags(parser, PLACING)
    return parser


def _from_function(args: argparse.Namespace) -> Any:
    if args.attention or args.device_map:
        raise ValueError("--attention and --device-map are for a checkpoint, not for a function")
    torch, (file, _, name) = imported("torch"), args.port.rpartition(":")
    device = args.device and imported("npu_runner.capture.placement").device(args.device)
    try:
        port = loading.from_file(Path(file).resolve(), name, "torch")()
    except worker.Unavailable as error:
        raise ValueError(str(error)) from error
    if not isinstance(port, torch.nn.Module):
        raise ValueError(f"{args.port} must return a torch.nn.Module, not a {type(port).__name__}")
    return port.to(device=device or None, dtype=args.dtype and getattr(torch, args.dtype))


def _replay(args: argparse.Namespace) -> worker.Event:
    check_name(args.name, "backend")
    try:
        names = json.loads(Path(args.names).read_bytes()) if args.names else None
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read --names {args.names}: {error}") from error
    Names(names)
    golden = Golden(args.store)
    versions = {}
    if (file := Path(args.port.rpartition(":")[0])).suffix == ".py":
        port = _from_function(args)
        versions = {"file": str(file.resolve()), "source": source_hash(file)}
    else:
        # A checkpoint is loaded as the golden model was, so that their paths agree.
        with_head = not golden.cases[-1].source["class"].endswith("Model") or any(
            "logits" in slot for slot in golden.roots[0].outputs
        )
        options = {"device": args.device, "device_map": args.device_map, "with_head": with_head}
        load = imported("npu_runner.capture.model").load
        port = load(args.port, args.dtype or "bfloat16", attention=args.attention, **options)
    run = imported("npu_runner.signoff.replay").run
    cases = run(golden, port, args.name, names, args.precision, **versions)
    return {"name": args.name, "cases": cases}


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    return status_of(lambda: _replay(args))
