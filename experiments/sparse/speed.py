"""How fast are sparse attention and its indexer on a Hopper GPU, beside DeepSeek's own kernels?"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import pallas_fa
from experiments.bench import contest, report
from experiments.bench.case import Case, Contender, Entry, Inputs, Normal, share_not_chosen
from experiments.topk import speed as top_k

NAME, TITLE = "sparse_speed", "Sparse attention's speed on a Hopper GPU"
BF16, FP8, PAGE_SIZE, LATENT_DIM = "bfloat16", "float8_e4m3fn", 64, 512
CHOICES = 8  # that a decode cycles through, so that its keys are not in the L2 cache
NOTES = [
    "A query has one key from each equal stretch of the context, in rising order. In a `shared` "
    "row it keeps nine in ten of its predecessor's, and in a `shuffled` one they are unsorted. The "
    "rows with no rotary dims have sinks. `backward` is that pass alone. A decode has pages of "
    f"{PAGE_SIZE}, a 16-bit rotary part, and in FP8 four scales a token; it cycles through "
    f"{CHOICES} choices, so that its keys are not in the L2 cache. Our times include turning "
    "positions into rows of the cache. FlashMLA leaves that to its caller, and its plan is not "
    "timed either.",
    "The indexer is causal, in FP8, with heads of 128 and a scale for each key. The `top_k` rows "
    "have the shapes of its prefills' scores. `torch.topk` does not sort in either; `top_k` does.",
]

type Arrays = dict[str, Any]


def _pages(batch: int, keys: int) -> tuple[tuple[int, int, int], Inputs]:
    table = np.random.default_rng(0).permutation(batch * keys // PAGE_SIZE).astype(np.int32)
    lengths = np.full(batch, keys, np.int32)
    given: Inputs = {"block_table": table.reshape(batch, -1), "seqused_kv": lengths}
    return (table.size, PAGE_SIZE, 1), given


@functools.cache
def choice(queries: int, keys: int, k: int, lists: str) -> np.ndarray:
    rng, stretch = np.random.default_rng(0), keys // k
    chosen = np.arange(k) * stretch + rng.integers(0, stretch, (queries, k))
    if lists == "shared":
        drawn_at = np.where(rng.random(chosen.shape) < 0.1, np.arange(queries)[:, None], 0)
        chosen = np.take_along_axis(chosen, np.maximum.accumulate(drawn_at), 0)
    return (rng.permuted(chosen, axis=1) if lists == "shuffled" else chosen).astype(np.int32)


class Attention(NamedTuple):
    queries: int  # of a prefill, or the batch of a decode
    keys: int
    heads: int
    rope: int
    k: int
    lists: str = "sorted"
    cache: str | None = None  # the dtype of a decode's

    @property
    def scale(self) -> float:
        return float((LATENT_DIM + self.rope) ** -0.5)

    def inputs(self) -> Inputs:
        rows, (cache, given) = (
            (self.queries, 1),
            _pages(self.queries if self.cache else 1, self.keys),
        )
        if not self.cache:
            rows, cache, given = (1, self.queries), (1, self.keys, 1), {}
        chosen = choice(
            self.queries * (CHOICES if self.cache else 1), self.keys, self.k, self.lists
        )
        given["choices"] = chosen.reshape(-1, *rows, self.k)
        given |= dict.fromkeys(("q", "dout"), Normal((*rows, self.heads, LATENT_DIM)))
        given["kv"] = Normal((*cache, LATENT_DIM), self.cache or BF16)
        if self.cache == FP8:
            given["kv_scale"] = Normal((*cache, 4), "float32", 0.1, 1)
        if not self.rope:
            return given | {"sinks": Normal((self.heads,), "float32", shift=5)}
        given["q_rope"] = Normal((*rows, self.heads, self.rope))
        return given | {"k_rope": Normal((*cache, self.rope))}


class Indexer(NamedTuple):
    batch: int
    queries: int  # 1 is a paged decode
    keys: int
    ratio: int
    heads: int
    k: int

    def inputs(self) -> Inputs:
        cache, given = _pages(self.batch, self.keys)
        if self.queries > 1:
            cache, given = (self.batch, self.keys, 1), {}
        q = self.batch, self.queries, self.heads
        given |= {"q": Normal((*q, 128), FP8), "weights": Normal(q, "float32")}
        return given | {
            "k": Normal((*cache, 128), FP8),
            "k_scale": Normal(cache, "float32", 0.1, 1),
        }


def attend(shape: Attention, arrays: Arrays, backend: str = "gpu") -> Entry:
    choices, _ = arrays.pop("choices"), arrays.pop("dout")
    tensors = [arrays.pop(name, None) for name in ("q", "q_rope", "kv", "k_rope")]
    layout = "PA_ND" if shape.cache else "BSND"

    def call(tensors: list[Any], others: Arrays, indices: jax.Array) -> Any:
        return pallas_fa.latent_attention(
            *tensors,
            scale=shape.scale,
            indices=indices,
            layout_kv=layout,
            backend=backend,
            **others,
        )

    return Entry(call, (tensors, arrays), cycle=list(choices))


def backward(shape: Attention, arrays: Arrays, backend: str = "gpu") -> Entry:
    dout, forward = arrays["dout"], attend(shape, arrays, backend)
    _, pull_back = jax.vjp(lambda *x: forward.call(*x, forward.cycle[0]), *forward.arguments)
    return Entry(lambda pull_back, dout: pull_back(dout), (pull_back, dout))


def index(shape: Indexer, arrays: Arrays, backend: str = "gpu") -> Entry:
    static: Arrays = {"top_k": shape.k, "ratio": shape.ratio, "backend": backend}
    static["layout_kv"] = "BSND" if shape.queries > 1 else "PA_ND"
    return Entry(lambda arrays: pallas_fa.lightning_indexer(**arrays, **static), [arrays])


PREFILLS = [
    Attention(4096, 32768, 128, 64, 2048),
    Attention(4096, 32768, 64, 64, 2048),
    Attention(4096, 12288, 64, 0, 640),
    Attention(4096, 32768, 64, 64, 2048, "shared"),
    Attention(4096, 32768, 64, 64, 2048, "shuffled"),
]
DECODES = [
    Attention(64, 32768, 128, 64, 2048, cache=FP8),
    Attention(64, 32768, 64, 64, 2048, cache=FP8),
    Attention(4, 131072, 64, 64, 2048, cache=FP8),
    Attention(64, 32768, 64, 64, 2048, cache=BF16),
]
INDEXERS = [
    Indexer(1, 4096, 32768, 1, 64, 2048),
    Indexer(1, 4096, 131072, 1, 32, 2048),
    Indexer(1, 4096, 8192, 4, 64, 512),
    Indexer(64, 1, 32768, 1, 64, 2048),
    Indexer(4, 1, 131072, 1, 32, 2048),
]
_TORCH = "experiments.sparse.torch_peers"
PEERS = {
    "FlashMLA": Contender(f"{_TORCH}:flash_mla", "tokenspeed-flashmla"),
    "cuDNN": Contender(f"{_TORCH}:cudnn_backward", "nvidia-cudnn-frontend"),
    "DeepGEMM + torch.topk": Contender(f"{_TORCH}:deep_gemm_indexer", "tokenspeed-deepgemm"),
    "torch.topk": top_k.CONTENDERS["torch.topk"],
}


def _case(name: str, shape: Any, ours: Callable[..., Entry], peer: str, group: str) -> Case:
    reference = Contender(functools.partial(ours, backend="xla"))
    entered = {"ours": Contender(ours), peer: PEERS[peer]}
    return Case(name, shape, shape.inputs, entered, reference, group)


def cases() -> Iterator[Case]:
    for kind, ours, peer in (("prefill", attend, "FlashMLA"), ("backward", backward, "cuDNN")):
        for shape in PREFILLS:
            name = "{}: {} of {}, {} heads, {} rotary dims, {} keys, {}".format(kind, *shape)
            group = kind if shape.lists == "sorted" else f"{kind}, shared and shuffled"
            yield _case(name, shape, ours, peer, group)
    for shape in DECODES:
        name = "decode: batch {0} of {1}, {2} heads, {4} keys, {6}".format(*shape)
        yield _case(name, shape, attend, "FlashMLA", "FP8 decode" * (shape.cache == FP8))
    for indexer in INDEXERS:
        name = "indexer: {} x {} of {} at ratio {}, {} heads, top {}".format(*indexer)
        case = _case(name, indexer, index, "DeepGEMM + torch.topk", "indexer")
        yield case._replace(difference=share_not_chosen)
    for indexer in INDEXERS[:3]:
        scores = top_k.Shape(indexer.queries, indexer.keys, indexer.k, peer_sorts=False)
        entered = {name: top_k.CONTENDERS[name] for name in ("ours", "torch.topk")}
        name, reference = "top_k: {} of {}, top {}".format(*scores), top_k.CONTENDERS["lax.top_k"]
        yield Case(name, scores, scores.inputs, entered, reference, "top_k", tolerance=0)


def main(argv: Sequence[str]) -> int:
    outcomes, device = contest.run(report.choose(NAME, list(cases()), argv))
    rows = [report.row(each) | {"peer_us": each.us.get(each.best_peer or "")} for each in outcomes]
    columns = {"case": "case", "ours_us": "ours µs", "best_peer": "peer", "peer_us": "its µs"}
    columns["ratio"] = "peer ÷ ours"
    about = {"device": device, "versions": report.versions(outcomes), "method": report.METHOD}
    return report.finish(NAME, TITLE, rows, columns, keep_table=bool(argv), notes=NOTES, **about)
