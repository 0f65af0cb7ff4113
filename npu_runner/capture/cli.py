"""`python -m npu_runner capture`. It checks its arguments before it imports PyTorch."""

from __future__ import annotations

import argparse
import importlib
import os
import re
import sys
import warnings
from collections.abc import Sequence

from npu_runner import worker
from npu_runner.store import Store, StoreError, check_name

DTYPES = ("bfloat16", "float16", "float32")
_MOST_LAYERS = 10_000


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
    add("--layers", default="all", help="such as 0,7,20-29; default: all")
    add("--max-tokens", type=int, help="cut the text to this length; default: all of it")
    add("--dtype", choices=DTYPES, default=DTYPES[0], help="what the model runs in")
    add("--name", help="cases are called NAME-layerNN; default: the model's name")
    add("--ops", default="", help="other ATen ops to store, such as rms_norm,silu")
    add("--decode", type=int, default=0, help="the last tokens that are fed one by one")
    add("--inputs", help="a safetensors file of the model's arguments, in place of a text")
    return parser


def _capture(args: argparse.Namespace) -> worker.Event:
    layers = parse_layers(args.layers)
    if args.max_tokens is not None and args.max_tokens < 1:
        raise ValueError(f"--max-tokens is {args.max_tokens}; use 1 or more")
    if args.decode < 0:
        raise ValueError(f"--decode is {args.decode}; use 0 or more")
    if args.inputs and args.text is not None:
        raise ValueError("give a text or --inputs, not both")
    prefix = args.name or os.path.basename(os.path.abspath(args.model)).lstrip(".")
    check_name(f"{prefix}-123456-decoder-layer00-cross-step{args.decode}")
    if os.path.exists(args.store) and not os.path.isdir(args.store):
        raise ValueError(f"--store {args.store} is a file; name a folder")
    text = sys.stdin.buffer.read().decode("utf-8-sig") if args.text == "-" else args.text
    if text is not None and not text.strip():
        raise ValueError("the text is empty; give some, or none for the built-in passage")
    try:
        module = importlib.import_module("npu_runner.capture.model")
    except ImportError as error:
        raise ValueError(
            f"capture needs torch and transformers in {sys.executable} ({error}); install them "
            "there (in a clone, `make setup` does), or name another Python with --runner-python"
        ) from error
    options = {"prefix": prefix, "layers": layers, "max_tokens": args.max_tokens}
    options |= {
        "ops": args.ops,
        "may_rename": not args.name,
        "decode": args.decode,
        "inputs_file": args.inputs,
    }
    recorder = module.capture(args.model, Store(args.store), text, dtype=args.dtype, **options)
    return {"cases": recorder.cases, "recording": recorder.recording, "about": recorder.summaries}


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    with worker.event_stream() as emit, warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        try:
            emit(_capture(args))
        except KeyboardInterrupt:
            return 130
        except Exception as error:
            bad_input = isinstance(error, (ValueError, StoreError, NotImplementedError))
            print(f"error: {worker.one_line(error).removeprefix('ValueError: ')}", file=sys.stderr)
            return 2 if bad_input else 1
    return 0
