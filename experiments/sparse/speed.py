"""How fast are sparse attention and its indexer on a Hopper GPU, beside DeepSeek's own kernels?"""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_fa
from experiments import tables, timing
from experiments.tables import Row
from experiments.timing import Timer

NAME, TITLE = "sparse_speed", "Sparse attention's speed on a Hopper GPU"
BF16, FP8, PAGE_SIZE = "bfloat16", "float8_e4m3fn", 64
_CHOICES = 8  # that a decode cycles through, so that its keys are not in the L2 cache
PREFILLS: list[tuple[Any, ...]] = [  # queries, keys, heads, rope, k, lists; forward and backward µs
    (4096, 32768, 128, 64, 2048, "sorted", (3909, 22538)),
    (4096, 32768, 64, 64, 2048, "sorted", (2043, 11477)),
    (4096, 12288, 64, 0, 640, "sorted", (653, 3631)),
    (4096, 32768, 64, 64, 2048, "shared", None),
    (4096, 32768, 64, 64, 2048, "shuffled", None),
]
DECODES: list[tuple[Any, ...]] = [  # batch, keys, heads, k, the cache's dtype; µs
    (64, 32768, 128, 2048, FP8, 99),
    (64, 32768, 64, 2048, FP8, 84),
    (4, 131072, 64, 2048, FP8, 22.6),
    (64, 32768, 64, 2048, BF16, None),
]
INDEXERS: list[tuple[Any, ...]] = [  # batch, queries, keys, ratio, heads, k; µs
    (1, 4096, 32768, 1, 64, 2048, 3609),
    (1, 4096, 131072, 1, 32, 2048, 10986),
    (1, 4096, 8192, 4, 64, 512, 987),
    (64, 1, 32768, 1, 64, 2048, 168),
    (4, 1, 131072, 1, 32, 2048, 84.5),
]
COLUMNS = {
    "case": "case",
    "ours_us": "ours µs",
    "peer": "peer",
    "peer_us": "its µs, earlier",
    "ratio": "peer ÷ ours",
}
METHOD = (
    "Ours is measured: device time (CUPTI) of every kernel that the public call launches, the "
    f"median of {timing.ROUNDS * timing.CALLS} calls on random inputs. **The peers were not in "
    "this run.** They were measured earlier on the same shapes, on another H100 80GB HBM3. Such "
    "cards differ by about 3%."
)
NOTES = [
    "A query has one key from each equal stretch of the context, in rising order. In a `shared` "
    "row it keeps nine in ten of its predecessor's, and in a `shuffled` one they are unsorted. The "
    "rows with no rotary dims have sinks. A decode has pages of 64, a 16-bit rotary part, and in "
    "FP8 four scales a token. Our times include turning positions into rows of the cache, which "
    "FlashMLA leaves to its caller.",
    "The indexer is causal, in FP8, with heads of 128 and a scale for each key.",
    "The peers are `tokenspeed-flashmla` 1.0.0.post20260615, `nvidia-cudnn-frontend` 1.28.0, "
    "`tokenspeed-deepgemm` 2.5.0.post20260629 and torch 2.11, whose `topk` did not sort.",
]


class Case(NamedTuple):
    name: str
    prepare: Callable[[], Timer]
    peer: str | None
    peer_us: float | None


@functools.partial(jax.jit, static_argnums=(0, 1))
def normal(shape: tuple[int, ...], dtype: Any = BF16) -> jax.Array:
    return jax.random.normal(jax.random.key(sum(shape), impl="rbg"), shape, BF16).astype(dtype)


def choice(queries: int, keys: int, k: int, kind: str = "sorted") -> np.ndarray:
    rng, stretch = np.random.default_rng(0), keys // k
    chosen = np.arange(k) * stretch + rng.integers(0, stretch, (queries, k))
    if kind == "shared":
        drawn_at = np.where(rng.random(chosen.shape) < 0.1, np.arange(queries)[:, None], 0)
        chosen = np.take_along_axis(chosen, np.maximum.accumulate(drawn_at), 0)
    return (rng.permuted(chosen, axis=1) if kind == "shuffled" else chosen).astype(np.int32)


def _warm(call: Callable[..., object], *arguments: object) -> Timer:
    jax.block_until_ready(call(*arguments))
    return timing.jax_timer(call, *arguments)


