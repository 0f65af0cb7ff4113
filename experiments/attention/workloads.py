"""The benchmark's workloads: their shapes, their inputs, and the work that each must do."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

type Inputs = dict[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    heads_q: int
    heads_kv: int
    q_lengths: tuple[int, ...]
    kv_lengths: tuple[int, ...]
    head_dim: int = 128
    causal: bool = False
    left: int | None = None
    dtype: str = "bfloat16"
    grad: bool = False
    page_size: int | None = None

    @property
    def batch(self) -> int:
        return len(self.q_lengths)

    @property
    def ragged(self) -> bool:
        return len(set(self.q_lengths)) > 1

    @property
    def flops(self) -> float:
        """Counting only the pairs that the mask keeps; the backward pass is five matmuls."""
        pairs = 0
        for queries, keys in zip(self.q_lengths, self.kv_lengths, strict=True):
            position = np.arange(queries) + keys - queries
            stop = position + 1 if self.causal else np.full(queries, keys)
            first = 0 if self.left is None else np.maximum(position - self.left, 0)
            pairs += int((stop - first).sum())
        return pairs * self.heads_q * self.head_dim * (14.0 if self.grad else 4.0)

    @property
    def bytes(self) -> int:
        """Each input read once and each output written once."""
        rows = sum(self.q_lengths) * self.heads_q + sum(self.kv_lengths) * self.heads_kv
        return rows * self.head_dim * (8 if self.grad else 4)

    def keywords(self) -> dict[str, Any]:
        """The static arguments of `flash_attention`."""
        layout = "TND" if self.ragged else "BSND"
        return {
            "causal": self.causal,
            "window": None if self.left is None else (self.left, None),
            "layout": layout,
            "layout_kv": "PA_ND" if self.page_size else layout,
        }

    def inputs(self) -> Inputs:
        """Normal random tensors. Lengths and tables are arrays too, so they are traced."""
        arrays: dict[str, ArrayLike] = {}
        q_axes: tuple[int, ...] = (self.batch, self.q_lengths[0])
        kv_axes: tuple[int, ...] = (self.batch, self.kv_lengths[0])
        if self.ragged:
            q_axes = (sum(self.q_lengths),)
            arrays["cu_seqlens_q"] = np.cumsum([0, *self.q_lengths])
        if self.page_size:
            pages = -(-np.array(self.kv_lengths) // self.page_size)
            table = np.zeros((self.batch, pages.max()))
            used = np.arange(pages.max()) < pages[:, None]
            table[used] = np.random.default_rng(0).permutation(pages.sum())
            kv_axes = (int(pages.sum()), self.page_size)
            arrays |= {"block_table": table, "seqused_kv": self.kv_lengths}
        elif self.ragged:
            kv_axes = (sum(self.kv_lengths),)
            arrays["cu_seqlens_kv"] = np.cumsum([0, *self.kv_lengths])
        q_shape = (*q_axes, self.heads_q, self.head_dim)
        kv_shape = (*kv_axes, self.heads_kv, self.head_dim)
        shapes = {"q": q_shape, "k": kv_shape, "v": kv_shape}
        shapes |= {"dout": q_shape} if self.grad else {}
        tensors = {n: _normal(seed, s, self.dtype) for seed, (n, s) in enumerate(shapes.items())}
        return tensors | {n: jnp.asarray(np.array(x, np.int32)) for n, x in arrays.items()}


def _normal(seed: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    # Drawing in chunks of one size compiles the generator once for all shapes.
    size = math.prod(shape)
    chunks = [_chunk(seed * 1000 + index) for index in range(-(-size // _CHUNK))]
    return _assemble(chunks, shape, dtype)


_CHUNK = 1 << 25


@jax.jit
def _chunk(seed: int) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), (_CHUNK,))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _assemble(chunks: list[jax.Array], shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jnp.concatenate(chunks)[: math.prod(shape)].reshape(shape).astype(dtype)


def uniform(name: str, sizes: tuple[int, ...], **options: Any) -> Workload:
    """`sizes` are B, Nq, Nkv, Sq, Skv, D."""
    batch, heads_q, heads_kv, queries, keys, head_dim = sizes
    lengths = (queries,) * batch, (keys,) * batch
    return Workload(name, heads_q, heads_kv, *lengths, head_dim, **options)


def _log_uniform(count: int, low: int, high: int) -> tuple[int, ...]:
    lengths = np.exp(np.random.default_rng(0).uniform(np.log(low), np.log(high), count))
    return tuple(lengths.round().astype(int).tolist())


PREFILL = (
    uniform("default", (1, 19, 19, 640, 1024, 128), dtype="float16"),
    uniform("small-causal", (4, 16, 4, 256, 256, 128), causal=True, dtype="float16"),
    uniform("full-4k", (4, 16, 16, 4096, 4096, 128)),
    uniform("causal-1k", (16, 16, 16, 1024, 1024, 128), causal=True),
    uniform("causal-4k", (4, 16, 16, 4096, 4096, 128), causal=True),
    uniform("gqa-8k", (2, 32, 8, 8192, 8192, 128), causal=True),
    uniform("d64-4k", (4, 32, 32, 4096, 4096, 64), causal=True),
    uniform("d256-4k", (4, 8, 8, 4096, 4096, 256), causal=True),
    uniform("window-16k", (1, 32, 8, 16384, 16384, 128), causal=True, left=1024),
)
TRAINING = tuple(
    dataclasses.replace(workload, name=f"{workload.name}, forward + backward", grad=True)
    for workload in PREFILL
    if workload.name in ("full-4k", "causal-4k", "gqa-8k")
)
DECODE = (
    uniform("small-decode", (1, 8, 2, 1, 512, 128), dtype="float16"),
    uniform("decode-b64", (64, 32, 8, 1, 4096, 128)),
    uniform("decode-128k", (1, 32, 8, 1, 131072, 128)),
)
PAGED = tuple(
    dataclasses.replace(workload, name=f"{workload.name}, pages of 16", page_size=16)
    for workload in DECODE[1:]
)
_RAGGED, _CACHED = _log_uniform(32, 64, 8192), _log_uniform(63, 256, 16384)
_SERVING: dict[str, Any] = {"causal": True, "page_size": 16}
MIXED = (
    Workload("ragged", 16, 16, _RAGGED, _RAGGED, causal=True),
    Workload("serving", 32, 8, (2048,) + (1,) * 63, (4096, *_CACHED), **_SERVING),
    Workload("serving, its prefill", 32, 8, (2048,), (4096,), **_SERVING),
    Workload("serving, its decodes", 32, 8, (1,) * 63, _CACHED, **_SERVING),
)
STANDARD = PREFILL + TRAINING + DECODE + PAGED + MIXED
