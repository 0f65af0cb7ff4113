"""Bias, dropout, latent and 8-bit caches and draft trees, against formulas written out here."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_fa import ascend
from pallas_fa.ascend import infer

BF16 = jnp.bfloat16
TEMPLATE = np.triu(np.ones((2048, 2048), bool), 1)
v1 = ascend.npu_fused_infer_attention_score


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(BF16)


def expected(q, k, v, scale, bias=0.0, visible=True, factor=1.0):
    """In BNSD and float64."""
    q, k, v = (np.asarray(x, float) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1) for x in (k, v))
    probs = np.where(visible, np.exp(scale * q @ k.swapaxes(2, 3) + bias), 0)
    return (factor * probs / probs.sum(-1, keepdims=True)) @ v


def close(actual, wanted):
    np.testing.assert_allclose(np.asarray(actual, float), wanted, atol=0.015, rtol=0.01)


Q, K, V = normal(0, 2, 4, 3, 64), normal(1, 2, 2, 20, 64), normal(2, 2, 2, 20, 64)
PSE = normal(3, 1, 4, 3, 20)
HEADS = {"num_heads": 4, "num_key_value_heads": 2, "scale": 0.125, "input_layout": "BNSD"}
LENGTHS = [20, 9]
WITHIN = (np.arange(20) < np.array(LENGTHS)[:, None])[:, None, None]
TABLE = np.int32([[3, 0], [2, -1]])


def pages(x):
    """(B, N, 20, D) as 4 pages of (N, 16, D), by TABLE."""
    blocks = np.pad(x, ((0, 0), (0, 0), (0, 12), (0, 0))).reshape(2, x.shape[1], 2, 16, -1)
    return np.stack([blocks[0, :, 1], 0 * blocks[1, :, 1], blocks[1, :, 0], blocks[0, :, 0]])


def nz(x):
    width = 32 // x.itemsize
    return x.reshape(*x.shape[:3], -1, width).swapaxes(2, 3)


def fusion(**keywords):
    return ascend.npu_fusion_attention(Q, K, V, 4, "BNSD", scale=0.125, **keywords)


def test_pse_is_scaled_and_pse_shift_is_not():
    close(fusion(pse=PSE)[0], expected(Q, K, V, 0.125, 0.125 * PSE.astype(float)))
    out, lse = v1(Q, K, V, pse_shift=np.pad(PSE, ((0, 0), (0, 0), (0, 1), (0, 12))), **HEADS)
    close(out, expected(Q, K, V, 0.125, PSE.astype(float)))
    assert lse.tolist() == [0]


def test_a_dropout_mask_is_bits_lowest_first():
    keep = np.random.default_rng(4).random((2, 4, 3, 20)) < 0.8
    bits = np.pad(np.packbits(keep, bitorder="little"), (0, 4))
    out, row_max, *_, count = fusion(keep_prob=0.8, dropout_mask=bits)
    close(out, expected(Q, K, V, 0.125, factor=keep / 0.8))
    np.testing.assert_allclose(row_max, fusion()[1], rtol=1e-6)
    assert count == keep.size


def test_seed_and_offset_determine_the_dropout():
    def dropped(seed, offset):
        return fusion(keep_prob=0.5, seed=seed, offset=offset)[0]

    first = dropped(7, 0)
    np.testing.assert_array_equal(first, jax.jit(dropped)(7, 0))
    for other in (8, 0), (7, 4), (7 + 2**32, 0):
        assert (first != dropped(*other)).any()
    layouts = dict.fromkeys(("layout_q", "layout_kv", "layout_out"), "BNSD")
    options = {"softmax_scale": 0.125, "dropout_p": 0.5, "seed": np.int64([7]), **layouts}
    close(ascend.flash_attn(Q, K, V, **options)[0], np.asarray(first, float))
    with pytest.warns(UserWarning, match="same weights on every call"):
        fusion(keep_prob=0.5)


SCALE_SHAPES = [(1, 2, 1, 64), (2, 1, 20, 1), (1, 2, 1, 1), (2, 2, 20, 1)]


@pytest.mark.parametrize(
    ("mode", "cache"),
    [
        (0, "NZ"),
        (0, "BSH"),
        (1, "BSH"),
        (1, "NZ"),
        (2, "BNSD"),
        (3, "pages"),
        (4, "NZ"),
        (5, "pages"),
    ],
)
def test_int8_caches_in_every_mode(mode, cache):
    rng = np.random.default_rng(mode)
    stored = rng.integers(-127, 128, (2, *K.shape), np.int8)
    shape = SCALE_SHAPES[{4: 1, 5: 3}.get(mode, mode)]
    scales = rng.uniform(0.003, 0.02, (2, *shape)).astype(np.float32)
    wanted = expected(Q, *(stored * scales), 0.125, visible=WITHIN)
    keywords, q = HEADS | {"actual_seq_lengths_kv": LENGTHS}, Q
    if cache == "BSH":
        q, *stored = (x.swapaxes(1, 2).reshape(2, x.shape[2], -1) for x in (Q, *stored))
        keywords["input_layout"] = "BSH_BNSD"
    elif cache != "BNSD":
        stored = [nz(pages(x)) if cache == "NZ" else pages(x) for x in stored]
        keywords |= {"block_table": TABLE, "block_size": 16}
    for name, scale in zip(("key", "value"), scales, strict=True):
        scale = (pages(scale) if mode > 3 else scale).squeeze()
        keywords[f"{name}_antiquant_scale"] = scale.reshape(1, -1) if mode == 0 else scale
        keywords[f"{name}_antiquant_mode"] = mode
    close(v1(q, *stored, **keywords)[0], wanted)


def test_a_stacked_scale_for_each_tensor():
    k, v = np.random.default_rng(0).integers(-127, 128, (2, *K.shape), np.int8)
    out, _ = v1(Q, k, v, antiquant_scale=np.array([1 / 64, 1 / 128], BF16), **HEADS)
    close(out, expected(Q, k / 64, v / 128, 0.125))


@pytest.mark.parametrize("cache", [pages, lambda x: nz(pages(x))], ids=["ND", "NZ"])
@pytest.mark.parametrize("tree", [False, True])
def test_a_latent_cache_is_read_in_place_with_draft_tokens(monkeypatch, cache, tree):
    monkeypatch.setattr(infer, "flash_attention", None)
    q, kv = normal(0, 2, 4, 3, 576), normal(1, 2, 1, 20, 576)
    squares = [np.array([[0, 1, 1], [0, 0, 1], [0, tree, 0]], bool), np.zeros((1, 1), bool)]
    visible = np.broadcast_to(WITHIN, (2, 1, 3, 20)).copy()
    visible[0, 0, :, 17:] = ~squares[0]
    wanted = expected(q, kv, kv[..., :512], 0.05, visible=visible)
    tokens = np.concatenate([q[0], q[1, :, :1]], 1).swapaxes(0, 1)
    latent = cache(kv[..., :512])

    def attend(totals):
        return ascend.npu_fused_infer_attention_score_v2(
            tokens[..., :512],
            latent,
            latent,
            query_rope=tokens[..., 512:],
            key_rope=cache(kv[..., 512:]),
            atten_mask=np.concatenate([x.ravel() for x in squares]) if tree else TEMPLATE,
            sparse_mode=9 if tree else 3,
            input_layout="TND_NTD",
            actual_seq_qlen=totals,
            actual_seq_kvlen=LENGTHS,
            block_table=TABLE,
            num_query_heads=4,
            num_key_value_heads=1,
            softmax_scale=0.05,
        )[0]

    out = (jax.jit(attend) if cache is pages else attend)(np.int32([3, 4]))
    close(out, np.concatenate([wanted[0], wanted[1, :, :1]], 1))


def test_one_token_with_a_rope_part_keeps_its_window():
    q, rope = Q[:, :, :1], {"query_rope": Q[:, :, :1, 48:], "key_rope": K[..., 48:]}
    band = {"sparse_mode": 4, "pre_tokens": 5, "next_tokens": 0, "atten_mask": TEMPLATE}
    out, _ = v1(q[..., :48], K[..., :48], V, **rope, **band, **HEADS)
    close(out, expected(q, K, V, 0.125, visible=np.arange(20) >= 14))


def test_a_padded_tree():
    hidden = np.array([[[0, 1, 1], [0, 0, 1], [0, 1, 0]], [[0, 1, 1], [1, 0, 1], [0, 0, 0]]], bool)
    visible = np.pad(~hidden, ((0, 0), (0, 0), (17, 0)), constant_values=True)[:, None]
    out, _ = v1(Q, K, V, sparse_mode=9, atten_mask=hidden, **HEADS)
    close(out, expected(Q, K, V, 0.125, visible=visible))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_heads": 3}, "num_heads=3 does not fit"),
        ({"actual_seq_lengths_kv": [21]}, r"actual_seq_lengths_kv\[0\]=21"),
        ({"key_antiquant_offset": Q}, "key_antiquant_offset asks for"),
        ({"kv_padding_size": Q}, "kv_padding_size asks for left padding"),
        ({"key_antiquant_scale": Q}, "key_antiquant_scale has shape"),
        ({"key_antiquant_scale": Q, "key_antiquant_mode": 4}, "mode=4 needs a block_table"),
        ({"antiquant_scale": PSE}, "antiquant_scale has shape"),
        ({"softmax_scale": 1.0}, "unexpected keyword argument 'softmax_scale'"),
    ],
)
def test_the_first_version_refuses_in_its_own_names(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        v1(Q, K, V, **HEADS | keywords)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"keep_prob": 0}, "keep_prob=0"),
        ({"dropout_mask": np.zeros(60, np.uint8)}, "keep_prob below 1"),
        ({"keep_prob": 0.5, "dropout_mask": np.zeros(59, np.uint8)}, "a bit for each"),
        ({"keep_prob": 0.5, "seed": 0.5}, "seed=0.5"),
        ({"pse": PSE[..., :7]}, "pse has shape"),
    ],
)
def test_fusion_refuses_by_name(keywords, message):
    with pytest.raises(ValueError, match=message):
        fusion(**keywords)


@pytest.mark.parametrize("shared", [True, False], ids=["one-cache", "a-copy-as-value"])
def test_the_latent_decode_of_vllm_ascend(shared):
    q, kv = normal(0, 2, 4, 1, 576), normal(1, 2, 1, 20, 576)
    latent = pages(kv[..., :512])
    keywords = HEADS | {"num_key_value_heads": 1, "scale": 0.05, "input_layout": "BNSD_NBSD"}
    keywords |= {"query_rope": q[..., 512:], "key_rope": pages(kv[..., 512:])}
    keywords |= {"block_table": TABLE, "block_size": 16, "actual_seq_lengths_kv": LENGTHS}
    out, _ = v1(q[..., :512], latent, latent if shared else latent.copy(), **keywords)
    close(out.swapaxes(0, 1), expected(q, kv, kv[..., :512], 0.05, visible=WITHIN))
