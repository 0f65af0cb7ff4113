"""How fast is our attention on a Hopper GPU, beside cuDNN, tokamax and JAX's own kernels?"""

import statistics

from experiments import tables
from experiments.attention import contenders, contest, workloads
from experiments.tables import Row
from lab import output

NAME, TITLE = "attention_speed", "Attention's speed on a Hopper GPU"
COLUMNS = {
    "case": "case",
    "ours_us": "ours µs",
    **{f"{peer}_us": f"{peer} µs" for peer in contenders.PEERS},
    "ratio": "best peer ÷ ours",
    **contest.RATES,
    "percent_of_limit": "% of limit",
    **contest.COSTS,
}


def findings(rows: list[Row], limits: Row) -> list[str]:
    by_name = {row["case"]: row for row in rows}
    prefill = [by_name[workload.name]["ratio"] for workload in workloads.PREFILL]
    lines = [
        f"The nine prefill cases: geometric mean {statistics.geometric_mean(prefill):.3f}, "
        f"lowest {min(prefill):.3f}."
    ]
    for contiguous, paged in zip(workloads.DECODE[1:], workloads.PAGED, strict=True):
        share = by_name[paged.name]["ours_us"] / by_name[contiguous.name]["cuDNN_us"]
        lines.append(f"{paged.name}: {share:.3f} of cuDNN's time on a contiguous cache.")
    share = by_name["ragged"]["tflops"] / by_name["causal-4k"]["tflops"]
    lines.append(f"ragged: {100 * share:.1f}% of our TFLOP/s on causal-4k.")
    together, *apart = (row["ours_us"] for row in rows if row["case"].startswith("serving"))
    lines.append(f"serving: {together / sum(apart):.3f} of the time of its two parts run apart.")
    return [
        "\n".join(f"- {line}" for line in lines),
        f"![Best peer's time ÷ ours]({NAME}.svg)",
        f"The limits, from the same run: a bfloat16 matmul of 8192³ at {limits['tflops']:.0f} "
        f"TFLOP/s, and a sum over 1 GiB at {limits['tb_per_s']:.2f} TB/s. A row shows its share of "
        "the nearer one. TFLOP/s counts visible pairs only. The first call includes tracing and "
        "compiling, while the other cases compile beside it. Peak memory is XLA's count of the "
        "inputs, outputs and scratch. cuDNN and tokamax run the ragged batch padded, with its "
        "lengths. No peer runs a paged prefill. The shapes are in "
        "[workloads.py](../experiments/attention/workloads.py).",
    ]


def plot(rows: list[Row], device: str) -> None:
    from matplotlib.figure import Figure

    rated = [row for row in reversed(rows) if row["ratio"]]
    figure = Figure(figsize=(8, 0.3 * len(rated) + 1), layout="constrained")
    axes = figure.subplots()
    ratios = [row["ratio"] for row in rated]
    colours = ["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios]
    bars = axes.barh([row["case"] for row in rated], [r - 1 for r in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlim(min(*ratios, 1) - 0.1, max(ratios) + 0.1)
    axes.set_xlabel(f"best peer's time ÷ ours, measured on an {device}")
    figure.savefig(tables.results_folder() / f"{NAME}.svg")


def main() -> None:
    tables.require_gpu(NAME, TITLE)
    rows, limits = contest.run(workloads.STANDARD, list(contenders.PEERS))
    tables.write(
        NAME,
        TITLE,
        rows,
        COLUMNS,
        device=limits["device"],
        versions={"tokamax": output.version("tokamax")},
        method=contest.METHOD,
        notes=findings(rows, limits),
    )
    plot(rows, limits["device"])


if __name__ == "__main__":
    main()
