"""Trains a small mixture of experts on packed documents twice: on our kernels, and in plain JAX."""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries.optimizers import OptimizerState, adam
from jax.typing import DTypeLike

import pallas_fa

VOCABULARY, WIDTH, LAYERS = 32, 64, 2
HEADS, KV_HEADS, HEAD_DIM = 2, 1, 64
EXPERTS, SHARED, CHOSEN, EXPERT_WIDTH = 8, 1, 2, 32
BATCH, LENGTH, DOCUMENTS = 4, 64, 3
LEARNING_RATE = 3e-3
type Weights = dict[str, Any]  # a pytree of arrays
type Batch = dict[str, np.ndarray]  # tokens, targets, positions and segment_ids: (BATCH, LENGTH)


@dataclasses.dataclass(frozen=True)
class Ops:
    """All that differs between the two runs."""

    attend: Callable[..., jax.Array]  # q, k, v, segment_ids -> out
    route: Callable[..., tuple[jax.Array, ...]]  # logits, bias -> routed, indices, shared
    experts: Callable[..., jax.Array]  # x, w_in, w_out, weights, indices -> y


def our_ops(**kernel: Any) -> Ops:
    on_tpu = kernel.get("backend") == "tpu"  # where the expert layer has no kernel
    return Ops(
        functools.partial(pallas_fa.flash_attention, causal=True, **kernel),
        functools.partial(pallas_fa.route, k=CHOSEN, n_shared=SHARED, **kernel),
        functools.partial(pallas_fa.moe, **({"backend": "xla"} if on_tpu else kernel)),
    )


def _plain_attend(q: jax.Array, k: jax.Array, v: jax.Array, segment_ids: jax.Array) -> jax.Array:
    same_document = segment_ids[:, None, :, None] == segment_ids[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=same_document, is_causal=True)


def _plain_route(logits: jax.Array, bias: jax.Array) -> tuple[jax.Array, ...]:
    gates = jax.nn.sigmoid(logits)
    _, indices = jax.lax.top_k(gates[:, :EXPERTS] + bias, CHOSEN)
    routed, shared = jnp.take_along_axis(gates, indices, 1), gates[:, EXPERTS:]
    total = routed.sum(1, keepdims=True) + shared.sum(1, keepdims=True)
    return routed / total, indices, shared / total


def _plain_experts(
    x: jax.Array, w_in: jax.Array, w_out: jax.Array, weights: jax.Array, indices: jax.Array
) -> jax.Array:
    """Runs every expert on every token."""
    x, w_in, w_out = (each.astype(jnp.float32) for each in (x, w_in, w_out))
    gate, up = jnp.split(jnp.einsum("td,edf->tef", x, w_in), 2, -1)
    out = jnp.einsum("tef,efd->ted", jax.nn.silu(gate) * up, w_out)
    return (weights[..., None] * jnp.take_along_axis(out, indices[..., None], 1)).sum(1)


PLAIN_OPS = Ops(_plain_attend, _plain_route, _plain_experts)


def initial_weights() -> Weights:
    rng = np.random.default_rng(0)

    def matrix(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) / shape[-2] ** 0.5

    return {
        "tokens": matrix(VOCABULARY, WIDTH),
        "positions": matrix(LENGTH, WIDTH),
        "head": matrix(WIDTH, VOCABULARY),
        "layers": {
            "q": matrix(LAYERS, WIDTH, HEADS * HEAD_DIM),
            "k": matrix(LAYERS, WIDTH, KV_HEADS * HEAD_DIM),
            "v": matrix(LAYERS, WIDTH, KV_HEADS * HEAD_DIM),
            "out": matrix(LAYERS, HEADS * HEAD_DIM, WIDTH) / 4,
            "router": matrix(LAYERS, WIDTH, EXPERTS + SHARED),
            "bias": 0.1 * rng.standard_normal((LAYERS, EXPERTS), np.float32),  # has no gradient
            "gate_up": matrix(LAYERS, EXPERTS + SHARED, WIDTH, 2 * EXPERT_WIDTH),
            "down": matrix(LAYERS, EXPERTS + SHARED, EXPERT_WIDTH, WIDTH) / 4,
        },
    }


