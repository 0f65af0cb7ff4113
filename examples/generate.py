"""Greedy generation from a Hugging Face checkpoint: one ragged prefill, then paged decode steps."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
from tokenizers import Tokenizer

from examples import llama
from examples.qwen import checkpoint as qwen_checkpoint
from examples.qwen import model as qwen

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = (
    "The capital of France is",
    "def fibonacci(n):",
    "A ferry sails 126 miles at 14 miles an hour. To find how long the crossing takes, we",
)


def generate(
    config: llama.Config | qwen_checkpoint.Config,
    weights: llama.Weights,
    prompts: Sequence[Sequence[int]],
    steps: int,
    **options: Any,
) -> tuple[list[list[int]], list[float]]:
    """Up to `steps` new tokens for each prompt, ending at any end token; and each step's time."""
    make: Any = llama.Batch if isinstance(config, llama.Config) else qwen.Batch
    batch = make(config, weights, [len(prompt) + steps for prompt in prompts], **options)
    seconds = []
    answers: list[list[int]] = [[] for _ in prompts]
    running, new_tokens = set(range(len(prompts))), prompts
    for _ in range(steps):
        start = time.perf_counter()
        chosen = batch.step(new_tokens).argmax(-1).tolist()
        seconds.append(time.perf_counter() - start)
        for row in running:
            answers[row].append(chosen[row])
        running = {row for row in running if chosen[row] not in config.end_tokens}
        if not running:
            break
        new_tokens = [[token] for token in chosen]
    return answers, seconds


def find_checkpoint(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    wanted = ["config.json", "tokenizer.json", "model*.safetensors"]
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.generate", description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, metavar="PROMPT")
    parser.add_argument("--model", default=MODEL, help="a Llama or Qwen3.5-MoE: name or folder")
    parser.add_argument("--steps", type=int, default=24, help="new tokens for each prompt")
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16", "float32"))
    parser.add_argument("--fp8-cache", action="store_true", help="keys and values in 8 bits")
    parser.add_argument("--backend", default="auto", choices=("auto", "gpu", "tpu", "xla"))
    parser.add_argument("--interpret", action="store_true", help="Pallas kernels on the CPU")
    args = parser.parse_args(argv)
    if args.steps < 1 or not all(args.prompts):
        parser.error("--steps must be 1 or more, and no prompt may be empty")
    try:
        folder = find_checkpoint(args.model)
        kind = json.loads((folder / "config.json").read_bytes()).get("model_type")
        load = qwen_checkpoint.load if kind in qwen_checkpoint.MODEL_TYPES else llama.load
        config, weights = load(folder, jnp.dtype(args.dtype))
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
        prompts = [tokenizer.encode(prompt).ids for prompt in args.prompts]
        options = {name: getattr(args, name) for name in ("fp8_cache", "backend", "interpret")}
        answers, seconds = generate(config, weights, prompts, args.steps, **options)
    except (OSError, RuntimeError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    for prompt, answer in zip(args.prompts, answers, strict=True):
        print(f"{prompt!r} -> {tokenizer.decode(answer)!r}")
    if (decodes := seconds[2:]) and not args.interpret:  # the first two steps compile
        print(
            f"{len(prompts) / statistics.median(decodes):.0f} tokens a second: the median decode "
            f"step of a batch of {len(prompts)}, measured on {jax.devices()[0].device_kind}",
            file=sys.stderr,
        )


if __name__ == "__main__":
    main()
