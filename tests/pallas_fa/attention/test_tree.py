"""Each draft of a tree gives what decoding its path alone gives."""

import numpy as np
import pytest

from tests.pallas_fa.attention.cases import make_case
from tests.pallas_fa.attention.harness import Backend
from tests.pallas_fa.attention.test_hard_inputs import uniform


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"window": (7, 0)}, 18.625), ({"alibi_slopes": np.float32([0.25])}, 19.568)],
    ids=["window", "alibi"],
)
def test_siblings_sit_at_one_position(compiled, options, expected):
    tree = np.eye(6, dtype=bool) | (np.arange(6) == 0)
    case = uniform(6, [*range(21), *[30] * 5], tree_mask=tree, **options)
    case.q, case.k, case.v = (x.astype(np.float16) for x in (case.q, case.k, case.v))
    np.testing.assert_allclose(np.float32(compiled.run(case)["out"][0, 1:]), expected, atol=2**-6)


def shuffled_tree(rng, drafts, size):
    """Its drafts lie in any order. What is past them is rubbish."""
    tree = np.eye(drafts, dtype=bool)
    for draft in range(1, drafts):
        tree[draft] |= tree[rng.integers(max(draft - 3, 0), draft)]
    order, mask = rng.permutation(drafts), rng.random((size, size)) < 0.5
    mask[:drafts, :drafts] = tree[order][:, order]
    return mask


ALIBI = {"alibi_slopes": np.float32([0.5, 0.125])}
CALLS = {
    "window-alibi": {"window": (3, None), "causal": True, "layout": "TND", **ALIBI},
    "paged": {"window": (130, 0), "layout_kv": "PA_ND", **ALIBI},
    "causal": {"causal": True},
    "offset": {"window": (5, 1), "q_offset": np.int32([-4, 2])},  # from the first draft
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n != "window-alibi")) for n in CALLS]
)
def test_a_draft_gives_what_its_path_gives(backend, name):
    options, rng = dict(CALLS[name]), np.random.default_rng(1)
    drafts, cached = [backend.size(11, 11, 70), 5], np.int32([backend.size(123, 123, 1001), 2])
    if "q_offset" in options:
        options["q_offset"] = options["q_offset"] + cached
    trees = np.stack([shuffled_tree(rng, n, max(drafts) + 2) for n in drafts])
    case = make_case(drafts, cached + drafts, tree_mask=trees, **options)
    out = np.float32(backend.run(case)["out"])

    # The same values, padded; then one sequence for each draft, with its path as the last keys.
    plain, ragged = make_case(drafts, cached + drafts), options.pop("layout", None)
    options.pop("layout_kv", None)
    rows = [(b, i) for b, n in enumerate(drafts) for i in range(n)]
    slots, depths = np.zeros((len(rows), plain.k.shape[1]), int), []
    for row, (b, i) in zip(slots, rows, strict=True):
        tree = trees[b, : drafts[b], : drafts[b]]
        path = sorted(np.flatnonzero(tree[i]), key=lambda j: tree[j].sum())
        row[: cached[b] + len(path)] = [*range(cached[b]), *(cached[b] + path)]
        depths.append(len(path) - 1)
    b, i = np.transpose(rows)
    options["q_offset"] = options.get("q_offset", cached)[b] + depths
    k, v = (x[b[:, None], slots] for x in (plain.k, plain.v))
    paths = Backend("xla").attend(
        plain.q[b, i, None], k, v, seqused_kv=cached[b] + depths + 1, **options
    )
    np.testing.assert_allclose(out if ragged else out[b, i], np.float32(paths[:, 0]), atol=0.03)
