"""latent_attention with indices, sinks, a window or no rotary part, and its gradients."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_fa import backends, latent_attention, plan_attention
from pallas_fa.attention.gpu.key_order import in_rough_order
from tests import jax_internals
from tests.pallas_fa.sequences import Side

on_gpu = [pytest.mark.gpu, pytest.mark.skipif(not backends.available("gpu"), reason="no H100")]
FP8, SCALE = "float8_e4m3fn", 0.07
LEARNED = ("q", "q_rope", "kv", "k_rope", "sinks")


def reference(q, k, latent, counts, sinks, dout):
    """One sequence in float64. Query i sees key j `counts[i, j]` times."""
    scores = SCALE * q @ k.T
    top = np.maximum(scores.max(-1, initial=0), sinks)
    terms = counts[:, None] * np.exp(scores - top[..., None])
    total = terms.sum(-1) + np.exp(sinks - top)
    with np.errstate(divide="ignore"):
        lse, probs = top + np.log(total), terms / np.where(total, total, 1)[..., None]
    out = probs @ k[:, :latent]
    delta = (out * dout).sum(-1)
    dqk = SCALE * probs * (dout @ k[:, :latent].T - delta[..., None])
    dk = np.tensordot(dqk, q, ([0, 1], [0, 1]))
    dk[:, :latent] += np.tensordot(probs, dout, ([0, 1], [0, 1]))
    # Every backend takes delta from the rounded out, which shows in dq where few keys are seen.
    rounded = SCALE * np.linalg.norm(out * dout, axis=-1) * np.linalg.norm(probs @ k, axis=-1)
    return out, lse, dqk @ k, rounded / 2, dk[:, None], -((1 - probs.sum(-1)) * delta).sum(0)


@dataclasses.dataclass
class Case:
    q_lengths: tuple
    kv_lengths: tuple
    slots: int | None = 70  # None for no indices
    heads: int = 4
    rope: int = 64
    latent: int = 512
    dtype: str = "bfloat16"
    stored: tuple = (None, None)  # the 8-bit dtypes of kv and k_rope
    scale: object = None  # of kv: "tensor", "channel", or the blocks of a token
    layouts: tuple = ("BSND", "BSND")
    causal: bool = False
    window: tuple | None = None
    sinks: bool = False
    chain: bool = False  # a tree_mask, which hides the draft before each query
    grad: bool = False

    def __post_init__(self):
        rng = np.random.default_rng(0)

        def draw(lengths, *shape, dtype=None):
            size = 30 if dtype == "int8" else 1
            values = (size * rng.standard_normal((n, *shape)).clip(-4, 4) for n in lengths)
            return [x.astype(dtype or self.dtype) for x in values]

        self.queries = Side("q", self.layouts[0], self.q_lengths)
        self.keys = Side("kv", self.layouts[1], self.kv_lengths)
        self.q, self.q_rope, self.dout = (
            draw(self.q_lengths, self.heads, n) for n in (self.latent, self.rope, self.latent)
        )
        self.kv, self.k_rope = (
            draw(self.kv_lengths, 1, n, dtype=dtype)
            for n, dtype in zip((self.latent, self.rope), self.stored, strict=True)
        )
        self.sink = np.float32(rng.normal(3, 2, self.heads)) if self.sinks else None
        unit, blocks = 1 / 30 if self.stored[0] == "int8" else 1, isinstance(self.scale, int)
        shapes = [(n, 1, self.scale) for n in self.kv_lengths] if blocks else [(self.latent,)]
        self.scales = [np.float32(unit * rng.uniform(0.5, 1.5, shape)) for shape in shapes]
        self.scales = [np.float32(unit * 0.7)] if self.scale == "tensor" else self.scales
        self.indices = []
        for queries, keys in zip(self.q_lengths, self.kv_lengths, strict=True):
            listed = rng.integers(-keys // 8 - 2, keys * 9 // 8 + 2, (queries, self.slots or 1))
            listed[1::3, rng.integers(listed.shape[1]) :] = -1
            listed[2::5] = 2**31 - 1
            self.indices.append(np.int32(listed))

    def call(self, **keywords):
        """The function, which gives (out, lse[, gradients]), and its arrays."""
        given = self.queries.keywords | self.keys.keywords
        static = {name: given.pop(name) for name in ("layout", "layout_kv")} | keywords
        static |= {"causal": self.causal, "window": self.window, "return_lse": True}
        for names, side in (("q", "q_rope"), self.queries), (("kv", "k_rope"), self.keys):
            for name, parts in ((name, getattr(self, name)) for name in names):
                fill = 99 if parts[0].dtype == np.int8 else np.nan
                given[name] = side.store(parts, fill) if parts[0].shape[-1] else None
        given["sinks"] = self.sink
        if self.slots:
            given["indices"] = self.queries.store(self.indices, 0, has_heads=False)
        if self.scale:
            by_token = isinstance(self.scale, int)
            given["kv_scale"] = self.keys.store(self.scales) if by_token else self.scales[0]
        if self.chain:
            given["tree_mask"] = ~np.eye(max(self.q_lengths), k=-1, dtype=bool)

        def function(dout, **arrays):
            def attend(learned):
                return latent_attention(**arrays | learned, scale=SCALE, **static)

            if not self.grad:
                return attend({})
            out, pull_back, lse = jax.vjp(attend, {n: arrays[n] for n in LEARNED}, has_aux=True)
            return out, lse, pull_back(dout)[0]

        return jax.jit(function), given | {"dout": self.queries.store(self.dout)}

    def expected(self, b):
        queries, keys = self.q_lengths[b], self.kv_lengths[b]
        counts = np.ones((queries, keys))
        if self.slots:
            used = (x[(x >= 0) & (x < keys)] for x in self.indices[b])
            counts = np.reshape([np.bincount(x, minlength=keys) for x in used], counts.shape)
        behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
        left, right = self.window or (None, None)
        counts[(behind < 0) & self.causal] = 0
        counts[behind > (np.inf if left is None else left)] = 0
        counts[-behind > (np.inf if right is None else right)] = 0
        counts[1:][(behind[1:] == 1) & self.chain] = 0
        kv = self.kv[b].astype(np.float64)
        if isinstance(self.scale, int):
            kv *= self.scales[b].repeat(self.latent // self.scale, -1)
        elif self.scale:
            kv *= self.scales[0]
        q, q_rope, k_rope, dout = (
            x[b].astype(np.float64) for x in (self.q, self.q_rope, self.k_rope, self.dout)
        )
        joined = np.concatenate([q, q_rope], -1), np.concatenate([kv, k_rope], -1)[:, 0]
        return reference(*joined, self.latent, counts, self.sink if self.sinks else -np.inf, dout)

    def check(self, results):
        *by_sequence, dsinks = zip(*map(self.expected, range(len(self.q))), strict=True)
        out, lse, dq, rounded, dk = map(np.concatenate, by_sequence)
        bound = 1e-5 if self.dtype == "float32" else 2 * float(jnp.finfo(self.dtype).eps)

        def compare(side, stored, expected, more=0):
            """Row by row, so that one wrong query or key shows."""
            parts, padding = side.split(stored)
            assert stored.dtype == self.dtype
            assert not padding.astype(np.float32).any()
            errors, sizes = (
                np.linalg.norm(x, axis=-1)
                for x in (np.concatenate(parts).astype(np.float64) - expected, expected)
            )
            assert (errors <= bound * (sizes + sizes.mean() + more)).all()

        compare(self.queries, results[0], out)
        parts, padding = self.queries.split(np.swapaxes(results[1], -1, -2), has_heads=False)
        np.testing.assert_allclose(np.concatenate(parts), lse, atol=bound if self.scale else 1e-3)
        assert (padding == -np.inf).all()
        if not self.grad:
            return
        got_dq, got_dk = (
            np.concatenate([results[2][name] for name in names[: 1 + bool(self.rope)]], -1)
            for names in (LEARNED[:2], LEARNED[2:4])
        )
        compare(self.queries, got_dq, dq, rounded)
        compare(self.keys, got_dk, dk)
        if self.sinks:
            scale = np.abs(dsinks).max()
            np.testing.assert_allclose(results[2]["sinks"], sum(dsinks), atol=2 * bound * scale)


RAGGED, PAGED, BY_HEAD = ("TND", "TND"), ("BSND", "PA_BBND"), ("BNSD", "BNSD")
CASES = {
    "paged FP8": lambda: Case((1,), (90,), 130, stored=(FP8, None), scale=4, layouts=PAGED),
    "gradients": lambda: Case((2,), (50,), layouts=RAGGED, causal=True, sinks=True, grad=True),
    "V4": lambda: Case((3, 1), (100, 9), rope=0, sinks=True, window=(60, 0), layouts=BY_HEAD),
    "dense V4": lambda: Case((2,), (70,), None, rope=0, sinks=True, window=(20, 0)),
    "dense gradients": lambda: Case((2, 1), (70, 0), None, window=(66, 0), grad=True),
    "128 heads": lambda: Case((3, 0), (40, 5), 20, 128, 0, dtype="float16", grad=True),
    "split": lambda: Case((1,), (300,), 900, layouts=RAGGED, sinks=True),
    "tree": lambda: Case((3, 2), (8, 2), 20, chain=True, layouts=("TND", "PA_BNBD")),
    "dense blocks": lambda: Case((2,), (70,), None, stored=(FP8, None), scale=4),
    "dense int8": lambda: Case((2,), (70,), None, rope=0, stored=("int8", None), scale=2),
    "int8": lambda: Case((2,), (70,), stored=("int8", FP8), scale="tensor"),
    "by channel": lambda: Case((2,), (70,), stored=(FP8, None), scale="channel"),
    "NZ": lambda: Case((1, 2), (70, 20), stored=(FP8, None), scale=1, layouts=("BSND", "PA_NZ")),
}
QUICK = list(CASES)[:2]


def quick_or_slow(quick):
    marked = [n if n in quick else pytest.param(n, marks=pytest.mark.slow) for n in CASES]
    return pytest.mark.parametrize("name", marked)


@quick_or_slow([*QUICK, "V4", "dense gradients", "tree", "dense blocks", "NZ"])
def test_cases_on_xla(name):
    case = CASES[name]()
    function, arrays = case.call(backend="xla")
    case.check(function(**arrays))


# Their sizes choose paths that only a whole GPU takes.
LARGE = {
    "merged in pairs": lambda: Case((1, 2) * 10, (90, 700) * 10, 1100, sinks=True, layouts=PAGED),
    "empty splits": lambda: Case((530,), (300,), 640, rope=0),
    "ordered gradients": lambda: Case((3,), (12000,), 4200, grad=True),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=on_gpu) for name in CASES | LARGE])
def test_cases_on_the_gpu(name):
    case = (CASES | LARGE)[name]()
    function, arrays = case.call(backend="gpu")
    case.check(function(**arrays))


@quick_or_slow(QUICK)
def test_cases_in_the_gpu_interpreter(name):
    case = CASES[name]()
    function, arrays = case.call(backend="gpu", interpret=True)
    case.check(function(**arrays))
    assert not jax_internals.races_found("gpu")


def test_the_backward_pass_orders_a_list_and_loses_no_key():
    lists = np.int32(np.random.default_rng(0).integers(-200, 1400, (2, 200)))
    for given, ordered in zip(lists, np.asarray(in_rough_order(lists, 1270, True)), strict=True):
        used = np.sort(given[(given >= 0) & (given < 1270)])
        np.testing.assert_array_equal(np.sort(ordered[: len(used)]), used)
        np.testing.assert_array_equal(ordered[: len(used)] // 10, used // 10)
        assert ((ordered[len(used) :] < 0) | (ordered[len(used) :] >= 1270)).all()


@pytest.mark.parametrize("rope", [0, pytest.param(64, marks=pytest.mark.slow)])
def test_sinks_and_a_window_in_the_tpu_interpreter(rope):
    case = dataclasses.replace(CASES["dense V4"](), rope=rope)
    function, arrays = case.call(backend="tpu", interpret=True)
    case.check(function(**arrays))


@quick_or_slow(QUICK)
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.filterwarnings("ignore:.*slower xla path")
def test_auto_lowers_for_each_platform(platform, name):
    function, arrays = CASES[name]().call()
    lowered = function.trace(**arrays).lower(lowering_platforms=(platform,))
    assert ("@mosaic_gpu" in lowered.as_text()) == (platform == "cuda")


def random_case(seed):
    rng = np.random.default_rng(seed)
    batch, layout, kind = rng.integers(1, 5), str(rng.choice(["BSND", "BNSD", "TND"])), seed % 3
    return Case(
        tuple(rng.integers(1, 2 ** rng.uniform(1, 8), batch, endpoint=True)),
        tuple(rng.integers(1, 2 ** rng.uniform(6, 10), batch)),
        slots=int(2 ** rng.uniform(4, 11.5)) if seed % 4 else None,
        heads=int(rng.choice([1, 16, 24, 64, 96, 128])),
        rope=int(rng.choice([0, 64])),
        dtype=str(rng.choice(["bfloat16", "float16"])),
        stored=(FP8 if kind == 0 else None, None),
        scale=int(rng.choice([1, 4])) if kind == 0 else None,
        layouts=(layout, layout if kind == 1 else "PA_BBND"),
        causal=bool(rng.integers(2)),
        window=(100, None) if seed % 5 == 0 else None,
        sinks=bool(rng.integers(2)),
        grad=kind == 1,
    )


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=on_gpu + [pytest.mark.slow] * (n >= 6)) for n in range(24)]
)
def test_random_shapes_on_the_gpu(seed):
    case = random_case(seed)
    function, arrays = case.call(backend="gpu")
    case.check(function(**arrays))


def small(**changes):
    sizes = {"slots": 6, "rope": 4, "latent": 8, "dtype": "float32", "sinks": True, "grad": True}
    return Case((3, 2), (9, 5), **sizes | changes)


@pytest.mark.parametrize("slots", [6, None])
def test_float32_and_deterministic_gradients_on_xla(slots):
    case = small(slots=slots)
    function, arrays = case.call(backend="xla", deterministic=True)
    case.check(function(**arrays))


@pytest.mark.skipif(jax.device_count() < 4, reason="needs 4 devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_the_batch_and_the_heads_may_be_sharded(kind):
    mesh, case = jax.make_mesh((2, 2), ("b", "h"), (kind,) * 2, devices=jax.devices()[:4]), small()
    function, arrays = case.call(backend="xla")
    specs = dict.fromkeys(("q", "q_rope", "dout"), P("b", None, "h")) | {"sinks": P("h")}
    shardings = {name: NamedSharding(mesh, specs.get(name, P("b"))) for name in arrays}
    case.check(function(**jax.device_put(arrays, shardings)))


def test_vmap_maps_the_indices():
    function, arrays = small(grad=False).call(backend="xla")
    both = np.stack([arrays["indices"], arrays["indices"] // 2])
    outs = jax.vmap(lambda x: function(**arrays | {"indices": x})[0])(both)
    np.testing.assert_allclose(outs[1], function(**arrays | {"indices": both[1]})[0], atol=1e-6)


Q, KV = np.ones((1, 2, 4, 8), np.float32), np.ones((1, 16, 1, 8), np.float32)
attend = functools.partial(latent_attention, scale=1.0, backend="xla")


@pytest.mark.parametrize(("keys", "slots"), [(0, 3), (16, 0)])
def test_with_no_key_the_lse_is_the_sink(keys, slots):
    indices, sinks = np.zeros((1, 2, slots), np.int32), np.float32([1, 2, 3, np.inf])
    out, lse = attend(Q, None, KV[:, :keys], None, indices=indices, sinks=sinks, return_lse=True)
    np.testing.assert_array_equal(out, 0 * Q)
    np.testing.assert_array_equal(lse[0, :, 0], sinks)


def test_listing_every_key_changes_nothing_in_a_tree_whose_drafts_sit_at_their_depths():
    q, kv = (np.random.default_rng(n).standard_normal((2, n, 1, 8), np.float32) for n in (3, 9))
    masks = {"tree_mask": np.bool_([[1, 0, 1], [0, 1, 0], [0, 0, 1]]), "window": (2, 0)}
    every = np.broadcast_to(np.arange(9), (2, 3, 9))
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        listed = attend(q, None, kv, None, indices=every, **masks)
    np.testing.assert_allclose(listed, attend(q, None, kv, None, **masks), atol=1e-6)


def test_a_page_that_no_query_lists_may_be_freed():
    pages = {"layout_kv": "PA_ND", "block_table": np.int32([[-1, 0]]), "seqused_kv": [32]}
    assert (attend(Q, None, KV, None, indices=[[[16], [31]]], **pages) == 1).all()
    with pytest.raises(ValueError, match=r"block_table\[0, 0\]=-1"):
        attend(Q, None, KV, None, indices=[[[15], [31]]], **pages)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": np.zeros((2, 3), int)}, r"it must be \(B, Sq, K\) = \(1, 2, K\)"),
        ({"indices": np.zeros((1, 2, 3))}, "indices has dtype float64"),
        ({"q_rope": Q}, "k_rope=None, but q_rope was given"),
        ({"k_rope_scale": 1.0}, "k_rope is None"),
        ({"kv": KV.repeat(2, 2)}, "kv has 2 heads"),
        ({"kv": KV.astype(FP8), "kv_scale": np.ones((1, 16, 1, 3))}, "kv_scale has shape"),
        ({"indices": [[[0], [0]]], "plan": plan_attention(Q, KV, KV, latent=True)}, "plans itself"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        attend(**{"q": Q, "q_rope": None, "kv": KV, "k_rope": None} | changes)
