"""What do the small helpers and the fallbacks cost, and what does an eager call cost the host?"""

import math
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_fa
from experiments import tables
from experiments.bench import on_jax
from experiments.bench.case import Normal, distance
from experiments.bench.worker import lock
from experiments.tables import Row

NAME, TITLE = "corners_speed", "Helpers, fallbacks and host time on a Hopper GPU"
CALLS, LOOP, TB_S = 9, 100, 3.17
COLUMNS = {
    "case": "case",
    "ours_us": "ours µs",
    "floor_us": "memory floor µs",
    "other": "alternative",
    "other_us": "its µs",
    "ratio": "alternative ÷ ours",
    "jit_us": "loop under jit, µs a call",
    "eager_us": "eager loop, µs a call",
}
METHOD = f"""Measured. The first times are device time (CUPTI), the median of {CALLS} calls on the \
same inputs. The floor is estimated: the bytes that must move, at {TB_S} TB/s. The last two \
columns are wall time, the best of 3 Python loops of {LOOP} calls, so they are the host's time \
wherever that is longer than the device's. Caches are donated under `jit`; an eager `append_kv` \
copies them. An eager loop repeats its lengths, as the layers of one step do."""


class Case(NamedTuple):
    ours: Callable[..., Any]
    arrays: tuple[Any, ...]
    other: tuple[str, Callable[..., Any]] | None = None
    moved: int | None = None  # bytes, where memory bounds the call
    caches: int = 0  # the first arguments, which it returns
    loops: bool = False


def shape(*sizes: int, dtype: str = "bfloat16") -> Normal:
    return Normal(sizes, dtype)


