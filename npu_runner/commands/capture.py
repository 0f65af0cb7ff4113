"""`python -m npu_runner capture`."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Sequence

from npu_runner import worker
from npu_runner.commands import DTYPES, PLACING, add_flags, imported, status_of
from npu_runner.core.room import MAX_WEIGHTS_GIB
from npu_runner.core.signature import parameter
from npu_runner.store import Store, check_name

_MOST_LAYERS = 10_000
FLAGS = (
    parameter("layers", "str", "all", help="Such as 0,7,20-29. Default: all."),
    parameter("max_tokens", "int", help="Cut the text to this length. Default: all of it."),
    parameter("dtype", "str", choices=DTYPES, help="Default: bfloat16; with --golden, float32."),
    *PLACING,
    parameter("golden", "bool", help="Store every module's results, for `oplab replay`."),
    parameter("grad", "bool", help="With --golden: store the backward pass too."),
    parameter("name", "str", help="Cases are called NAME-layerNN. Default: the model's name."),
    parameter("decode", "int", 0, help="Feed this many last tokens one by one, through the cache."),
    parameter("inputs", "str", help="A safetensors file of the model's arguments, not a text."),
    parameter(
        "max_weights_gib",
        "float",
        help=f"Of experts' weights to store; 0 for none. Default: {MAX_WEIGHTS_GIB:g}.",
    ),
)


def parse_layers(text: str) -> set[int] | None:
    """The layers of a list such as "0,7,20-29"; None for "all"."""
    if text.strip().lower() == "all":
        return None
    layers: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or span.stop > _MOST_LAYERS:
            raise ValueError(f"--layers is {text!r}; use 'all' or a list such as 0,7,20-29")
        layers.update(span)
    return layers


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m npu_runner capture",
        description="Store a model's calls. Prints the cases' names as JSON.",
    )
    add = parser.add_argument
    add("model", help="a Hugging Face model's name, or a checkpoint's folder")
    add("--store", required=True, help="the store's folder")
    add("--text", help="- for UTF-8 on standard input; default: a built-in passage")
    add("--ops", default="", help="other ATen ops to store, such as rms_norm,silu")
    add_flags(parser, FLAGS)
    return parser


def _capture(args: argparse.Namespace) -> worker.Event:
    layers = parse_layers(args.layers)
    if args.max_tokens is not None and args.max_tokens < 1:
        raise ValueError(f"--max-tokens is {args.max_tokens}; use 1 or more")
    if args.decode < 0:
        raise ValueError(f"--decode is {args.decode}; use 0 or more")
    if args.inputs and args.text is not None:
        raise ValueError("give a text or --inputs, not both")
    if args.golden and (layers is not None or args.ops or args.name):
        raise ValueError("a golden run holds every module; leave out --layers, --ops and --name")
    if args.golden and args.max_weights_gib is not None:
        raise ValueError("a golden run copies no experts' weights; leave out --max-weights-gib")
    if args.grad and not args.golden:
        raise ValueError("--grad needs --golden")
    prefix = args.name or os.path.basename(os.path.abspath(args.model)).lstrip(".")
    check_name(f"{prefix}-123456-decoder-layer00-cross-step{args.decode}")
    if os.path.exists(args.store) and not os.path.isdir(args.store):
        raise ValueError(f"--store {args.store} is a file; name a folder")
    text = sys.stdin.buffer.read().decode("utf-8-sig") if args.text == "-" else args.text
    if text is not None and not text.strip():
        raise ValueError("the text is empty; give some, or none for the built-in passage")
    module, store = imported("npu_runner.capture.model"), Store(args.store)
    placing = {"device": args.device, "device_map": args.device_map}
    if args.golden:
        given = args.model, text, args.max_tokens, args.inputs, args.dtype or "float32"
        model, inputs, source = module.prepared(*given, with_head=True, **placing)
        golden = imported("npu_runner.signoff.golden")
        loss = golden.seeded_loss if args.grad else None
        names = golden.make(store, model, inputs, decode=args.decode, loss=loss, source=source)
        return {"cases": names, "recording": golden.RECORDING}
    options = {"prefix": prefix, "layers": layers, "max_tokens": args.max_tokens, **placing}
    options |= {"ops": args.ops, "decode": args.decode, "inputs_file": args.inputs}
    options["may_rename"] = not args.name
    if args.max_weights_gib is not None:
        options["max_weights_gib"] = args.max_weights_gib
    recorder = module.capture(args.model, store, text, dtype=args.dtype or "bfloat16", **options)
    return {"cases": recorder.cases, "recording": recorder.recording, "about": recorder.summaries}


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    return status_of(lambda: _capture(args))
