"""The benchmark's workloads: their shapes, their inputs, and the work that each must do."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from experiments.bench.case import Inputs, Normal
from pallas_fa._math import cdiv

LATENT_DIM, ROPE_DIM = 512, 64
_FP8_SCALE = 1 / 32  # normal values then use e4m3's range up to about 200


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
    tnd: bool = False  # q is TND even though its sequences are alike
    softcap: float | None = None
    bias: bool = False  # of shape (1, Nq, Sq, Skv)
    alibi: bool = False
    documents: tuple[int, ...] = ()  # the lengths of those packed into each sequence
    dense_mask: bool = False  # documents go in as `mask` in place of `segment_ids`
    dropout_rate: float = 0.0
    latent: bool = False  # "k" is the latent cache and "v" its rotary part
    fp8: bool = False  # k and v
    backend: str = "gpu"
    sustained: bool = False  # also timed back to back

    @property
    def batch(self) -> int:
        return len(self.q_lengths)

    @property
    def ragged(self) -> bool:
        return len(set(self.q_lengths)) > 1

    @property
    def scale(self) -> float:
        return float((128 + ROPE_DIM if self.latent else self.head_dim) ** -0.5)

    @property
    def features(self) -> set[str]:
        """What a peer must be able to do."""
        used = {
            "decode" if max(self.q_lengths) == 1 else "prefill": True,
            "d512" if self.head_dim > 256 and not self.latent else "head_dim": self.head_dim != 128,
            "float16": self.dtype == "float16",
            "window": self.left is not None,
            "pages" if self.page_size != 1 else "pages_of_1": self.page_size,
            "dropout": self.dropout_rate,
        }
        names = "grad", "ragged", "softcap", "bias", "alibi", "documents", "latent", "fp8"
        return {n for n in used if used[n]} | {n for n in names if getattr(self, n)}

    @property
    def flops(self) -> float:
        """Counting only the pairs that the mask keeps; the backward pass is five matmuls."""
        pairs = 0
        for queries, keys in zip(self.q_lengths, self.kv_lengths, strict=True):
            position = np.arange(queries) + keys - queries
            stop = position + 1 if self.causal else np.full(queries, keys)
            first = 0 if self.left is None else np.maximum(position - self.left, 0)
            if self.documents:
                first = np.repeat(np.cumsum([0, *self.documents[:-1]]), self.documents)
            pairs += int((stop - first).sum())
        dim = self.head_dim + ROPE_DIM / 2 * self.latent
        return pairs * self.heads_q * dim * (14.0 if self.grad else 4.0)

    @property
    def bytes(self) -> int:
        """Each input read once and each output written once."""
        rope = ROPE_DIM * self.latent
        per_query = 2 * (2 * self.head_dim + rope)
        per_key = (self.head_dim + (rope or self.head_dim)) * (1 if self.fp8 else 2)
        total = sum(self.q_lengths) * self.heads_q * per_query
        total += sum(self.kv_lengths) * self.heads_kv * per_key
        total += self.bias * 2 * self.heads_q * self.q_lengths[0] * self.kv_lengths[0]
        return total * (2 if self.grad else 1)

    def keywords(self) -> dict[str, Any]:
        """The static arguments of `flash_attention`, or of `latent_attention`."""
        layout = "TND" if self.ragged or self.tnd else "BSND"
        options = {
            "scale": self.latent and self.scale,
            "window": self.left is not None and (self.left, None),
            "softcap": self.softcap,
            "dropout_rate": self.dropout_rate,
        }
        return {name: value for name, value in options.items() if value} | {
            "causal": self.causal,
            "layout": layout,
            "layout_kv": "PA_ND" if self.page_size else layout,
        }

    def inputs(self) -> Inputs:
        """Normal random tensors. Lengths and tables are arrays too, so they are traced."""
        ints: dict[str, ArrayLike] = {}
        q_axes: tuple[int, ...] = (self.batch, self.q_lengths[0])
        kv_axes: tuple[int, ...] = (self.batch, self.kv_lengths[0])
        if self.ragged or self.tnd:
            q_axes = (sum(self.q_lengths),)
            ints["cu_seqlens_q"] = np.cumsum([0, *self.q_lengths])
        if self.page_size:
            pages = cdiv(np.array(self.kv_lengths), self.page_size)
            table = np.zeros((self.batch, pages.max()))
            used = np.arange(pages.max()) < pages[:, None]
            table[used] = np.random.default_rng(0).permutation(pages.sum())
            kv_axes = (int(pages.sum()), self.page_size)
            ints |= {"block_table": table, "seqused_kv": self.kv_lengths}
        elif self.ragged:
            kv_axes = (sum(self.kv_lengths),)
            ints["cu_seqlens_kv"] = np.cumsum([0, *self.kv_lengths])
        q_shape = (*q_axes, self.heads_q, self.head_dim)
        kv_shape = (*kv_axes, self.heads_kv, self.head_dim)
        shapes = {"q": q_shape, "k": kv_shape, "v": kv_shape}
        shapes |= {"dout": q_shape} if self.grad else {}
        if self.bias:
            shapes["bias"] = 1, self.heads_q, self.q_lengths[0], self.kv_lengths[0]
        if self.latent:
            shapes |= {"q_rope": (*q_shape[:-1], ROPE_DIM), "v": (*kv_shape[:-1], ROPE_DIM)}
        arrays: Inputs = {name: Normal(shape, self.dtype) for name, shape in shapes.items()}
        arrays |= {name: np.array(x, np.int32) for name, x in ints.items()}
        for name in "kv" * self.fp8:
            arrays[name] = Normal(kv_shape, "float8_e4m3fn", 1 / _FP8_SCALE)
            arrays[f"{name}_scale"] = np.array(_FP8_SCALE, np.float32)
        return arrays | self._score_inputs()

    def _score_inputs(self) -> Inputs:
        arrays: dict[str, ArrayLike] = {}
        if self.alibi:
            arrays["alibi_slopes"] = np.float32(2 ** np.linspace(0, -8, self.heads_q + 1)[1:])
        if self.documents:
            ids = np.repeat(np.arange(len(self.documents), dtype=np.int32), self.documents)
            arrays["documents"] = ids  # for the peers
            if self.dense_mask:
                arrays["mask"] = ids[:, None] == ids
            else:
                arrays["segment_ids"] = np.tile(ids, (self.batch, 1))
        if self.dropout_rate:
            arrays["dropout_key"] = np.zeros(2, np.uint32)  # its data
        return {name: np.asarray(x) for name, x in arrays.items()}


def uniform(name: str, sizes: tuple[int, ...], **options: Any) -> Workload:
    """`sizes` are B, Nq, Nkv, Sq, Skv, D."""
    batch, heads_q, heads_kv, queries, keys, head_dim = sizes
    lengths = (queries,) * batch, (keys,) * batch
    return Workload(name, heads_q, heads_kv, *lengths, head_dim, **options)


def _log_uniform(count: int, low: int, high: int) -> tuple[int, ...]:
    lengths = np.exp(np.random.default_rng(0).uniform(np.log(low), np.log(high), count))
    return tuple(lengths.round().astype(int).tolist())


def _with_gradients(workload: Workload) -> Workload:
    name = f"{workload.name}, forward + backward"
    return dataclasses.replace(workload, name=name, grad=True, sustained=False)


def _variant(workload: Workload, suffix: str, **changes: Any) -> Workload:
    changes = {"name": f"{workload.name}, {suffix}", "sustained": False, **changes}
    return dataclasses.replace(workload, **changes)


_4K = 4, 16, 16, 4096, 4096, 128
_CAUSAL_4K = uniform("causal-4k", _4K, causal=True, sustained=True)
PREFILL = (
    uniform("default", (1, 19, 19, 640, 1024, 128), dtype="float16"),
    uniform("small-causal", (4, 16, 4, 256, 256, 128), causal=True, dtype="float16"),
    uniform("full-4k", _4K, sustained=True),
    uniform("causal-1k", (16, 16, 16, 1024, 1024, 128), causal=True),
    _CAUSAL_4K,
    uniform("gqa-8k", (2, 32, 8, 8192, 8192, 128), causal=True, sustained=True),
    uniform("d64-4k", (4, 32, 32, 4096, 4096, 64), causal=True, sustained=True),
    uniform("d256-4k", (4, 8, 8, 4096, 4096, 256), causal=True, sustained=True),
    uniform("window-16k", (1, 32, 8, 16384, 16384, 128), causal=True, left=1024),
)
TRAINING = tuple(
    _with_gradients(w) for w in PREFILL if w.name in ("full-4k", "causal-4k", "gqa-8k")
)
DECODE = (
    uniform("small-decode", (1, 8, 2, 1, 512, 128), dtype="float16"),
    uniform("decode-b64", (64, 32, 8, 1, 4096, 128)),
    uniform("decode-128k", (1, 32, 8, 1, 131072, 128)),
)
PAGED = tuple(_variant(workload, "pages of 16", page_size=16) for workload in DECODE[1:])
_RAGGED, _CACHED = _log_uniform(32, 64, 8192), _log_uniform(63, 256, 16384)
_SERVING: dict[str, Any] = {"causal": True, "page_size": 16}
MIXED = (
    Workload("ragged", 16, 16, _RAGGED, _RAGGED, causal=True),
    Workload("serving", 32, 8, (2048,) + (1,) * 63, (4096, *_CACHED), **_SERVING),
    Workload("serving, its prefill", 32, 8, (2048,), (4096,), **_SERVING),
    Workload("serving, its decodes", 32, 8, (1,) * 63, _CACHED, **_SERVING),
)
_DECODE_B8 = uniform("decode-b8, pages of 16", (8, 32, 8, 1, 1024, 128), page_size=16)
CORNERS = (
    uniform("softcap-d128", (2, 32, 16, 4096, 4096, 128), causal=True, softcap=50.0),
    uniform("softcap-d256", (2, 16, 8, 4096, 4096, 256), causal=True, softcap=50.0),
    uniform("full-32k", (1, 12, 12, 32760, 32760, 128)),
    _with_gradients(uniform("mqa-2k", (4, 8, 1, 2048, 2048, 128), causal=True)),
    _with_gradients(uniform("causal-256", (2, 8, 8, 256, 256, 128), causal=True)),
    uniform("decode-16k-d64", (1, 14, 2, 1, 16384, 64)),
    uniform("decode-4k", (1, 32, 8, 1, 4096, 128)),
    uniform("decode-d80", (16, 32, 32, 1, 2048, 80)),
    uniform("decode-d96", (16, 32, 8, 1, 4096, 96)),
    *(_variant(workload, "TND", tnd=True) for workload in (_DECODE_B8, *PAGED)),
    *(_variant(workload, "pages of 1", page_size=1) for workload in DECODE[1:]),
    uniform("d512-4k", (2, 16, 2, 4096, 4096, 512), causal=True),
    uniform("decode-d512", (16, 16, 2, 1, 8192, 512)),
)
_DOCUMENTS = uniform(
    "documents",
    (2, 16, 16, 8192, 8192, 128),
    causal=True,
    documents=(3000, 500, 1200, 64, 2048, 900, 180, 300),
)
SCORES = tuple(
    workload
    for forward in (
        uniform("bias", (8, 16, 16, 2048, 2048, 64), bias=True),
        uniform("alibi", _4K, causal=True, alibi=True),
        _DOCUMENTS,
        _variant(_DOCUMENTS, "dense mask", dense_mask=True),
        uniform("dropout", _4K, causal=True, dropout_rate=0.1),
    )
    for workload in (forward, _with_gradients(forward))
)
_LATENT = tuple(
    uniform(f"latent-b{batch}-h{heads}", (batch, heads, 1, 1, keys, LATENT_DIM), latent=True)
    for batch, heads, keys in ((64, 128, 4096), (64, 16, 4096), (4, 16, 16384))
)
LATENT = _LATENT + tuple(_variant(workload, "pages of 64", page_size=64) for workload in _LATENT)
FP8 = tuple(_variant(workload, "FP8", fp8=True) for workload in PAGED)
_ON_XLA = _variant(_CAUSAL_4K, "on xla", backend="xla")
FALLBACKS = _ON_XLA, _with_gradients(_ON_XLA)
STANDARD = PREFILL + TRAINING + DECODE + PAGED + MIXED
SETS = {
    "standard": STANDARD,
    "prefill": PREFILL,
    "training": TRAINING,
    "decode": DECODE + PAGED,
    "mixed": MIXED,
    "corners": CORNERS,
    "scores": SCORES,
    "latent": LATENT,
    "fp8": FP8,
    "fallbacks": FALLBACKS,
}
ALL = STANDARD + CORNERS + SCORES + LATENT + FP8 + FALLBACKS
