"""How fast is `top_k` on a Hopper GPU, beside `jax.lax.top_k` and `torch.topk`?"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax

import pallas_fa
from experiments.bench import contest, report
from experiments.bench.case import Case, Contender, Entry, Inputs, Normal

NAME, TITLE = "topk_speed", "top_k's speed on a Hopper GPU"


class Shape(NamedTuple):
    rows: int
    width: int
    k: int
    dtype: str = "float32"
    peer_sorts: bool = True

    def inputs(self) -> Inputs:
        return {"x": Normal((self.rows, self.width), self.dtype)}


SHAPES = [
    Shape(8, 128, 8),
    Shape(4096, 256, 8),
    Shape(65536, 128, 8, "bfloat16"),
    Shape(4096, 1024, 32),
    Shape(4096, 1024, 256),
    Shape(1, 131072, 50),
    Shape(64, 131072, 50),
    Shape(256, 151936, 50, "bfloat16"),
    Shape(1, 50257, 256),
    Shape(4096, 8192, 512),
    Shape(4096, 32768, 2048),
    Shape(4096, 131072, 2048),
]


def _top_k(backend: str, shape: Shape, arrays: dict[str, jax.Array]) -> Entry:
    return Entry(lambda x: pallas_fa.top_k(x, shape.k, backend=backend), [arrays["x"]])


CONTENDERS = {
    "ours": Contender(functools.partial(_top_k, "gpu")),
    "lax.top_k": Contender(functools.partial(_top_k, "xla")),
    "torch.topk": Contender("experiments.topk.torch_peers:top_k"),
}


def main(argv: Sequence[str]) -> int:
    cases = [Case(", ".join(map(str, s[:4])), s, s.inputs, CONTENDERS, tolerance=0) for s in SHAPES]
    outcomes, device = contest.run(report.choose(NAME, cases, argv))
    rows = [report.row(outcome) for outcome in outcomes]
    return report.finish(
        NAME,
        TITLE,
        rows,
        {"case": "rows, width, k, dtype", **report.times(rows, list(CONTENDERS)[1:])},
        keep_table=bool(argv),
        notes=["The values must equal both peers', and the indices XLA's. All three sort."],
        device=device,
        versions=report.versions(outcomes),
        method=report.METHOD,
    )