def prefill(
    queries: int, keys: int, heads: int, rope: int, k: int, *, kind: str, grad: bool
) -> Timer:
    shapes = [(1, n, h, d) for n, h in ((queries, heads), (keys, 1)) for d in (512, rope)]
    tensors = [normal(shape) if shape[3] else None for shape in shapes]
    sinks, indices = None if rope else normal((heads,), "float32"), choice(queries, keys, k, kind)

    @jax.jit
    def attend(tensors: list[Any], sinks: jax.Array | None, indices: jax.Array) -> Any:
        keywords: dict[str, Any] = {"sinks": sinks, "indices": indices, "backend": "gpu"}
        return pallas_fa.latent_attention(*tensors, scale=(512 + rope) ** -0.5, **keywords)

    arguments = tensors, sinks, jnp.asarray(indices[None])
    if not grad:
        return _warm(attend, *arguments)
    out, pull_back = jax.vjp(lambda x, s: attend(x, s, arguments[2]), tensors, sinks)
    return _warm(jax.jit(lambda pull_back, dout: pull_back(dout)), pull_back, normal(out.shape))


def _pages(batch: int, keys: int) -> tuple[tuple[int, int, int], dict[str, jax.Array]]:
    table = np.random.default_rng(0).permutation(batch * keys // PAGE_SIZE).reshape(batch, -1)
    given = {"block_table": jnp.int32(table), "seqused_kv": jnp.int32([keys] * batch)}
    return (table.size, PAGE_SIZE, 1), given


def decode(batch: int, keys: int, heads: int, k: int, dtype: str) -> Timer:
    cache, given = _pages(batch, keys)
    given |= {"q": normal((batch, 1, heads, 512)), "q_rope": normal((batch, 1, heads, 64))}
    given |= {"kv": normal((*cache, 512), dtype), "k_rope": normal((*cache, 64))}
    given |= {"kv_scale": jnp.ones((*cache, 4))} if dtype == FP8 else {}
    static: dict[str, Any] = {"scale": 576**-0.5, "layout_kv": "PA_ND", "backend": "gpu"}

    @jax.jit
    def attend_to_each(given: dict[str, Any], choices: list[jax.Array]) -> list[jax.Array]:
        outs: list[jax.Array] = []
        for indices in choices:  # one after another, so that XLA fuses nothing across calls
            own, indices, outs = jax.lax.optimization_barrier((given, indices, outs))
            outs.append(pallas_fa.latent_attention(**own, indices=indices, **static))
        return outs

    chosen = choice(_CHOICES * batch, keys, k).reshape(_CHOICES, batch, 1, k)
    timer = _warm(attend_to_each, given, list(map(jnp.asarray, chosen)))
    return timer._replace(device_times=lambda n: [t / _CHOICES for t in timer.device_times(n)])


def index(batch: int, queries: int, keys: int, ratio: int, heads: int, k: int) -> Timer:
    cache, given = _pages(batch, keys) if queries == 1 else ((batch, keys, 1), {})
    static: dict[str, Any] = {"top_k": k, "ratio": ratio, "layout_kv": "PA_ND" if given else "BSND"}
    given |= {"q": normal((batch, queries, heads, 128), FP8), "k": normal((*cache, 128), FP8)}
    given |= {"weights": normal((batch, queries, heads), "float32"), "k_scale": jnp.ones(cache)}
    return _warm(
        jax.jit(lambda x: pallas_fa.lightning_indexer(**x, **static, backend="gpu")), given
    )


def cases() -> Iterator[Case]:
    for kind, peer, column in (("prefill", "FlashMLA", 0), ("backward", "cuDNN", 1)):
        for *sizes, lists, peers_us in PREFILLS:
            name = "{}: {} of {}, {} heads, {} rotary dims, {} keys, {}".format(kind, *sizes, lists)
            prepare = functools.partial(prefill, *sizes, kind=lists, grad=kind == "backward")
            yield Case(name, prepare, peers_us and peer, peers_us and peers_us[column])
    for *sizes, us in DECODES:
        name = "decode: batch {} of {}, {} heads, {} keys, {}".format(*sizes)
        yield Case(name, functools.partial(decode, *sizes), us and "FlashMLA", us)
    for *sizes, us in INDEXERS:
        name = "indexer: {} x {} of {} at ratio {}, {} heads, top {}".format(*sizes)
        yield Case(name, functools.partial(index, *sizes), "DeepGEMM + torch.topk", us)


def measure(case: Case, timer: Timer) -> Row:
    us = statistics.median(timing.alternate({"ours": timer})["ours"])
    peer = {"peer": case.peer, "peer_us": case.peer_us, "ratio": case.peer_us and case.peer_us / us}
    return {"case": case.name, "ours_us": us, **peer}


def write(rows: list[Row], device: str) -> None:
    tables.write(NAME, TITLE, rows, COLUMNS, device=device, method=METHOD, notes=NOTES)


def main() -> None:
    rows = [measure(case, case.prepare()) for case in cases()]
    write(rows, jax.devices()[0].device_kind)
