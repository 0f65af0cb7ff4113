"""Do attention's time and memory follow its work, at odd lengths and at ten times the size?"""

from experiments.attention import contest
from experiments.attention.workloads import uniform

NAME, TITLE = "attention_scaling", "Attention at odd lengths and at ten times the size"
LENGTHS = (333, 777, 1000, 1025, 1500, 2049, 3001, 4097, 6000, 9999)
_TOKENS = 16384  # in a batch, so that every length fills the GPU
SWEEP = [
    uniform(f"causal {batch} × {length}", (batch, 16, 16, length, length, 128), causal=True)
    for length in LENGTHS
    for batch in [round(_TOKENS / length)]
]
PAIRS = [
    [uniform(f"{name} {size}", shape(size), **options) for size in (small, 10 * small)]
    for name, small, shape, options in (
        ("causal, length", 3000, lambda n: (1, 16, 16, n, n, 128), {"causal": True}),
        ("training, length", 2000, lambda n: (2, 16, 4, n, n, 128), {"causal": True, "grad": True}),
        ("decode, cache", 5001, lambda n: (7, 32, 8, 1, n, 128), {}),
    )
]
COLUMNS = {"case": "case", **contest.BESIDE_CUDNN, **contest.COSTS}


def main() -> int:
    rows, limits = contest.run([*SWEEP, *(w for pair in PAIRS for w in pair)], ["cuDNN"])
    by_name = {row["case"]: row for row in rows}
    growth = [
        f"- {small.name} → {large.name.split()[-1]}: work × {large.flops / small.flops:.1f}, "
        + ", ".join(
            f"{what} × {by_name[large.name][key] / by_name[small.name][key]:.1f}"
            for what, key in (("time", "ours_us"), ("memory", "peak_mib"))
        )
        for small, large in PAIRS
        if "error" not in by_name[small.name] | by_name[large.name]
    ]
    method = f"{contest.METHOD} All cases are bfloat16 with a head dim of 128."
    notes = ["\n".join(growth)]
    return contest.finish(NAME, TITLE, rows, COLUMNS, limits, method=method, notes=notes)
