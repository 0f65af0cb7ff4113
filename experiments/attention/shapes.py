"""Does attention keep its lead over cuDNN on shapes drawn at random?"""

import statistics

import numpy as np

from experiments.attention import contest
from experiments.attention.workloads import Workload, uniform
from experiments.tables import Row

NAME, TITLE = "attention_shapes", "Attention on random shapes"
KINDS = ("decode", "few queries", "prefill", "training")
_SEED, _OF_EACH_KIND = 0, 11
_MOST_HEADS, _MOST_FLOPS, _MOST_BYTES = 64, 1.5e12, 6e8
COLUMNS = {"kind": "kind", "case": "B, Nq, Nkv, Sq, Skv, D", **contest.BESIDE_CUDNN}


def draw(rng: np.random.Generator, kind: str) -> Workload:
    def between(low: int, high: int) -> int:
        return int(np.exp(rng.uniform(np.log(low), np.log(high))))

    def pick(*choices: int) -> int:
        return int(rng.choice(choices))

    while True:
        heads_kv, group = pick(1, 2, 4, 8, 8, 12, 16, 32), pick(1, 1, 2, 4, 4, 7, 8, 16)
        keys = 2 * between(64, 20000)  # cuDNN's gradients refuse some odd lengths
        queries = {"decode": 1, "few queries": between(2, keys)}.get(kind, keys)
        head_dim = pick(64, 96, 128, 128, 128, 256)
        sizes = between(1, 65), heads_kv * group, heads_kv, queries, keys, head_dim
        causal = queries == keys and rng.random() < 0.7
        left = between(64, min(keys, 4096)) if causal and rng.random() < 0.25 else None
        name = (
            ", ".join(map(str, sizes)) + " causal" * causal + (f", window {left}" if left else "")
        )
        workload = uniform(name, sizes, causal=causal, left=left, grad=kind == "training")
        small = workload.flops < _MOST_FLOPS and workload.bytes < _MOST_BYTES
        if small and workload.heads_q <= _MOST_HEADS:
            return workload


def summary(rows: list[Row], kind: str) -> str:
    ratios = [row["ratio"] for row in rows if row["kind"] == kind and row.get("ratio")]
    return (
        f"- {kind}: geometric mean {statistics.geometric_mean(ratios):.2f}, "
        f"from {min(ratios):.2f} to {max(ratios):.2f}"
    )


def main() -> int:
    rng, kinds = np.random.default_rng(_SEED), [k for k in KINDS for _ in range(_OF_EACH_KIND)]
    rows, limits = contest.run([draw(rng, kind) for kind in kinds], ["cuDNN"])
    rows = [{"kind": kind, **row} for kind, row in zip(kinds, rows, strict=True)]
    method = f"{contest.METHOD} The shapes are drawn at random, and all are bfloat16."
    notes = ["Training is forward + backward.", "\n".join(summary(rows, kind) for kind in KINDS)]
    return contest.finish(NAME, TITLE, rows, COLUMNS, limits, method=method, notes=notes)
