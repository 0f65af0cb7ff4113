"""The shared description of a call agrees with the reference, which has its own."""

import numpy as np
import pytest

from lab import reference
from npu_runner.ops.attention import ATTENTION
from npu_runner.ops.attention.call import AttentionCall
from tests.pallas_fa.attention.cases import make_case, random_options


def random_call(seed):
    case = make_case(**random_options(np.random.default_rng(seed), 40, 3), seed=seed)
    return AttentionCall({"q": case.q, "k": case.k, "v": case.v, **case.keywords}).checked()


@pytest.mark.parametrize("seed", range(40))
def test_rows_and_masks_give_the_references_lse(seed):
    call = random_call(seed).but(softcap=None, sinks=None)
    wanted = reference.attention(**call.arguments)["lse"]
    for b, head in np.ndindex(call.batch, call.heads):
        q = call.rows("q", call["q"], b, head).astype(float)
        k = call.rows("k", call["k"], b, head // call.group).astype(float)
        scores = np.where(call.visible(b, head), call.scale * q @ k.T, -np.inf)
        lse = np.logaddexp.reduce(scores, axis=1, initial=-np.inf)
        np.testing.assert_allclose(lse, call.rows("lse", wanted, b, head), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("seed", range(20))
def test_taking_heads_keeps_their_results(seed):
    call = random_call(seed)
    last = range(call.heads - call.group, call.heads)
    cut = call.but(**call.take("Nq", last), **call.take("Nkv", [call.kv_heads - 1]))
    whole, part = (reference.attention(**x.arguments)["out"] for x in (call, cut))
    np.testing.assert_allclose(part, whole.take(last, call.head_axis("out")), atol=1e-12)


def test_defaults_and_hints_are_not_in_use_and_unknown_names_are():
    given = {"causal": False, "return_lse": True, "scale": None, "softcap": 2.0, "made_up": False}
    assert ATTENTION.in_use(given) == ["softcap", "made_up"]


@pytest.mark.parametrize("seed", range(10))
def test_each_draft_of_a_tree_in_any_order_sees_what_its_path_alone_would(seed):
    rng = np.random.default_rng(seed)
    paths = [[0]]
    for draft in range(1, 6):
        paths.append([*paths[rng.integers(draft)], draft])
    row = rng.permutation(6)
    tree = np.zeros((1, 6, 6), bool)
    for draft, path in enumerate(paths):
        tree[0, row[draft], row[path]] = True
    options = {"causal": True, "window": (int(rng.integers(5)), None), "alibi_slopes": np.ones(1)}

    def call(queries, keys, **more):
        q, k = np.zeros((1, queries, 1, 1)), np.zeros((1, keys, 1, 1))
        return AttentionCall({"q": q, "k": k, "v": k, **options, **more})

    whole = call(6, 10, tree_mask=tree)
    first, end = whole.key_range(0)
    for draft, path in enumerate(paths):
        alone, keys, i = call(1, 4 + len(path)), np.array([*range(4), *(4 + row[path])]), row[draft]
        seen = keys[alone.visible(0, 0)[0]]
        assert sorted(seen) == np.flatnonzero(whole.visible(0, 0)[i]).tolist()
        assert first[i] <= seen.min() and seen.max() < end[i]
        np.testing.assert_array_equal(whole.added(0, 0)[i, keys], alone.added(0, 0)[0])
