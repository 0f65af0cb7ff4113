"""The forward plan: which blocks it visits, and how evenly it shares them."""

import collections
import itertools

import jax
import numpy as np
import pytest

from pallas_fa import plan_attention
from pallas_fa.attention.arguments import describe
from pallas_fa.attention.gpu.scheduler.balance import NONE
from pallas_fa.attention.gpu.scheduler.plan import make_plan
from tests.pallas_fa.attention.families import Family


def tile_of(work):
    return work.sequence, work.head, work.token


def visited_blocks(plan):
    work_tiles = itertools.chain(*plan.work_tiles_by_sm())
    return sorted(
        (*tile_of(i), block) for i in work_tiles for block in range(i.n_block_min, i.n_block_max)
    )


def check(family, lengths, plan):
    assert visited_blocks(plan) == family.visible_blocks(lengths, plan.tiling)
    slots = collections.defaultdict(list)
    for work in sorted(
        itertools.chain(*plan.work_tiles_by_sm()), key=lambda work: work.n_block_min
    ):
        slots[tile_of(work)].append(work.slot)
    assert set(slots) == family.output_tiles(lengths, plan.tiling)
    # A tile is either written whole by one core, or merged from exactly its own partial results.
    cut = {tile: found for tile, found in slots.items() if found != [NONE]}
    assert cut == {tile_of(work): parts for work, parts in plan.merged_tiles()}
    used = list(itertools.chain(*cut.values()))
    assert len(set(used)) == len(used)
    assert not (cut and family.static["deterministic"])


@pytest.mark.parametrize("seed", range(48))
def test_every_visible_block_is_visited_once_and_no_other(seed):
    family = Family(seed)
    for _ in range(3):
        lengths = family.lengths()
        check(family, lengths, family.static_plan(lengths))


@pytest.mark.parametrize("seed", range(103, 107))
def test_traced_plans_do_the_same_work_and_compile_once(seed):
    family, traces = Family(seed), []

    @jax.jit
    def traced(lengths):
        traces.append(seed)
        return family.traced_plan(lengths)

    for _ in range(10):
        lengths = family.lengths()
        plan = traced(lengths)
        check(family, lengths, plan)
        assert visited_blocks(plan) == visited_blocks(family.static_plan(lengths))
    assert len(traces) == 1


@pytest.mark.parametrize("queries", [1000, 2048, 4096, 4100])
def test_a_calls_own_plan_may_shorten_the_first_tile_but_stores_each_row_once(queries):
    q = shaped(2, queries, 8, 64)
    spec, operands = describe(q, q, q, causal=True)
    regular, own = (make_plan(spec, operands.sequences, 7, regular=x) for x in (True, False))
    seen = np.zeros((2, 8, queries), int)
    for work in itertools.chain(*own.work_tiles_by_sm()):
        rows = np.arange(work.token, min(work.token + own.tiling.block_m, work.q_span))
        first, stop = (block * own.tiling.block_n for block in (work.n_block_min, work.n_block_max))
        seen[work.sequence, work.head, rows] += np.clip(rows + 1, first, stop) - first
    assert (seen == np.arange(queries) + 1).all()
    assert (
        blocks_per_core(own).sum()
        <= (0.95 if queries == 4096 else 1) * blocks_per_core(regular).sum()
    )


def blocks_per_core(plan):
    return np.array(
        [
            sum(i.n_block_max - i.n_block_min for i in work_tiles)
            for work_tiles in plan.work_tiles_by_sm()
        ]
    )


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, "bfloat16")


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "masks", "idle"),
    [
        (1, 1, 131072, {}, 0),
        (50, 1, 5000, {}, 0),
        (3, 4000, 4000, {"causal": True}, 0),
        (1, 9000, 9000, {"causal": True, "window": (1000, None)}, 0),
        (1, 100, 70000, {"causal": True}, 4),  # too long for L2: 32 tiles, each cut in four
    ],
)
def test_no_core_gets_much_more_than_its_share(batch, queries, keys, masks, idle):
    k = shaped(batch, keys, 8, 128)
    blocks = blocks_per_core(
        plan_attention(shaped(batch, queries, 32, 128), k, k, cores=132, **masks)
    )
    assert (blocks == 0).sum() == idle and blocks.max() <= 1.1 * blocks.mean()


