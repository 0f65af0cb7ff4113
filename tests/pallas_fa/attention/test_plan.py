"""The plan against a dense mask that is built here, from the documented rules alone."""

import collections
import itertools

import jax
import numpy as np
import pytest

from pallas_fa import plan_attention
from pallas_fa.attention.arguments import describe
from pallas_fa.attention.plan import make_plan
from pallas_fa.attention.problem import Sequences
from pallas_fa.attention.schedule import NONE

PAGE = 16


class Family:
    """Calls that share their shapes and masks, and differ in lengths, offsets and prefixes."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.batch = int(rng.integers(1, 6))
        self.longest_q = int(rng.integers(1, (900, 2, 200)[seed % 3]))
        self.longest_kv = int(rng.uniform(0.3, 1) * (2000, 20000, 9000)[seed % 3])
        self.cores = int(rng.choice([1, 3, 7, 36, 36, 132, 132]))
        self.ragged, self.paged = seed % 2 == 1, seed % 4 == 1
        heads_kv, dim = int(rng.integers(1, 4)), int(rng.choice([64, 128, 256]))
        self.heads = heads_kv * int(rng.choice([1, 2, 3, 8]))
        left, right = (int(rng.integers(1500)) if rng.random() < 0.25 else None for _ in "lr")
        self.masks = {"causal": bool(rng.random() < 0.6), "window": (left, right)}
        self.static = {**self.masks, "deterministic": bool(rng.random() < 0.15)}
        self.with_offset = rng.random() < 0.4
        self.with_prefix = self.masks["causal"] and rng.random() < 0.4

        def tensor(longest, heads):
            outer = (self.batch * longest,) if self.ragged else (self.batch, longest)
            return jax.ShapeDtypeStruct((*outer, heads, dim), "bfloat16")

        keys = tensor(self.longest_kv, heads_kv)
        self.static["layout"] = "TND" if self.ragged else "BSND"
        if self.paged:
            keys = jax.ShapeDtypeStruct((1, PAGE, heads_kv, dim), "bfloat16")
            table = np.zeros((self.batch, -(-self.longest_kv // PAGE)), np.int32)
            self.static |= {"layout_kv": "PA_ND", "block_table": table}
        self.tensors = tensor(self.longest_q, self.heads), keys, keys

    def draw(self, longest):
        anywhere = self.rng.integers(0, longest + 1, self.batch)
        at_an_edge = anywhere // 128 * 128 + self.rng.integers(-1, 2, self.batch)
        choices = [anywhere, anywhere, at_an_edge, 0 * anywhere, 0 * anywhere + longest]
        return np.choose(self.rng.integers(5, size=self.batch), choices).clip(0, longest)

    def lengths(self):
        arrays = {"seqused_q": self.draw(self.longest_q), "seqused_kv": self.draw(self.longest_kv)}
        for side, longest in [("q", self.longest_q), ("kv", self.longest_kv)][: 2 - self.paged]:
            if self.ragged:
                room = np.minimum(arrays[f"seqused_{side}"] + self.rng.choice([0, 70]), longest)
                arrays[f"cu_seqlens_{side}"] = np.cumsum([0, *room])
        if self.with_offset:
            arrays["q_offset"] = self.draw(self.longest_kv + 300) - 200
        if self.with_prefix:
            arrays["prefix"] = self.draw(self.longest_kv)
        return {name: x.astype(np.int32) for name, x in arrays.items()}

    def static_plan(self, lengths):
        """The plan that is made in NumPy, as it is when the lengths are known at trace time."""
        spec, operands = describe(*self.tensors, **self.static, **lengths)
        return make_plan(spec, Sequences(*map(np.asarray, operands.sequences)), self.cores)

    def traced_plan(self, lengths):
        return plan_attention(*self.tensors, cores=self.cores, **self.static, **lengths)

    def visible_blocks(self, lengths, tiling):
        """(sequence, head, token, block) of every block that holds a visible pair."""
        blocks = []
        for b, (rows, keys) in enumerate(
            zip(lengths["seqused_q"], lengths["seqused_kv"], strict=True)
        ):
            offset = lengths["q_offset"][b] if self.with_offset else keys - rows
            p, j = np.arange(rows)[:, None] + offset, np.arange(keys)
            seen = np.ones((rows, keys), bool)
            left, right = self.masks["window"]
            if self.masks["causal"]:
                seen &= (j <= p) | (j < (lengths["prefix"][b] if self.with_prefix else 0))
            if left is not None:
                seen &= j >= p - left
            if right is not None:
                seen &= j <= p + right
            for token in range(0, rows, tiling.tokens):
                columns = np.flatnonzero(seen[token : token + tiling.tokens].any(axis=0))
                found = np.unique(columns // tiling.keys).tolist()
                blocks += itertools.product([b], range(0, self.heads, tiling.heads), [token], found)
        return sorted(blocks)

    def output_tiles(self, lengths, tiling):
        """Every tile of the output, padding included, since the kernel writes its zeros too."""
        spans = [self.longest_q] * self.batch
        if self.ragged:
            spans = np.diff([*lengths["cu_seqlens_q"][:-1], self.tensors[0].shape[0]])
        return {
            (b, head, token)
            for b, span in enumerate(spans)
            for head in range(0, self.heads, tiling.heads)
            for token in range(0, span, tiling.tokens)
        }


def tile_of(item):
    return item.sequence, item.head, item.token


def visited_blocks(plan):
    items = itertools.chain(*plan.core_items())
    return sorted((*tile_of(i), block) for i in items for block in range(i.first, i.stop))


def check(family, lengths, plan):
    assert visited_blocks(plan) == family.visible_blocks(lengths, plan.tiling)
    slots = collections.defaultdict(list)
    for item in sorted(itertools.chain(*plan.core_items()), key=lambda item: item.first):
        slots[tile_of(item)].append(item.slot)
    assert set(slots) == family.output_tiles(lengths, plan.tiling)
    # A tile is either written whole by one core, or merged from exactly its own partial results.
    cut = {tile: found for tile, found in slots.items() if found != [NONE]}
    assert cut == {tile_of(item): parts for item, parts in plan.merge_items()}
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


def blocks_per_core(plan):
    return np.array([sum(i.stop - i.first for i in items) for items in plan.core_items()])


def shaped(*shape):
    return jax.ShapeDtypeStruct(shape, "bfloat16")


@pytest.mark.parametrize(
    ("batch", "queries", "keys", "masks"),
    [
        (1, 1, 131072, {}),
        (50, 1, 5000, {}),
        (3, 4000, 4000, {"causal": True}),
        (1, 9000, 9000, {"causal": True, "window": (1000, None)}),
        (1, 100, 70000, {"causal": True}),
    ],
)
def test_no_core_gets_much_more_than_its_share(batch, queries, keys, masks):
    k = shaped(batch, keys, 8, 128)
    blocks = blocks_per_core(
        plan_attention(shaped(batch, queries, 32, 128), k, k, cores=132, **masks)
    )
    assert blocks.min() > 0 and blocks.max() <= 1.1 * blocks.mean()


@pytest.mark.parametrize("seed", range(40))
def test_a_few_long_rows_are_spread_over_the_cores(seed):
    rng = np.random.default_rng(seed)
    batch, heads_kv = rng.integers(1, 5, 2).tolist()
    group, queries = int(rng.choice([1, 4, 7, 128])), int(rng.choice([1, 5, 100, 300]))
    k = shaped(batch, int(rng.integers(8000, 40000)), heads_kv, 128)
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
