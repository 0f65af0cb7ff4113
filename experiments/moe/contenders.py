"""Our expert layer, and the same layer on the grouped matmuls that JAX has without us."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import pallas_fa
from experiments.bench.case import Entry
from experiments.bench.tokamax_peer import import_tokamax, ragged_dot_tiles

type Arrays = dict[str, jax.Array]
type Matmul = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]  # x, w, group sizes


class Layer(NamedTuple):
    tokens: int
    hidden: int
    width: int
    experts: int
    k: int
    kind: str = "forward"  # or "training", "skewed", "fp8" or "matmuls"

    @property
    def decodes(self) -> bool:
        return self.tokens <= 128


def _entry(layer: Layer, arrays: Arrays, moe: Callable[..., jax.Array], matmul: Matmul) -> Entry:
    def two_matmuls(a: Arrays) -> list[jax.Array]:
        pairs = (a["x"], a["w_in"]), (a["activations"], a["w_out"])
        return [matmul(x, w, a["group_sizes"]) for x, w in pairs]

    def forward(tensors: list[jax.Array], scales: Arrays, indices: jax.Array) -> jax.Array:
        return moe(*tensors, indices, **scales)

    def training(tensors: list[jax.Array], dout: jax.Array, indices: jax.Array) -> Any:
        out, pull_back = jax.vjp(lambda tensors: moe(*tensors, indices), tensors)
        return out, pull_back(dout)

    if layer.kind == "matmuls":
        return Entry(two_matmuls, [arrays])
    tensors = [arrays[name] for name in ("x", "w_in", "w_out", "weights")]
    if layer.kind == "training":
        return Entry(training, (tensors, arrays["dout"]), cycle=list(arrays["routings"]))
    scales = {name: x for name, x in arrays.items() if name.endswith("_scale")}
    return Entry(forward, (tensors, scales), cycle=list(arrays["routings"]))


@jax.custom_vjp
def take_rows(x: jax.Array, rows: jax.Array, inverse: jax.Array) -> jax.Array:
    """x[rows], whose gradient is a gather too. JAX's own is a scatter, which is slower."""
    return x[rows]


take_rows.defvjp(
    lambda x, rows, inverse: (x[rows], inverse),
    lambda inverse, gradient: (gradient[inverse].sum(1), None, None),
)


def ours(layer: Layer, arrays: Arrays, backend: str = "gpu") -> Entry:
    moe, matmul = pallas_fa.moe, pallas_fa.grouped_matmul
    return _entry(layer, arrays, *(functools.partial(f, backend=backend) for f in (moe, matmul)))


def _plain_layer(matmul: Matmul, *arrays: jax.Array) -> jax.Array:
    x, w_in, w_out, weights, indices = arrays
    (tokens, k), pairs = indices.shape, indices.size
    order, sizes = jnp.argsort(indices.ravel()), jnp.bincount(indices.ravel(), length=len(w_in))
    place = jnp.empty_like(order).at[order].set(jnp.arange(pairs), unique_indices=True)
    rows = jnp.pad(take_rows(x, order // k, place.reshape(tokens, k)), ((0, -pairs % 64), (0, 0)))
    gate, up = jnp.split(matmul(rows, w_in, sizes), 2, axis=1)
    y = take_rows(matmul(jax.nn.silu(gate) * up, w_out, sizes)[:pairs], place, order[:, None])
    return jnp.sum(y.reshape(tokens, k, -1) * weights[..., None], axis=1).astype(x.dtype)


def on_matmul(matmul: Matmul, layer: Layer, arrays: Arrays) -> Entry:
    return _entry(layer, arrays, functools.partial(_plain_layer, matmul), matmul)


def tokamax(layer: Layer, arrays: Arrays) -> Entry:
    matmul = functools.partial(import_tokamax().ragged_dot, implementation="mosaic_gpu")
    entry = on_matmul(matmul, layer, arrays)
    fits = layer.tokens * layer.k >= 64 * layer.experts and not (layer.hidden | layer.width) % 128

    def tiles(x: jax.Array, w: jax.Array) -> dict[str, int]:
        """Its own are 64 wide, at half the speed on large layers."""
        block_m = 128 if w.ndim == 3 else 64  # or the weights' gradients are garbage
        return {"block_m": block_m, "block_n": 128, "block_k": 64, "num_stages": 4}

    def call(*arguments: object) -> object:
        with ragged_dot_tiles(tiles) if fits else contextlib.nullcontext():
            return entry.call(*arguments)

    return entry._replace(call=call)


def jax_pallas(layer: Layer, arrays: Arrays) -> Entry:
    from jax.experimental.pallas.ops.gpu.ragged_dot_mgpu import ragged_dot

    def matmul(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
        block_n = 192 if w.shape[2] % 128 else 128
        strip = next(n for n in (4, 3, 2, 1) if w.shape[2] // block_n % n == 0)
        tiles = {"block_m": 128, "block_n": block_n, "block_k": 64, "grid_block_n": strip}
        return ragged_dot(x, w, group_sizes=sizes, max_concurrent_steps=4, **tiles)  # type: ignore[arg-type]

    return on_matmul(matmul, layer, arrays)