@pytest.mark.parametrize("seed", range(40))
def test_a_few_long_rows_that_fit_in_l2_are_spread_over_the_cores(seed):
    rng = np.random.default_rng(seed)
    batch, heads_kv = rng.integers(1, 4, 2).tolist()
    group, queries = int(rng.choice([1, 4, 7, 128])), int(rng.choice([1, 5, 100, 300]))
    k = shaped(batch, int(rng.integers(6000, 11000)), heads_kv, 128)
    plan = plan_attention(shaped(batch, queries, group * heads_kv, 128), k, k, cores=132)
    blocks = blocks_per_core(plan)
    assert blocks.max() <= 1.1 * blocks.mean() + 8


def test_traced_lengths_are_balanced_by_their_real_work():
    lengths = np.exp(np.random.default_rng(0).uniform(np.log(64), np.log(8192), 32)).astype(int)
    totals = np.cumsum([0, *lengths])
    q, k = shaped(totals[-1], 32, 128), shaped(totals[-1], 8, 128)
    plan = plan_attention(
        q, k, k, cores=132, causal=True, layout="TND", cu_seqlens_q=totals, cu_seqlens_kv=totals
    )
    blocks = blocks_per_core(plan)
    assert blocks.max() <= 1.1 * blocks.mean()


def test_a_plan_for_static_lengths_adds_nothing_to_the_program():
    q = shaped(2, 1000, 4, 128)
    program = jax.make_jaxpr(lambda: plan_attention(q, q, q, cores=7, causal=True))()
    assert not program.eqns


@pytest.mark.parametrize(("mean", "sorts", "cuts"), [(300, 0, 0), (2000, 1, 0), (9000, 1, 1)])
def test_a_traced_batch_is_sorted_and_cut_only_if_it_is_long(mean, sorts, cuts):
    totals = np.array([0, mean // 4, 2 * mean])
    q, lengths = shaped(2 * mean, 8, 128), {"cu_seqlens_q": totals, "cu_seqlens_kv": totals}
    plan = plan_attention(q, q, q, cores=7, layout="TND", **lengths)
    assert plan.work_tiles_by_sm()[0][0].sequence == sorts
    assert (plan.merges is not None) == cuts


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize(("queries", "starts"), [(448, 1), (160, 3), (736, 2)])
def test_readers_of_a_cache_too_long_for_l2_are_cut_at_the_same_blocks(queries, starts, traced):
    q, k = shaped(1, queries, 32, 128), shaped(1, 120_000, 8, 128)
    lengths = {"seqused_kv": np.array([100_000])} if traced else {}
    plan = plan_attention(q, k, k, cores=132, **lengths)
    visited, blocks = visited_blocks(plan), -(-(100_000 if traced else 120_000) // 128)
    assert len(set(visited)) == len(visited) == queries // 4 * blocks
    pieces = [
        work
        for work in itertools.chain(*plan.work_tiles_by_sm())
        if work.n_block_max - work.n_block_min > 32
    ]
    assert len({round(work.n_block_min / blocks, 1) for work in pieces}) == starts


@pytest.mark.parametrize(("group", "cores"), [(128, 132), (192, 6), (128, 2)])
def test_a_traced_decode_reads_a_block_on_all_of_its_head_tiles_at_the_same_step(group, cores):
    family = Family(1)  # a paged decode
    q, keys, _ = family.tensors
    family.heads, family.cores = group * keys.shape[2], cores
    family.tensors = shaped(q.shape[0], family.heads, q.shape[2]), keys, keys
    family.static |= {"deterministic": False, "max_seqlen_q": 1}
    for _ in range(3):
        plan = jax.jit(family.traced_plan)(lengths := family.lengths())
        check(family, lengths, plan)
        readers = collections.Counter()
        for work_tiles in plan.work_tiles_by_sm():
            blocks = [
                (i.sequence, i.head // group, n)
                for i in work_tiles
                for n in range(i.n_block_min, i.n_block_max)
            ]
            readers.update(enumerate(blocks))
        assert set(readers.values()) <= {group // plan.tiling.heads}
        assert plan.tiling.heads < group
