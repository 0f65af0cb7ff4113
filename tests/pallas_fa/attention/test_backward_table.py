"""The GPU backward pass's plan: which steps it takes, when it splits, and who reads together."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_fa.attention.arguments import describe
from pallas_fa.attention.gpu.bwd_work import Mainloop
from pallas_fa.attention.gpu.scheduler.backward import (
    BLOCK_M,
    bwd_block_n,
    choose_splits,
    make_backward_table,
)
from pallas_fa.attention.gpu.scheduler.tile_scheduler import BwdWorkTile
from pallas_fa.attention.problem import Sequences
from tests.pallas_fa.attention.families import Family

UNPAGED = [seed for seed in range(24) if seed % 4 != 1]


def schedules(spec, plan):
    """For each split: its item, and the (head, token) of its queries in the order it reads them."""
    table = np.asarray(plan)
    table = table[: BwdWorkTile(*table[0]).num_tiles]
    work_tiles = BwdWorkTile(*table.T[..., None])
    queries, _ = Mainloop(work_tiles, spec, 0, 0).queries(
        np.arange((work_tiles.m_block_max - work_tiles.m_block_min).max(initial=0))
    )
    pairs = np.stack([queries.head, queries.token], axis=-1).tolist()
    for work, steps in zip((BwdWorkTile(*row) for row in table.tolist()), pairs, strict=True):
        yield work, [tuple(step) for step in steps[: work.m_block_max - work.m_block_min]]


def check(family, lengths, spec, plan):
    keys, expected = bwd_block_n(spec), []
    for b, seen in enumerate(family.dense_masks(lengths)):
        for key in range(0, seen.shape[1], keys):
            blocks = np.unique(np.flatnonzero(seen[:, key : key + keys].any(axis=1)) // BLOCK_M)
            expected += itertools.product([b], [key], range(family.heads), blocks * BLOCK_M)
    taken = [(i.sequence, i.token, *step) for i, steps in schedules(spec, plan) for step in steps]
    assert sorted(taken) == sorted(expected)


@pytest.mark.parametrize("seed", UNPAGED)
def test_every_visible_step_is_taken_once_and_no_other(seed):
    family = Family(seed)
    lengths = family.lengths()
    spec, operands = describe(*family.tensors, **family.static, **lengths)
    known = Sequences(*map(np.asarray, operands.sequences))
    for num_splits in (1, 3):
        check(family, lengths, spec, make_backward_table(spec, known, family.cores, num_splits))


@pytest.mark.parametrize(("seed", "num_splits"), [(3, 1), (6, 2)])
def test_traced_plans_take_the_same_steps(seed, num_splits):
    family, traced = Family(seed), jax.jit(make_backward_table, static_argnums=(0, 2, 3))
    for _ in range(4):
        lengths = family.lengths()
        spec, operands = describe(*family.tensors, **family.static, **lengths)
        check(family, lengths, spec, traced(spec, operands.sequences, family.cores, num_splits))


def causal(batch, heads_q, heads_kv, tokens, **keywords):
    q, k = (
        jax.ShapeDtypeStruct((batch, tokens, n, 128), jnp.bfloat16) for n in (heads_q, heads_kv)
    )
    spec, operands = describe(q, k, k, causal=True, **keywords)
    return spec, operands.sequences


@pytest.mark.parametrize(
    ("sizes", "deterministic", "split"),
    [
        ((1, 32, 1, 8192), False, True),
        ((1, 32, 1, 8192), True, False),
        ((4, 16, 16, 4096), False, False),
    ],
)
def test_tiles_are_split_only_when_they_are_few(sizes, deterministic, split):
    assert (choose_splits(*causal(*sizes, deterministic=deterministic), 132) > 1) == split


def test_under_a_window_all_readers_of_a_block_come_to_it_at_the_same_step():
    spec, sequences = causal(1, 4, 1, 4096, window=(1024, None))
    moments = collections.defaultdict(list)
    for _, steps in schedules(spec, make_backward_table(spec, sequences, 132, 1)):
        for moment, queries in enumerate(steps):
            moments[queries].append(moment)
    assert max(map(len, moments.values())) == 9
    assert all(len(set(found)) == 1 for found in moments.values())


def test_the_tiles_of_a_short_sequence_start_side_by_side():
    spec, sequences = causal(16, 32, 8, 1024)
    work_tiles = [work for work, _ in schedules(spec, make_backward_table(spec, sequences, 132, 1))]
    streams = [(work.sequence, work.head) for work in work_tiles[:-132]]
    assert streams == sorted(streams)
