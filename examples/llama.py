"""A Llama-style model in JAX (SmolLM2 is one), with a paged cache and ragged batches.

Its taps name the modules of transformers' model, and do nothing outside a replay.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from safetensors.numpy import load_file

import pallas_fa
from examples.pages import Pages
from lab import tap

PAGE_SIZE = 16
type Weights = dict[str, Any]  # a pytree of arrays
type Cache = tuple[jax.Array, jax.Array]  # keys and values: every layer's pages
type State = tuple[jax.Array, Cache]  # with the hidden states, (tokens, width)


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    kv_heads: int
    heads: int
    head_dim: int
    norm_epsilon: float
    rope_theta: float
    end_tokens: tuple[int, ...]


def load(folder: Path, dtype: DTypeLike) -> tuple[Config, Weights]:
    """A Hugging Face checkpoint, with the layers' weights stacked for `lax.scan`."""
    settings = json.loads((folder / "config.json").read_bytes())
    rope = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    for name, given, implemented in (
        ("model_type", settings.get("model_type"), "llama"),
        ("hidden_act", settings.get("hidden_act", "silu"), "silu"),
        ("rope_type", rope.get("rope_type", rope.get("type", "default")), "default"),
        ("attention_bias", settings.get("attention_bias", False), False),
        ("mlp_bias", settings.get("mlp_bias", False), False),
    ):
        if given != implemented:
            raise ValueError(f"the model has {name}={given!r}; this example needs {implemented!r}")
    heads = settings["num_attention_heads"]
    config = Config(
        layers=settings["num_hidden_layers"],
        kv_heads=settings.get("num_key_value_heads", heads),
        heads=heads,
        head_dim=settings.get("head_dim") or settings["hidden_size"] // heads,
        norm_epsilon=settings["rms_norm_eps"],
        rope_theta=rope.get("rope_theta", settings.get("rope_theta", 10000.0)),
        end_tokens=tuple(np.ravel(settings.get("eos_token_id", [])).tolist()),
    )
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise ValueError(f"{folder} has no .safetensors file")
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    names = [name.split(".", 3)[3] for name in tensors if name.startswith("model.layers.0.")]
    weights = {
        "embedding": tensors["model.embed_tokens.weight"],
        "head": tensors.get("lm_head.weight"),  # None when it is tied to the embedding
        "norm": tensors["model.norm.weight"],
        "layers": {
            name.split(".")[-2]: np.stack(
                [tensors[f"model.layers.{layer}.{name}"] for layer in range(config.layers)]
            )
            for name in names
        },
    }
    return config, jax.tree.map(lambda x: jnp.asarray(x.astype(dtype)), weights)


class Batch:
    """Sequences that are generated together."""

    def __init__(
        self,
        config: Config,
        weights: Weights,
        longest: Sequence[int],
        fp8_cache: bool = False,
        **kernel: Any,
    ) -> None:
        """`longest` bounds each sequence's length; `kernel` is `backend` and `interpret`."""
        self._pages = Pages(longest, PAGE_SIZE)
        shape = (config.layers * self._pages.count, PAGE_SIZE, config.kv_heads, config.head_dim)
        # FP8 needs no scale here: these keys and values lie well within its range of 448.
        dtype = jnp.float8_e4m3fn if fp8_cache else weights["norm"].dtype
        self._cache = jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)
        self._weights = weights
        step = functools.partial(_step, config, kernel)
        self._step = jax.jit(
            step, donate_argnums=1, static_argnames=("max_seqlen_q", "every_token")
        )

    def step(self, new_tokens: Sequence[Sequence[int]], every_token: bool = False) -> np.ndarray:
        """Appends tokens to each sequence; returns the logits after its last, or after each."""
        counts = [len(tokens) for tokens in new_tokens]
        logits, self._cache = self._step(
            self._weights,
            self._cache,
            tokens=np.concatenate(new_tokens),
            every_token=every_token,
            max_seqlen_q=max(counts),  # 1 gets a decode's narrow tiles
            **self._pages.append(counts)._asdict(),
        )
        return np.asarray(logits)


def port(config: Config, weights: Weights, longest: int, **kernel: Any) -> Callable[..., Any]:
    """The model as a function of transformers' inputs, for `lab.replay`."""

    def forward(input_ids: jax.Array, cache: Batch | None) -> tuple[np.ndarray, Batch]:
        batch = cache or Batch(config, weights, [longest] * len(input_ids), **kernel)
        return batch.step(input_ids.tolist(), every_token=True), batch

    return forward


def _step(
    config: Config,
    kernel: dict[str, str | bool],
    weights: Weights,
    cache: Cache,
    *,
    tokens: jax.Array,
    positions: jax.Array,
    block_table: jax.Array,
    every_token: bool,
    **lengths: Any,
) -> tuple[jax.Array, Cache]:
    """Prefill and decode alike. The lengths are traced, so every decode step shares a program."""
    x = tap("model.embed_tokens", weights["embedding"][tokens])
    call: dict[str, Any] = {"layout": "TND", "layout_kv": "PA_ND", **lengths, **kernel}
    q_shape = jax.ShapeDtypeStruct((len(tokens), config.heads, config.head_dim), x.dtype)
    plan = pallas_fa.plan_attention(q_shape, *cache, block_table=block_table, causal=True, **call)

    def layer(state: State, numbered: tuple[jax.Array, Weights]) -> tuple[State, None]:
        (x, cache), (number, w) = state, numbered

        def named(path: str, x: jax.Array, input: bool = False) -> jax.Array:
            return tap("model.layers.{}" + path, x, number, input=input)

        def project(path: str, x: jax.Array) -> jax.Array:
            return named(path, _linear(x, w[path.rpartition(".")[2]]))

        h = named(".input_layernorm", _norm(config, x, w["input_layernorm"]))
        heads = len(x), -1, config.head_dim
        q, k, v = (project(f".self_attn.{n}_proj", h).reshape(heads) for n in "qkv")
        q, k = _rope(config, q, positions), _rope(config, k, positions)
        pages = number * (len(cache[0]) // config.layers) + block_table
        cache = pallas_fa.append_kv(*cache, k, v, block_table=pages, **call)
        out = pallas_fa.flash_attention(
            q, *cache, block_table=pages, causal=True, plan=plan, **call
        )
        out = named(".self_attn.o_proj", out.reshape(len(x), -1), input=True)
        x += named(".self_attn", project(".self_attn.o_proj", out))
        h = named(".post_attention_layernorm", _norm(config, x, w["post_attention_layernorm"]))
        h = jax.nn.silu(project(".mlp.gate_proj", h)) * project(".mlp.up_proj", h)
        x += named(".mlp", _linear(h, w["down_proj"]))
        return (named("", x), cache), None

    (x, cache), _ = jax.lax.scan(layer, (x, cache), (jnp.arange(config.layers), weights["layers"]))
    x = x if every_token else x[lengths["cu_seqlens_q"][1:] - 1]
    x = tap("model.norm", _norm(config, x, weights["norm"]))
    head = weights["embedding"] if weights["head"] is None else weights["head"]
    return _linear(x, head, jnp.float32), cache


def _linear(x: jax.Array, weight: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    # Accelerators would otherwise round float32 operands.
    return jnp.einsum("ti,oi->to", x, weight, precision="highest", preferred_element_type=dtype)


def _norm(config: Config, x: jax.Array, weight: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + config.norm_epsilon)
    return weight * wide.astype(x.dtype)


def _rope(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    rates = config.rope_theta ** -(np.arange(0, config.head_dim, 2) / config.head_dim)
    angles = positions[:, None, None] * rates.astype(np.float32)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)