def batches() -> Iterator[Batch]:
    """Each document counts in a stride of its own, which only attention can find out."""
    rng, index = np.random.default_rng(1), np.arange(LENGTH)
    while True:
        firsts = np.sort(rng.integers(LENGTH, size=(BATCH, DOCUMENTS)))
        firsts[:, 0] = 0
        segment_ids = (firsts[:, None] <= index[:, None]).sum(-1, dtype=np.int32) - 1
        drawn = rng.integers(VOCABULARY, size=firsts.shape), rng.integers(1, 4, firsts.shape)
        first, start, stride = (np.take_along_axis(x, segment_ids, 1) for x in (firsts, *drawn))
        tokens = start + stride * (index - first)
        yield {
            "tokens": tokens % VOCABULARY,
            "targets": (tokens + stride) % VOCABULARY,
            "positions": index - first,
            "segment_ids": segment_ids,
        }


def loss(weights: Weights, batch: Batch, ops: Ops, dtype: DTypeLike) -> jax.Array:
    """The mean cross-entropy of the next token. Attention and the experts run in `dtype`."""

    # The backward pass recomputes a layer, all but attention and the experts.
    @functools.partial(jax.checkpoint, policy=pallas_fa.checkpoint_policy)
    def layer(x: jax.Array, w: Weights) -> tuple[jax.Array, None]:
        h = jax.nn.standardize(x)
        q, k, v = ((h @ w[n]).reshape(BATCH, LENGTH, -1, HEAD_DIM).astype(dtype) for n in "qkv")
        x += ops.attend(q, k, v, segment_ids=batch["segment_ids"]).reshape(len(x), -1) @ w["out"]
        h = jax.nn.standardize(x)
        routed, indices, shared = ops.route(h @ w["router"], w["bias"])
        # Here the shared experts are as wide as the others, so they are just more slots.
        indices = jnp.hstack(
            [indices, jnp.broadcast_to(EXPERTS + jnp.arange(SHARED), shared.shape)]
        )
        operands = (each.astype(dtype) for each in (h, w["gate_up"], w["down"]))
        return x + ops.experts(*operands, jnp.hstack([routed, shared]), indices), None

    x = weights["tokens"][batch["tokens"]] + weights["positions"][batch["positions"]]
    x, _ = jax.lax.scan(layer, x.reshape(-1, WIDTH), weights["layers"])
    log_p = jax.nn.log_softmax(jax.nn.standardize(x) @ weights["head"])
    return -jnp.take_along_axis(log_p, batch["targets"].reshape(-1, 1), 1).mean()


def train(ops: Ops, steps: int, dtype: DTypeLike) -> Iterator[float]:
    """The loss before each step of Adam."""
    start, update, weights_of = adam(LEARNING_RATE)

    @jax.jit
    def step(number: int, state: OptimizerState, batch: Batch) -> tuple[jax.Array, OptimizerState]:
        value, gradients = jax.value_and_grad(loss)(weights_of(state), batch, ops, dtype)
        return value, update(number, gradients, state)

    state = start(initial_weights())
    for number, batch in zip(range(steps), batches(), strict=False):
        value, state = step(number, state, batch)
        yield float(value)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m examples.train_moe", description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float32"))
    parser.add_argument("--backend", default="auto", choices=("auto", "gpu", "tpu", "xla"))
    parser.add_argument("--interpret", action="store_true", help="Pallas kernels on the CPU")
    args = parser.parse_args(argv)
    both = (our_ops(backend=args.backend, interpret=args.interpret), PLAIN_OPS)
    runs = zip(*(train(ops, args.steps, args.dtype) for ops in both), strict=True)
    print("step  pallas_fa  plain JAX")
    try:
        for number, (ours, plain) in enumerate(runs):
            if number % max(args.steps // 10, 1) == 0 or number == args.steps - 1:
                print(f"{number:4d}  {ours:9.4f}  {plain:9.4f}", flush=True)
    except (RuntimeError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
