"""Random calls to plan, and their dense masks, built from the documented rules alone."""

import itertools

import jax
import numpy as np

from pallas_fa import plan_attention
from pallas_fa.attention.arguments import describe
from pallas_fa.attention.gpu.scheduler.plan import make_plan
from pallas_fa.attention.problem import Sequences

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

    def dense_masks(self, lengths):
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
            yield seen

    def visible_blocks(self, lengths, tiling):
        """(sequence, head, token, block) of every block that holds a visible pair."""
        blocks = []
        for b, seen in enumerate(self.dense_masks(lengths)):
            for token in range(0, len(seen), tiling.block_m):
                columns = np.flatnonzero(seen[token : token + tiling.block_m].any(axis=0))
                found = np.unique(columns // tiling.block_n).tolist()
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
            for token in range(0, span, tiling.block_m)
        }
