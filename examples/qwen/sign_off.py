"""Signs a tiny random checkpoint off against transformers: prefill, decode and gradients."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from safetensors.numpy import save_file

import lab
from examples.qwen import checkpoint, model
from lab import cli

TOKENS, DECODE_STEPS = 72, 2  # more than a page, and than a chunk of the delta rule
TINY = checkpoint.Config(
    layer_types=checkpoint.Config.layer_types[:4],
    vocab_size=96,
    hidden_size=128,
    num_attention_heads=4,
    head_dim=64,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
    shared_expert_intermediate_size=48,
)


def save_random(folder: Path, config: checkpoint.Config) -> None:
    """No parameter is a constant, which would hide a fault in reading it."""
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in checkpoint.shapes(config).items():
        mean = 1 if "linear_attn.norm" in name else -2 if "A_log" in name else 0
        tensors[name] = rng.normal(mean, shape[-1] ** -0.5, shape).astype(jnp.bfloat16)
    settings = dataclasses.asdict(config) | {"num_hidden_layers": len(config.layer_types)}
    settings |= {"model_type": "qwen3_5_moe_text", "architectures": ["Qwen3_5MoeForCausalLM"]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings, indent=1))
    save_file(tensors, folder / "model.safetensors")


def generating(folder: Path, dtype: DTypeLike) -> Callable[..., Any]:
    """The cached model as a function of transformers' inputs, for `lab.replay`."""
    config, weights = checkpoint.load(folder, dtype)

    def port(input_ids: jax.Array, cache: model.Batch | None) -> tuple[jax.Array, model.Batch]:
        batch = cache or model.Batch(config, weights, [TOKENS] * len(input_ids))
        return batch.step(input_ids.tolist(), every_token=True), batch

    return port


def training(folder: Path, dtype: DTypeLike) -> Callable[..., Any]:
    """The same for the uncached model. Tapping the parameters has their gradients judged."""
    config = checkpoint.read_config(folder)
    read = checkpoint.reader(folder, config, dtype)

    @jax.jit
    def logits(parameters: checkpoint.Weights, input_ids: jax.Array) -> jax.Array:
        weights = checkpoint.arrange(config, lambda name: lab.tap(name, parameters[name]))
        return model.forward(config, weights, input_ids)

    parameters = {name: read(name) for name in checkpoint.shapes(config)}
    return lambda input_ids: logits(parameters, input_ids)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m examples.qwen.sign_off", description=__doc__)
    parser.add_argument("--out", type=Path, default="qwen-sign-off", help="a folder for the stores")
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float32"))
    args = parser.parse_args(argv)
    folder, status = args.out / "checkpoint", 0
    try:
        save_random(folder, TINY)
        for port, flag in (generating, f"--decode={DECODE_STEPS}"), (training, "--grad"):
            function, store = port(folder, jnp.dtype(args.dtype)), str(args.out / port.__name__)
            flags = "--golden", flag, f"--max-tokens={TOKENS}", f"--store={store}"
            if failed := cli.main(["capture", str(folder), *flags]):
                return failed
            lab.replay(store, function)
            status |= cli.main(["compare", store, "--strict"])
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
