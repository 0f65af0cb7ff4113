"""lightning_indexer chooses the keys that float64 would, but for near-ties."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_fa import backends, lightning_indexer
from tests import jax_internals
from tests.pallas_fa.sequences import Side

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not backends.available("gpu"), reason="no H100")]
FP8 = "float8_e4m3fn"


@dataclasses.dataclass
class Case:
    q_lengths: tuple
    kv_lengths: tuple
    top_k: int = 12
    heads: int = 8
    dim: int = 32
    dtype: str = "bfloat16"
    layouts: tuple = ("BSND", "BSND")
    page_size: int = 16
    scale: object = None  # a number, or "by key"
    causal: bool = True
    ratio: int = 1
    offsets: tuple | None = None
    whole: bool = False  # small integers, whose scores are exact and often tie

    def __post_init__(self):
        rng = np.random.default_rng(0)

        def draw(lengths, *shape, dtype=self.dtype):
            values = [rng.standard_normal((n, *shape)) for n in lengths]
            return [(x.round().clip(-1, 1) if self.whole else x).astype(dtype) for x in values]

        self.q = draw(self.q_lengths, self.heads, self.dim)
        self.k = draw(self.kv_lengths, 1, self.dim)
        self.weights = draw(self.q_lengths, self.heads, dtype="float32")
        self.scales = draw(self.kv_lengths, 1, 1, dtype="float32")
        self.queries = Side("q", self.layouts[0], self.q_lengths)
        self.keys = Side("kv", self.layouts[1], self.kv_lengths, self.page_size)

    def call(self, **keywords):
        """The function, and its arrays."""
        given = self.queries.keywords | self.keys.keywords
        static = {name: given.pop(name) for name in ("layout", "layout_kv")}
        static |= {"top_k": self.top_k, "causal": self.causal, "ratio": self.ratio}
        given |= {"q": self.queries.store(self.q), "k": self.keys.store(self.k)}
        given["weights"] = self.queries.store(self.weights)
        given["k_scale"] = self.keys.store(self.scales) if self.scale == "by key" else self.scale
        given["q_offset"] = self.offsets and np.int32(self.offsets)
        return jax.jit(functools.partial(lightning_indexer, **static, **keywords)), given

    def check(self, chosen, tolerance=1e-5):
        parts, padding = self.queries.split(chosen, has_heads=False)
        assert chosen.dtype == np.int32
        assert (padding == -1).all()
        for b, rows in enumerate(parts):
            scale = self.scales[b][:, 0] if self.scale == "by key" else self.scale or 1
            k = self.k[b][:, 0].astype(np.float64) * scale
            offset = self.offsets[b] if self.offsets else len(k) * self.ratio - len(rows)
            for i in range(0, len(rows), len(rows) // 40 + 1):
                seen = (
                    k[(np.arange(len(k)) + 1) * self.ratio <= i + offset + 1] if self.causal else k
                )
                q, weights = self.q[b][i].astype(np.float64), self.weights[b][i]
                scores, count = weights @ np.maximum(q @ seen.T, 0), min(self.top_k, len(seen))
                own, best = rows[i, :count], np.argsort(-scores, kind="stable")[:count]
                assert (rows[i, count:] == -1).all()
                assert len(set(own)) == count
                assert set(own) <= set(range(len(seen)))
                disputed = list(set(own) ^ set(best))
                if disputed:
                    assert not self.whole
                    sizes = np.abs(weights) @ np.abs(q) @ np.abs(seen[disputed]).T
                    assert np.ptp(scores[disputed]) <= tolerance * sizes.max()


CASES = {
    "padded": lambda: Case((5, 2), (150, 7), heads=3, dim=20),
    "ragged ties": lambda: Case((3, 0, 4), (9, 5, 140), layouts=("TND", "TND"), whole=True),
    "paged FP8 decode": lambda: Case(
        (1, 1), (150, 0), dtype=FP8, layouts=("BSND", "PA_BBND"), page_size=64, scale="by key"
    ),
    "compressed": lambda: Case((9,), (20,), 4, 64, ratio=4, offsets=(30,), layouts=("BNSD",) * 2),
    "default offset": lambda: Case((9,), (5,), 3, dtype="float16", ratio=4),
    "negative scale": lambda: Case((2,), (40,), dtype=FP8, scale=-0.5, causal=False),
    "NZ": lambda: Case((2, 1), (40, 17), dtype=FP8, layouts=("TND", "PA_NZ"), scale="by key"),
    "more than there are": lambda: Case((3,), (10,), 200, layouts=("BNSD", "PA_BNBD")),
}
QUICK = list(CASES)[:4]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", ["xla", pytest.param("gpu", marks=on_gpu)])
def test_cases(backend, name):
    case = CASES[name]()
    function, arrays = case.call(backend=backend)
    case.check(function(**arrays))


@pytest.mark.parametrize(
    "name", [n if n in QUICK[2:3] else pytest.param(n, marks=pytest.mark.slow) for n in CASES]
)
def test_cases_in_the_interpreter(name):
    case = CASES[name]()
    function, arrays = case.call(backend="gpu", interpret=True)
    case.check(function(**arrays))
    assert not jax_internals.races_found("gpu")


def random_case(seed, queries, keys):
    rng = np.random.default_rng(seed)
    batch, dtype = rng.integers(1, 6), [FP8, "bfloat16", FP8, "float16"][seed % 4]
    layout = rng.choice(["BSND", "BNSD", "TND"])
    return Case(
        tuple(rng.integers(1, 2 ** rng.uniform(1, np.log2(queries)), batch, endpoint=True)),
        tuple(rng.integers(1, 2 ** rng.uniform(5, np.log2(keys)), batch)),
        top_k=int(2 ** rng.uniform(3, 12)),
        heads=rng.choice([4, 16, 24, 32, 64, 128]),
        dim=rng.choice([24, 64, 128, 128, 192, 256]),
        dtype=dtype,
        layouts=(str(layout), str(rng.choice([layout, "PA_BBND"]))),
        page_size=int(rng.choice([16, 48, 64, 256])),
        scale="by key" if dtype == FP8 else None,
        causal=seed % 5 > 0,
        ratio=int(rng.choice([1, 4])),
    )


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=on_gpu + [pytest.mark.slow] * (n >= 6)) for n in range(24)]
)
def test_random_shapes_on_the_gpu(seed):
    case = random_case(seed, 2000, 40000)
    function, arrays = case.call(backend="gpu")
    chosen = function(**arrays)
    case.check(chosen, 2**-13 if case.dtype == FP8 else 1e-5)  # FP8 matmuls sum in fewer bits
    np.testing.assert_array_equal(function(**arrays), chosen)


def test_xla_keeps_the_best_over_several_blocks_and_groups():
    case = Case((200, 1, 7), (4300, 4097, 100), 50, 64, 8, layouts=("TND", "TND"), whole=True)
    function, arrays = case.call(backend="xla")
    case.check(function(**arrays))


@pytest.mark.parametrize("name", QUICK[1:3])
@pytest.mark.parametrize(("platform", "kernels"), [("cuda", 2), ("tpu", 0)])
@pytest.mark.filterwarnings("ignore:.*slower xla path")
def test_auto_lowers_for_each_platform(platform, kernels, name):
    function, arrays = CASES[name]().call()
    lowered = function.trace(**arrays).lower(lowering_platforms=(platform,))
    assert lowered.as_text().count("@mosaic_gpu") == kernels


def test_memory_does_not_grow_with_the_queries():
    def temporary_bytes(queries):
        shapes = (1, queries, 8, 16), (1, 65536, 1, 16), (1, queries, 8)
        function = jax.jit(functools.partial(lightning_indexer, top_k=16, backend="xla"))
        compiled = function.lower(*(jax.ShapeDtypeStruct(s, "bfloat16") for s in shapes)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(65536) < 1.5 * temporary_bytes(4096)


def plain(batch=2, queries=4, keys=30):
    rng = np.random.default_rng(0)
    shapes = (batch, queries, 2, 8), (batch, keys, 1, 8), (batch, queries, 2)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


on_xla = functools.partial(lightning_indexer, top_k=5, backend="xla")


@pytest.mark.parametrize("sizes", [(0, 4, 30), (2, 0, 30), (2, 4, 0)])
def test_an_empty_call_chooses_nothing(sizes):
    np.testing.assert_array_equal(
        on_xla(*plain(*sizes)), np.full((*sizes[:2], 5), -1), strict=False
    )


def test_vmap_grad_and_the_callers_settings():
    q, k, weights = plain()
    expected = on_xla(q, k, weights)
    np.testing.assert_array_equal(jax.vmap(on_xla)(*(x[:, None] for x in plain()))[:, 0], expected)
    assert not jax.grad(lambda q: on_xla(q, k, weights).sum() * 1.0)(q).any()
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        np.testing.assert_array_equal(on_xla(q, k, weights), expected, strict=True)


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_batch_and_the_queries_may_be_sharded(kind):
    mesh = jax.make_mesh((2, 2), ("b", "q"), (kind,) * 2, devices=jax.devices()[:4])
    specs = P("b", "q"), P("b"), P("b", "q")
    chosen = jax.jit(on_xla)(*jax.device_put(plain(), [NamedSharding(mesh, s) for s in specs]))
    np.testing.assert_array_equal(chosen, on_xla(*plain()))
    assert chosen.addressable_shards[0].data.shape == (1, 2, 5)


Q, K, W = plain()
Q8, K8 = Q.astype(FP8), K.astype(FP8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": Q.tolist()}, "q is a list"),
        ({"q": Q.astype(np.int8)}, "q has dtype int8"),
        ({"k": K8}, "it must be float32, like q"),
        ({"k": K.repeat(2, 2)}, "k has 2 heads"),
        ({"weights": W[0]}, r"shaped like q without its last axis, \(2, 4, 2\)"),
        ({"top_k": jnp.int32(3)}, "top_k=.* must be a Python integer"),
        ({"ratio": 0}, "ratio=0 must be"),
        ({"ratio": 2**28}, "times 30 keys must be at most"),
        ({"k_scale": 2.0}, "k_scale was given, but k has dtype float32"),
        ({"q": Q8, "k": K8, "k_scale": np.ones(8)}, "varies by channel"),
        ({"seqused_kv": [31, 0]}, r"seqused_kv\[0\]=31"),
        ({"backend": "gpu"}, "float32.*use backend='xla'"),
        ({"q": Q8, "k": K8, "top_k": 4097, "backend": "gpu"}, "at most 4096"),
        ({"backend": "tpu"}, "not a backend of lightning_indexer"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        lightning_indexer(**{"q": Q, "k": K, "weights": W, "top_k": 3} | changes)
