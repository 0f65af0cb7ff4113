"""How fast is our attention on a Hopper GPU, beside FlashAttention-3, cuDNN and other peers?"""

import fnmatch
import statistics
from collections.abc import Sequence

from experiments import tables
from experiments.attention import contenders, contest, workloads
from experiments.attention.workloads import Workload
from experiments.bench import report
from experiments.bench.contest import SUSTAINED_S
from experiments.tables import Row
from lab import output

NAME, TITLE = "attention_speed", "Attention's speed on a Hopper GPU"
_DEFAULT_PEERS = [name for name in contenders.PEERS if name != "FlashInfer"]  # it takes minutes


def columns(rows: list[Row]) -> dict[str, str]:
    return {
        "case": "case",
        **report.times(rows, list(contenders.PEERS)),
        **contest.RATES,
        "percent_of_limit": "% of limit",
        **contest.COSTS,
    }


def findings(rows: list[Row]) -> list[str]:
    """What spans rows, as far as those rows were measured."""
    lines, row = [], {row["case"]: row for row in rows if "error" not in row}
    prefill = [row.get(workload.name, {}).get("ratio") or 0 for workload in workloads.PREFILL]
    if all(prefill):
        mean = statistics.geometric_mean(prefill)
        lines.append(
            f"The nine prefill cases: geometric mean {mean:.3f}, lowest {min(prefill):.3f}."
        )
    if long := [each for each in row.values() if "sustained_us" in each]:
        sustained = [each["sustained_us"] for each in long]
        ratios = [
            us[each["best_peer"]] / us["ours"] for us, each in zip(sustained, long, strict=True)
        ]
        lines.append(
            f"The {len(long)} long ones among them: geometric mean "
            f"{statistics.geometric_mean(each['ratio'] for each in long):.3f} in bursts, and "
            f"{statistics.geometric_mean(ratios):.3f} sustained."
        )
        for each, us in zip(long, sustained, strict=True):
            times = ", ".join(f"{name} {time:.0f} µs" for name, time in us.items())
            lines.append(f"{each['case']}, sustained: {times}.")
    for contiguous, paged in zip(workloads.DECODE[1:], workloads.PAGED, strict=True):
        if paged.name in row and (cudnn := row.get(contiguous.name, {}).get("cuDNN_us")):
            share = row[paged.name]["ours_us"] / cudnn
            lines.append(f"{paged.name}: {share:.3f} of cuDNN's time on a contiguous cache.")
    if {"ragged", "causal-4k"} <= row.keys():
        share = row["ragged"]["tflops"] / row["causal-4k"]["tflops"]
        lines.append(f"ragged: {100 * share:.1f}% of our TFLOP/s on causal-4k.")
    if len(serving := [row[name]["ours_us"] for name in row if name.startswith("serving")]) == 3:
        share = serving[0] / sum(serving[1:])
        lines.append(f"serving: {share:.3f} of the time of its two parts run apart.")
    return lines


def notes(limits: Row) -> list[str]:
    return [
        f"![Best peer's time ÷ ours]({NAME}.svg)",
        f"The limits, from the same run: a bfloat16 matmul of 8192³ at {limits['tflops']:.0f} "
        f"TFLOP/s, and a sum over 1 GiB at {limits['tb_per_s']:.2f} TB/s. A row shows its share of "
        "the nearer one. TFLOP/s counts visible pairs only. The compile time includes tracing, "
        "while the other cases compile beside it. Peak memory is XLA's count of the "
        f"inputs, outputs and scratch. A sustained time is wall time over {SUSTAINED_S} s "
        "of calls back to back, on a card that as many calls have heated. The shapes are in "
        "[workloads.py](../experiments/attention/workloads.py).",
        "FA3 is FlashAttention-3's forward-only PyTorch build. FA3 JAX has its gradients and "
        "windows, but is a CUDA 12 build with a slower forward pass. SDPA is PyTorch's "
        "memory-efficient kernel. FlashInfer's plan and FlexAttention's block mask "
        "are not timed. cuDNN and tokamax run the ragged batch padded, with its lengths. No peer "
        "is entered for a paged prefill. With dropout, or with no peer, ours was checked against "
        "our `xla` backend.",
    ]


def plot(rows: list[Row], device: str) -> None:
    from matplotlib.figure import Figure

    rated = [row for row in reversed(rows) if row.get("ratio")]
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


def select(patterns: Sequence[str]) -> list[Workload]:
    chosen: list[Workload] = []
    for pattern in patterns:
        named = [w for w in workloads.ALL if fnmatch.fnmatchcase(w.name, pattern)]
        if not (found := workloads.SETS.get(pattern, named)):
            raise ValueError(f"no case or set is called {pattern!r}; --list shows them")
        chosen += found
    return list(dict.fromkeys(chosen))


def main(argv: list[str]) -> int:
    parser = tables.parser(NAME)
    parser.add_argument(
        "cases",
        nargs="*",
        metavar="CASE",
        help=f"a name, a pattern such as 'bias*', or a set: {', '.join(workloads.SETS)}. "
        "With any, the rows are printed and the table in results/ is kept",
    )
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=[*contenders.PEERS, "all"],
        default=_DEFAULT_PEERS,
        help="by default all but FlashInfer, which compiles for minutes",
    )
    parser.add_argument("--list", action="store_true", help="show the cases and their peers")
    args = parser.parse_args(argv)
    peers = list(contenders.PEERS) if "all" in args.peers else args.peers
    try:
        chosen = select(args.cases or ["*"])
    except ValueError as error:
        parser.error(str(error))
    if args.list:
        for workload in chosen:
            entered = (name for name in peers if contenders.PEERS[name].enters(workload))
            output.say(f"{workload.name}: {', '.join(entered)}")
        return 0
    tables.require(NAME)
    rows, limits = contest.run(chosen, peers)
    about = {"flags": ["--peers", *args.peers] if peers != _DEFAULT_PEERS else []}
    about["notes"] = tables.bullets(findings(rows)) + ([] if args.cases else notes(limits))
    status = contest.finish(
        NAME, TITLE, rows, columns(rows), limits, keep_table=bool(args.cases), **about
    )
    if not args.cases:
        plot(rows, limits["device"])
    return status
