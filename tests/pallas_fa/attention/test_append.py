"""`append_kv` turns the cache before a step into the cache after it, and touches nothing else."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_fa import append_kv, flash_attention
from tests.pallas_fa.attention.cases import BF16, pack, paginate, running_totals, shuffled_table
from tests.pallas_fa.attention.harness import assert_same_bits

FP8 = jnp.float8_e4m3fn
NEW, AFTER = [3, 0, 18, 1], [17, 5, 18, 33]


def step(layout, layout_kv, slack=1):
    """The caches before, the new tokens, the keywords, and the caches after. The rest is NaN."""
    rng = np.random.default_rng(0)
    table, pages = shuffled_table(rng, AFTER, 16)
    keywords = {"layout": layout, "layout_kv": layout_kv}
    keywords |= {"seqused_q": np.int32(NEW), "seqused_kv": np.int32(AFTER)}
    if layout == "TND":
        keywords["cu_seqlens_q"] = running_totals([n + slack for n in NEW])
    if layout_kv == "TND":
        keywords["cu_seqlens_kv"] = running_totals([n + slack for n in AFTER])
    if paged := layout_kv.startswith("PA"):
        keywords["block_table"] = table

    def cache(tokens):
        full = (
            paginate(layout_kv, tokens, table, pages, 16)
            if paged
            else pack(layout_kv, tokens, slack)
        )
        return full.astype(BF16)

    before, new, after = [], [], []
    for dim in 32, 16:
        tokens = [rng.standard_normal((n, 2, dim), np.float32) for n in AFTER]
        after.append(cache(tokens))
        ends = [x[len(x) - n :] for x, n in zip(tokens, NEW, strict=True)]
        new.append(np.nan_to_num(pack(layout, ends, slack), nan=7).astype(BF16))
        for end in ends:
            end[:] = np.nan
        before.append(cache(tokens))
    return before, new, keywords, after


@pytest.mark.parametrize(
    ("layout", "layout_kv"),
    [
        ("BSND", "PA_ND"),
        ("TND", "PA_BNBD"),
        ("BNSD", "PA_NZ"),
        ("TND", "PA_NZ_TOKENS"),
        ("BSND", "BNSD"),
        ("TND", "TND"),
    ],
)
def test_every_layout(layout, layout_kv):
    before, new, keywords, after = step(layout, layout_kv)
    for found, wanted in zip(append_kv(*before, *new, **keywords), after, strict=True):
        np.testing.assert_array_equal(np.float32(found), np.float32(wanted))


@pytest.mark.parametrize("dtype", [np.int8, FP8])
@pytest.mark.parametrize("shape", [(), (2, 16), (3, 16, 2, 1)], ids=["tensor", "channel", "token"])
def test_quantising_rounds_and_saturates_and_attention_reads_it_back(dtype, shape):
    rng = np.random.default_rng(0)
    new = rng.standard_normal((1, 1, 2, 16), np.float32)
    new[0, 0, 0, :2] = 1e9, -np.inf
    scale = np.float32(2.0 ** rng.integers(-7, -4, shape))
    keywords = {"layout_kv": "PA_ND", "block_table": [[-1, 2]], "seqused_kv": [20]}
    keywords |= {"k_scale": scale, "v_scale": scale}
    caches = append_kv(*np.zeros((2, 3, 16, 2, 16), dtype), new, new, **keywords)
    own = np.broadcast_to(scale, caches[0].shape)[2, 3]
    wanted = np.zeros(caches[0].shape, dtype)
    real = new[0, 0] / own
    wanted[2, 3] = real.round().clip(-128, 127) if dtype == np.int8 else real.clip(-448, 448)
    assert_same_bits(caches, (wanted, wanted))
    out = flash_attention(np.zeros_like(new), *caches, window=(0, 0), backend="xla", **keywords)
    np.testing.assert_allclose(out[0, 0], np.float32(wanted[2, 3]) * own, rtol=1e-6)


def test_a_latent_cache_may_be_8_bit_beside_a_16_bit_rotary_part():
    caches = np.zeros((1, 4, 1, 8), FP8), np.zeros((1, 4, 1, 2), BF16)
    new = np.full((1, 1, 1, 8), 3, BF16), np.ones((1, 1, 1, 2), BF16)
    kv, rope = append_kv(*caches, *new, layout_kv="BSND", seqused_kv=[2], k_scale=0.5)
    assert np.float32(kv).sum((0, 2, 3)).tolist() == [0, 48, 0, 0]
    assert np.float32(rope).sum((0, 2, 3)).tolist() == [0, 2, 0, 0]


@pytest.mark.parametrize("dtype", [BF16, FP8, np.int8])
def test_a_donated_cache_is_updated_in_place(dtype):
    if dtype == FP8 and jax.default_backend() == "cpu":
        pytest.skip("on a CPU, XLA widens an FP8 array to scatter into it")

    def write(caches, new, length):
        keywords = {"layout_kv": "PA_ND", "block_table": [[5]], "seqused_kv": length}
        keywords |= {"k_scale": 0.5, "v_scale": 0.5} if dtype == np.int8 else {}
        return append_kv(*caches, new, new, **keywords)

    cache = jax.ShapeDtypeStruct((4096, 16, 2, 64), dtype)
    arguments = (cache, cache), np.ones((1, 1, 2, 64), BF16), np.int32([3])
    memory = jax.jit(write, donate_argnums=0).lower(*arguments).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 2 * cache.size * cache.dtype.itemsize
    assert memory.temp_size_in_bytes < cache.size / 100


def test_traced_tokens_without_a_place_are_dropped():
    @jax.jit
    def write(table, lengths):
        cache, new = np.zeros((4, 16, 1, 1), np.float32), np.ones((6, 2, 1, 1), np.float32)
        keywords = {"layout_kv": "PA_ND", "block_table": table, "seqused_kv": lengths}
        return append_kv(cache, cache, new, new, **keywords)[0]

    table, lengths = [[-1], [4], [0], [1], [2], [3]], [2, 2, 1, 17, 2**31 - 1, -(2**31)]
    written = np.argwhere(write(np.int32(table), np.int32(lengths))[..., 0, 0])
    assert written.tolist() == [[0, 0], [1, 15]]


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_heads_stay_on_their_devices(kind):
    before, new, keywords, after = step("BSND", "PA_ND")
    mesh = jax.make_mesh((2,), ("heads",), axis_types=(kind,))
    arrays = jax.device_put((*before, *new), NamedSharding(mesh, P(None, None, "heads")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(functools.partial(append_kv, **keywords)).lower(*arrays).compile()
        np.testing.assert_array_equal(np.float32(compiled(*arrays)[0]), np.float32(after[0]))
    assert "all-" not in compiled.as_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seqused_kv": [2, 5, 18, 33]}, r"seqused_kv\[0\]=2 must be at least that sequence's 3"),
        ({"seqused_kv": None}, "seqused_kv=None"),
        ({"block_table": np.full((4, 4), -1)}, r"block_table\[0, 0\]=-1"),
        ({"v_scale": 2.0}, "v_scale was given"),
        ({"k": np.zeros((4, 19, 4, 32), BF16)}, "k has 4 heads; it must have its cache's 2"),
        ({"v": np.zeros((4, 19, 2, 16), np.int8)}, "v has dtype int8"),
        ({"v": np.zeros((4, 20, 2, 16), BF16)}, "v has shape"),
        ({"k": np.zeros((4, 19, 2, 32), np.float16)}, "k_cache has dtype bfloat16"),
    ],
)
def test_refusal(change, message):
    before, (k, v), keywords, _ = step("BSND", "PA_ND")
    with pytest.raises(ValueError, match=message):
        append_kv(*before, **{"k": k, "v": v} | keywords | change)


def write_ones(table, lengths, tokens, dtype=BF16, **keywords):
    cache, new = np.zeros((2, 16, 1, 8), dtype), np.ones((len(table), tokens, 1, 8), BF16)
    keywords |= {"layout_kv": "PA_ND", "block_table": table, "seqused_kv": lengths}
    return append_kv(cache, cache, new, new, **keywords)[0]


@pytest.mark.parametrize(
    ("table", "lengths", "tokens", "message"),
    [
        ([[0], [0]], [3, 3], 1, r"block_table\[0, 0\] and block_table\[1, 0\] .* slot 2"),
        ([[0, 1, 0]], [48], 48, r"block_table\[0, 0\] and block_table\[0, 2\] .* slot 0"),
        ([[0, 1], [1, 0]], [17, 2], 2, "both 1, so two new tokens"),
    ],
)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_two_writes_to_one_slot_are_refused(table, lengths, tokens, message, transform):
    with pytest.raises(ValueError, match=message):
        transform(lambda: write_ones(table, lengths, tokens))()


def test_a_block_may_be_named_twice_if_no_slot_is_written_twice():
    assert np.float32(write_ones([[0, 1, 0]], [40], 32)).all()
    written = write_ones([[0], [0], [0]], [3, 4, 3], 1, seqused_q=[1, 1, 0])
    assert np.argwhere(written[..., 0, 0]).tolist() == [[0, 2], [0, 3]]


@pytest.mark.parametrize(("scales", "missing"), [({}, "k_scale"), ({"k_scale": 0.5}, "v_scale")])
def test_floats_need_a_scale_for_an_int8_cache(scales, missing):
    with pytest.raises(ValueError, match=f"give {missing}"):
        write_ones([[0]], [1], 1, np.int8, **scales)
