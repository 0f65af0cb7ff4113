"""Ascend's indexer and sparse attention, against their formulas in float64."""

import jax
import numpy as np
import pytest

from pallas_fa.ascend import UnsupportedArgument, npu_lightning_indexer, npu_sparse_flash_attention

rng = np.random.default_rng(0)
Q, Q_ROPE, WEIGHTS = (rng.standard_normal((5, 8, *n), np.float32) for n in ([16], [4], []))
KEY, KEY_ROPE = (rng.standard_normal((2, 16, 1, n), np.float32) for n in (16, 4))
# As vllm-ascend calls them: ragged queries, and a page for each sequence.
SERVING = {"actual_seq_lengths_query": np.int32([2, 5]), "block_table": np.int32([[1], [0]])}
SERVING |= {"layout_query": "TND"}
LENGTHS, PAGE_AND_VISIBLE = np.int32([3, 12]), [(1, 2), (1, 3), (0, 10), (0, 11), (0, 12)]


def test_the_indexer_lists_the_best_visible_keys():
    keywords = {"actual_seq_lengths_key": LENGTHS, "layout_key": "PA_BSND", "sparse_count": 4}
    indices, values = jax.jit(
        lambda q: npu_lightning_indexer(q, KEY, WEIGHTS, **SERVING, **keywords)
    )(Q)
    assert (indices.shape, values.size) == ((5, 1, 4), 0)
    for token, (page, visible) in enumerate(PAGE_AND_VISIBLE):
        scores = WEIGHTS[token] @ np.maximum(np.float64(Q[token]) @ KEY[page, :visible, 0].T, 0)
        assert sorted(indices[token, 0]) == sorted([*np.argsort(-scores), -1, -1][:4])


@pytest.mark.parametrize(("size", "value"), [(1, KEY.copy()), (4, KEY), (1, KEY[..., ::-1])])
def test_attention_sees_the_listed_keys_that_are_not_in_its_future(size, value):
    out, top, total = npu_sparse_flash_attention(
        *(Q, KEY, value, np.tile(np.int32([2, 0, -1]), (5, 1, 1)), 0.3),
        **SERVING | {"actual_seq_lengths_kv": LENGTHS, "layout_kv": "PA_BSND"},
        **{"query_rope": Q_ROPE, "key_rope": KEY_ROPE, "sparse_block_size": size},
        attention_mode=2,
        return_softmax_lse=True,
    )
    for token, (page, visible) in enumerate(PAGE_AND_VISIBLE):
        keys = [j for j in range(visible) if j // size in (0, 2)]
        kv, rope, v = (np.float64(x[page, keys, 0]) for x in (KEY, KEY_ROPE, value))
        terms = np.exp(0.3 * (Q[token] @ kv.T + Q_ROPE[token] @ rope.T))
        np.testing.assert_allclose(out[token], terms @ v / terms.sum(1)[:, None], atol=1e-5)
        np.testing.assert_allclose((total * np.exp(top))[0, token], terms.sum(1), rtol=1e-5)


def test_what_we_lack_is_refused_and_errors_use_ascends_names():
    q, weights, indices = Q[None], WEIGHTS[None], np.zeros((1, 5, 1, 3), np.int32)
    key = KEY[:1]
    for changes in ({"return_value": True}, {"pre_tokens": 7}):
        with pytest.raises(UnsupportedArgument, match=next(iter(changes))):
            npu_lightning_indexer(q, key, weights, **changes)
    with pytest.raises(ValueError, match=r"actual_seq_lengths_key\[0\]=17"):
        npu_lightning_indexer(q, key, weights, actual_seq_lengths_key=[17])
    with pytest.raises(ValueError, match="value is float32"):
        npu_sparse_flash_attention(q, key, key[:, 1:], indices, 1.0)
    with pytest.raises(ValueError, match="sparse_indices has shape"):
        npu_sparse_flash_attention(q, key, None, indices[:, :, 0], 1.0)
