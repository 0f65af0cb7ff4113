"""The plan that the kernel writes for itself is held to the rules of every other plan."""

import functools

import jax
import numpy as np
import pytest

from pallas_fa._gpu import launch
from pallas_fa.attention.arguments import describe
from pallas_fa.attention.gpu.kernel_plan import KernelPlan
from pallas_fa.attention.gpu.scheduler.plan import Plan
from pallas_fa.attention.gpu.scheduler.tiling import choose_tiling
from tests.pallas_fa.attention.families import Family
from tests.pallas_fa.attention.harness import Backend
from tests.pallas_fa.attention.test_plan import blocks_per_core, check, shaped

GPUS = Backend("gpu"), Backend("gpu", interpret=True)


@functools.partial(jax.jit, static_argnums=(0, 1))
def write_tables(plan, interpret, lengths):
    def body(lengths, tables):
        launch.on_first_warp(lambda: plan.write(lengths, tables))

    options = {"out_type": [plan.table_types()], "grid": (plan.num_sms,), "grid_names": ("sm",)}
    return launch.kernel(body, "plan", interpret, **options)(lengths)[0]


def written_plan(backend, tensors, cores, **keywords):
    spec, operands = describe(*tensors, **keywords)
    tiling = choose_tiling(spec, cores)
    cores += -cores % (spec.group // tiling.heads)  # only whole teams plan for themselves
    plan = KernelPlan(spec, tiling, cores)
    work_tiles, merges = write_tables(plan, backend.interpret, operands.lengths)
    return Plan(work_tiles[0], merges, spec, plan.tiling, plan.num_sms, max_splits=None)


def decodes(seed, most_sequences, cores):
    """A family of which a ragged batch may give most of its tokens to one sequence."""
    family, rng = Family(seed), np.random.default_rng(seed)
    family.batch, family.cores = int(rng.integers(1, most_sequences)), int(rng.choice(cores))
    family.longest_q, family.longest_kv = 2, int(rng.choice([300, 3000, 3000]))
    heads_kv, dim = family.tensors[1].shape[-2:]
    family.heads = heads_kv * int(rng.choice([1, 4, 32, 96] if family.ragged else [1, 4, 32]))

    def tensor(longest, heads):
        outer = (family.batch * longest,) if family.ragged else (family.batch, longest)
        return shaped(*outer, heads, dim)

    keys = family.tensors[1] if family.paged else tensor(family.longest_kv, heads_kv)
    family.tensors = tensor(family.longest_q, family.heads), keys, keys
    family.static["deterministic"] = False
    if family.paged:
        family.static["block_table"] = np.zeros((family.batch, 188), np.int32)
    return family


@pytest.mark.parametrize(
    ("backend", "seed"), [b.param(n, id=f"seed{n}") for b in GPUS for n in range(b.size(8, 0, 24))]
)
def test_every_visible_block_is_visited_once_and_no_other(backend, seed):
    family = decodes(seed, *backend.size((5, [3, 4, 7]), None, (2 + seed**2 // 4, [7, 36, 132])))
    for attempt in range(backend.size(2, 0, 8)):
        lengths = family.lengths()
        if family.ragged and attempt % 2:
            tokens = family.rng.multinomial(
                2 * family.batch, family.rng.dirichlet([0.2] * family.batch)
            )
            lengths["cu_seqlens_q"], lengths["seqused_q"] = np.cumsum([0, *tokens]), tokens
        plan = written_plan(backend, family.tensors, family.cores, **family.static, **lengths)
        check(family, lengths, plan)


@pytest.mark.parametrize(
    ("backend", "seed"), [b.param(n, id=f"seed{n}") for b in GPUS for n in range(b.size(12, 0, 24))]
)
def test_so_is_every_block_of_a_prefill(backend, seed):
    family = Family(seed // 2 * 3 + seed % 2 * 2)
    family.static["deterministic"], family.cores = False, backend.size(6, 0, family.cores)
    for _ in range(backend.size(2, 0, 8)):
        lengths = family.lengths()
        plan = written_plan(backend, family.tensors, family.cores, **family.static, **lengths)
        check(family, lengths, plan)


@pytest.mark.parametrize("backend", [b.param() for b in GPUS])
@pytest.mark.parametrize("cached", [0, 3000])
def test_a_causal_prefill_is_shared_evenly(backend, cached):
    q, k = shaped(2, 2500, 4, 128), shaped(2, 6000, 4, 128)
    queries = np.array([2500, 700])
    lengths = {"seqused_q": queries, "seqused_kv": queries + cached}
    plan = written_plan(backend, (q, k, k), 12, causal=True, **lengths)
    costs = np.array(
        [
            sum(max(i.n_block_max - i.n_block_min, 0) + 1 for i in sm)
            for sm in plan.work_tiles_by_sm()
        ]
    )
    assert costs.max() <= 1.06 * costs.mean()


@pytest.mark.parametrize("backend", [b.param() for b in GPUS])
@pytest.mark.parametrize(
    ("keys", "splits", "most_keys"),
    [([5000, 4900, 5120, 5000], 0, 5120), ([9000, 1, 70, 900], 1, 2560)],
)
def test_sms_get_equal_shares_and_even_rows_stay_whole(backend, keys, splits, most_keys):
    q, k = shaped(4, 1, 8, 128), shaped(4, 9000, 1, 128)
    plan = written_plan(backend, (q, k, k), 4, seqused_kv=np.array(keys))
    assert blocks_per_core(plan).max() * plan.tiling.block_n == most_keys
    assert len(plan.merged_tiles()) == splits


@pytest.mark.parametrize("backend", [b.param() for b in GPUS])
def test_padding_tokens_take_no_share_of_the_last_sequences_keys(backend):
    q, k = shaped(64, 8, 128), shaped(18000, 1, 128)
    keywords = {"layout": "TND", "cu_seqlens_kv": np.arange(3) * 9000, "max_seqlen_q": 1}
    plan = written_plan(backend, (q, k, k), 4, cu_seqlens_q=np.arange(3), **keywords)
    blocks = blocks_per_core(plan)
    assert blocks.max() <= 1.05 * blocks.mean()