def _pages(batch: int, length: int) -> dict[str, np.ndarray]:
    table = np.random.default_rng(0).permutation(batch * length // 16).reshape(batch, -1)
    return {"block_table": table.astype(np.int32), "seqused_kv": np.full(batch, length, np.int32)}


def _paged(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return lambda *xs: function(*xs[:-1], **xs[-1], layout_kv="PA_ND", **options)


def _scatter(*arrays: Any) -> tuple[jax.Array, ...]:
    *tensors, pages = arrays
    position = pages["seqused_kv"][:, None] + jnp.arange(-tensors[2].shape[1], 0)
    place = jnp.take_along_axis(pages["block_table"], position // 16, 1), position % 16
    return tuple(cache.at[place].set(x) for cache, x in zip(tensors[:2], tensors[2:], strict=True))


def _weighted_mean(outs: list[jax.Array], lses: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    shares = jax.nn.softmax(lse := jnp.stack(lses), 0).swapaxes(2, 3)[..., None]
    return (jnp.stack(outs) * shares).sum(0).astype(outs[0].dtype), jax.nn.logsumexp(lse, 0)


def _training(function: Callable[..., Any]) -> Callable[..., Any]:
    def step(*arrays: jax.Array) -> Any:
        out, pull_back = jax.vjp(function, *arrays)
        return out, pull_back(out)

    return step


def _helpers() -> Iterator[tuple[str, Case]]:
    for name, batch, tokens, length in (("64 decodes", 64, 1, 64), ("8k tokens", 2, 4096, 4096)):
        cache, new = shape(batch * length // 16, 16, 8, 128), shape(batch, tokens, 8, 128)
        arrays, small = (cache, cache, new, new, _pages(batch, length)), tokens == 1
        append, other = _paged(pallas_fa.append_kv), ("a plain scatter", _scatter)
        yield f"append_kv, {name}", Case(append, arrays, other, 8 * math.prod(new.shape), 2, small)
        outs = [shape(batch, tokens, 32, 128)] * 3
        parts = outs, [shape(batch, 32, tokens, dtype="float32")] * 3
        merge, other = pallas_fa.merge_attention, ("the plain formula", _weighted_mean)
        moved = 8 * math.prod(outs[0].shape)
        yield f"merge_attention, {name}", Case(merge, parts, other, moved, loops=small)


def _attention() -> Iterator[tuple[str, Case]]:
    plain, xla = jax.nn.dot_product_attention, partial(pallas_fa.flash_attention, backend="xla")
    for dtype in ("float16", "float32"):
        qkv = tuple(shape(1, n, 19, 128, dtype=dtype) for n in (640, 1024, 1024))
        exact = jax.default_matmul_precision("highest")(plain) if dtype == "float32" else plain
        yield f"xla, default case, {dtype}", Case(xla, qkv, ("jax.nn", exact))
    yield "the same with gradients", Case(_training(xla), qkv, ("jax.nn", _training(exact)))
    ours, cudnn = pallas_fa.dot_product_attention, partial(plain, implementation="cudnn")
    biased = *[shape(8, 2048, 16, 64)] * 3, shape(1, 16, 2048, 2048)
    yield "dot_product_attention, bias", Case(ours, biased, ("cuDNN", cudnn))
    step, peer = (_training(partial(each, is_causal=True)) for each in (ours, cudnn))
    yield "head dim 256, gradients", Case(step, (shape(4, 4096, 8, 256),) * 3, ("cuDNN", peer))


def _decode_step() -> Iterator[tuple[str, Case]]:
    """Eight tokens, so that the host is the slower side."""
    q, kv, pages = shape(8, 1, 32, 128), shape(8, 256, 8, 128), _pages(8, 256)
    cache, logits = shape(128, 16, 8, 128), shape(8, 256)
    latent = (shape(*rows, n) for rows in ((8, 1, 16), (128, 16, 1)) for n in (512, 64))
    x, w_in, chosen = shape(8, 256), shape(8, 256, 512), np.arange(8, dtype=np.int32)[:, None]
    gate = np.full((8, 1, 32), 0.5, np.float32)
    calls: dict[str, tuple[Any, ...]] = {
        "flash_attention": (pallas_fa.flash_attention, q, kv, kv),
        "flash_attention, paged": (_paged(pallas_fa.flash_attention), q, cache, cache, pages),
        "dot_product_attention": (pallas_fa.dot_product_attention, q, kv, kv),
        "latent_attention, paged": (_paged(pallas_fa.latent_attention, scale=0.1), *latent, pages),
        "lightning_indexer": (
            partial(pallas_fa.lightning_indexer, top_k=64),
            *(q, shape(8, 256, 1, 128), gate),
        ),
        "gated_delta_rule": (pallas_fa.gated_delta_rule, q, q, q, -gate, gate),
        "route": (partial(pallas_fa.route, k=8), logits, None),
        "top_k": (partial(pallas_fa.top_k, k=8), logits),
        "moe": (pallas_fa.moe, x, w_in, shape(8, 256, 256), shape(8, 1), chosen),
        "grouped_matmul": (pallas_fa.grouped_matmul, x, w_in, np.ones(8, np.int32)),
    }
    for name, (function, *arrays) in calls.items():
        yield f"{name}, 8 tokens", Case(function, tuple(arrays), loops=True)


def _prepare(name: str, case: Case) -> None:
    """Loads each way to make the call, once it has run. The alternative must agree with ours."""
    functions = {"ours": case.ours} | ({"other": case.other[1]} if case.other else {})
    functions = {n: jax.jit(f, donate_argnums=range(case.caches)) for n, f in functions.items()}
    functions |= {"eager": case.ours} if case.loops else {}
    leaves, tree = jax.tree.flatten(case.arrays, is_leaf=lambda x: isinstance(x, Normal))
    inputs = {str(number): x for number, x in enumerate(leaves)}
    made = jax.jit(partial(on_jax.arrays, inputs))(on_jax.to_send(inputs))
    arrays = jax.tree.unflatten(tree, [made[key] for key in inputs])

    def call(function: Callable[..., Any], own: list[Any]) -> Any:
        results = function(*own)
        own[: case.caches] = results if case.caches else []
        return results

    results = []
    for way, function in functions.items():
        own = [*map(jnp.copy, arrays[: case.caches]), *arrays[case.caches :]]
        run = on_jax.loaded[f"{name}: {way}"] = partial(call, function, own)
        results.append([np.asarray(x, np.float32) for x in jax.tree.leaves(run())])
    if case.other and not distance(*results[:2]) <= 0.02:
        raise AssertionError(f"the results of {name} differ")


@lock("gpu")
def main() -> None:
    cases = dict([*_helpers(), *_attention(), *_decode_step()])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(_prepare, cases, cases.values()))
    rows: list[Row] = [{"case": name} for name in cases]
    for row, (name, case) in zip(rows, cases.items(), strict=True):  # the profiler slows launches
        for column, way in (("jit_us", "ours"), ("eager_us", "eager")) * case.loops:
            seconds = min(on_jax.wall_time(f"{name}: {way}", LOOP) for _ in range(3))
            row[column] = seconds * 1e6 / LOOP
    for row, (name, case) in zip(rows, cases.items(), strict=True):
        ours = statistics.median(on_jax.device_times(f"{name}: ours", CALLS))
        row |= {"ours_us": ours, "floor_us": case.moved and case.moved / TB_S / 1e6}
        if case.other:
            us = statistics.median(on_jax.device_times(f"{name}: other", CALLS))
            row |= {"other": case.other[0], "other_us": us, "ratio": us / ours}
    tables.write(NAME, TITLE, rows, COLUMNS, device=jax.devices()[0].device_kind, method=METHOD)
