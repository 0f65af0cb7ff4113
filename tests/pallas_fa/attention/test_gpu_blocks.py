"""The GPU kernels' block lists, padding and broadcast biases, in random combinations."""

import numpy as np
import pytest

import pallas_fa
from pallas_fa.attention.gpu.scheduler import block_lists
from pallas_fa.attention.gpu.scheduler.block_lists import BlockShape
from pallas_fa.attention.sparsity import of_segments
from tests.pallas_fa.attention.cases import make_case, random_options, segments
from tests.pallas_fa.attention.harness import Backend


def listed(lists, tile):
    entries = np.asarray(lists.entries)[tile][: int(lists.ranks[tile][-1])]
    return {int(entry) // 2: not entry % 2 for entry in entries}


def occupied(seen, shape, tile):
    """Each block of a tile that has a score, and whether it has all of them."""
    sequence, group, index = tile
    rows = seen[sequence, group * shape.heads :][: shape.heads, index * shape.rows :][
        :, : shape.rows
    ]
    blocks = np.split(rows, range(shape.columns, rows.shape[2], shape.columns), axis=2)
    return {n: x.sum() == np.prod(shape) for n, x in enumerate(blocks) if x.any()}


@pytest.mark.parametrize("shape", [BlockShape(64, 2, 80), BlockShape(21, 1, 64)], ids=str)
def test_a_mask_lists_exactly_its_nonempty_blocks(shape):
    coarse = np.random.default_rng(0).random((2, 4, 3, 5)) < 0.5
    mask = coarse.repeat(70, axis=2).repeat(90, axis=3)
    words = block_lists.pack_bits(mask, mask.shape[3], shape.columns)
    lists = block_lists.make_lists([block_lists.of_mask(words, shape)])
    for tile in np.ndindex(lists.entries.shape[:3]):
        assert listed(lists, tile) == occupied(mask, shape, tile)


@pytest.mark.parametrize("seed", range(3))
def test_packed_documents_list_exactly_their_nonempty_blocks(seed):
    ids, shape = segments(np.random.default_rng(seed), 2, 1000, 7), BlockShape(128, 1, 64)
    seen = ((ids[:, :, None] == ids[:, None]) & (ids[:, None] >= 0))[:, None]
    lists = block_lists.make_lists([of_segments(ids, ids, shape.rows, shape.columns)])
    for tile in np.ndindex(lists.entries.shape[:3]):
        assert listed(lists, tile) == occupied(seen, shape, tile)


def spoil_padding(case):
    """Puts NaN in the tokens that have a negative id, or that a mask with no query axis hides."""
    keywords = case.keywords

    def spoil(x, layout, padding):
        if x is not None and layout in ("BSND", "BNSD"):
            by_token = x if layout == "BSND" else x.swapaxes(1, 2)
            by_token[np.broadcast_to(padding, by_token.shape[:2])] = np.nan

    hidden = []
    if (ids := keywords.get("segment_ids")) is not None:
        q_ids, kv_ids = ids if isinstance(ids, tuple) else (ids, ids)
        spoil(case.q, keywords["layout"], q_ids < 0)
        spoil(case.dout, keywords["layout_out"], q_ids < 0)
        hidden.append(kv_ids < 0)
    if "mask" in keywords and keywords["mask"].shape[2] == 1:
        hidden.append(~keywords["mask"].any(axis=(1, 2)))
    for padding in hidden:
        for x in (case.k, case.v):
            spoil(x, keywords["layout_kv"], padding)


def random_case(seed, longest):
    rng = np.random.default_rng(1000 + seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    while (options := random_options(rng, longest, 3))["layout"] == "TND":
        pass
    if np.dot(options["q_lengths"], options["kv_lengths"]) * options["heads"][0] > 4e6:
        options["heads"] = (2, 1)  # keeps the reference quick
    paged = options["layout_kv"].startswith("PA")
    options |= {
        "grad": not paged,
        "mask_axes": pick(None, None, "BK", "NK", "QK", "BNQK"),
        "bias_axes": pick(None, None, None, "BNQK", "NQK", "BQK", "BK", "NK", "NQ"),
        "bias_dtype": pick(np.float32, options["dtype"]),
        "alibi_axes": pick(None, None, "N", "BN"),
        "documents": pick(None, None, 2, 5, "shuffled"),
        "with_tree": paged and max(options["q_lengths"]) < 200,
    }
    key = {"dropout_rate": 0.2, "dropout_key": np.uint32([seed, 2])}
    options |= pick({}, {}, key, {"dropout_axes": pick("BNQK", "QK")})
    print(options)
    case = make_case(seed=seed, **options)
    if options["mask_axes"] in ("QK", "BNQK"):  # whole blocks are hidden, or seen
        mask = case.keywords["mask"]
        coarse = rng.integers(3, size=(*mask.shape[:2], *(n // 200 + 1 for n in mask.shape[2:])))
        kinds = coarse.repeat(200, 2).repeat(200, 3)[..., : mask.shape[2], : mask.shape[3]]
        case.keywords["mask"] = np.where(kinds == 2, mask, kinds == 1)
    spoil_padding(case)
    return case


GPUS = Backend("gpu"), Backend("gpu", interpret=True)
DRAWS = [b.param(seed, id=f"seed{seed}") for b in GPUS for seed in range(b.size(4, 0, 48))]


@pytest.mark.parametrize(
    ("backend", "seed"),
    [
        pytest.param(
            *p.values, id=p.id, marks=[*p.marks, *[pytest.mark.slow] * p.values[0].interpret]
        )
        for p in DRAWS
    ],
)
def test_random_options_with_nan_in_the_padding(backend, seed):
    case, plan = random_case(seed, backend.size(140, 0, 1100)), None
    if seed % 5 == 0:
        plan = pallas_fa.plan_attention(case.q, case.k, case.v, cores=3 + seed, **case.keywords)
    backend.check(case, plan=plan)


@pytest.mark.parametrize("backend", [GPUS[0].param()])
@pytest.mark.parametrize("deterministic", [False, True])
def test_many_tiles_of_packed_documents(backend, deterministic):
    """Enough tiles for the plan to sort them by their lists."""
    lengths = [1500] * 2, [1500] * 2
    options = {"heads": (16, 4), "documents": 5, "causal": True, "deterministic": deterministic}
    case = make_case(*lengths, grad=True, **options)
    spoil_padding(case)
    backend.check(case)
