"""On random shapes, is every planted fault caught or declared, and no honest kernel accused?"""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import ml_dtypes
import numpy as np

from experiments import tables
from experiments.faults import attention_kernel, honest_kernels, router_kernel
from lab import cases, devices, expected, output
from lab.compare.judging import judge
from lab.ops import OPS
from lab.ops.values import Distribution, Random
from lab.verdicts.findings import Tensors
from lab.verdicts.verdict import Verdict

NAME = "fault_coverage"
CASES = 200
KERNELS: dict[str, Any] = {"attention": attention_kernel, "router": router_kernel}
VALUES = ("default", "normal", "sharp")
OUTCOMES = ("caught", "blind", "missed")

_KEYS, _EDGES = "key-block last-key", "mask-edge window-edge"
# A pass counts as blind only if it names one of these standard faults.
DECLARED_BY = {
    **dict.fromkeys(("last_key_lost", "last_block_lost", "floor_tiles"), _KEYS),
    **dict.fromkeys(("block_lost", "no_table"), "key-block"),
    **dict.fromkeys(("no_lengths", "no_boundaries"), f"{_KEYS} padded-tail"),
    **dict.fromkeys(("no_causal", "strict_causal"), "mask-edge"),
    **dict.fromkeys(("no_window", "short_window", "swapped_window"), "window-edge"),
    **dict.fromkeys(("top_left", "padded_diagonal", "open_window"), _EDGES),
    # With one KV head these only give a query another row's position, sink, bias and mask.
    **dict.fromkeys(("reshape_layout", "swapped_axes"), f"{_EDGES} sinks bias mask"),
    **dict.fromkeys(("unit_scale", "exp2_scale", "odd_scale", "near_scale"), "scale"),
    **dict.fromkeys(("no_sinks", "sink_per_split", "sinkless_lse"), "sinks"),
    **dict.fromkeys(("no_score_bias", "no_bias", "early_bias", "biased_weights"), "bias"),
    **dict.fromkeys(("no_groups", "group_max"), "groups"),
    **{"no_mask": "mask", "no_softcap": "softcap", "unmasked_tail": "padded-tail"},
    **{"tiled_heads": "head-pairing", "routed_sum": "shared-experts", "raw_gates": "renormalize"},
    **{
        "page_start_lost": "page-edge",
        "no_rescale": "rescale",
        "softmax": "scoring",
        "by_index": "order",
    },
    # In `blind_to_16_bit`
    **{"half_sums": "sums", "half_scores": "scores", "half_ranking": "scores"},
}
# These compute the right thing less precisely, which on some inputs costs little more than honest
# rounding does.
IMPRECISE = ("half_sums", "half_scores", "half_lse", "half_ranking", "noise")
NEAR_HONEST = 2.0  # times the rms error of the worst honest kernel
# Their output is wrong only on inputs of a special kind, such as exact ties.
CONDITIONAL = ("last_tie", "small_weights_lost")


def random_case(seed: int) -> cases.Recipe:
    """With the command line's default values. Every fourth case is the router's."""
    random = np.random.default_rng([seed, 13])

    def pick(*choices: Any) -> Any:
        return choices[random.integers(len(choices))]

    if seed % 4 == 3:
        experts, scoring = pick(16, 32, 64, 160, 256), pick("sigmoid", "sigmoid", "softmax")
        n_groups, top_groups = pick((1, 1), (4, 2), (8, 4), (4, 3))
        return cases.router(
            "random",
            pick(1, 2, 8, 40),
            experts,
            int(random.integers(1, 9)),
            n_shared=pick(0, 1, 2) * (scoring == "sigmoid"),
            dtype=pick("float16", "bfloat16", "float32"),
            bias=pick(True, True, False),
            seed=seed,
            **{"scoring": scoring, "renormalize": pick(True, True, False)},
            **{"n_groups": n_groups, "top_groups": top_groups},
            **{"route_scale": pick(1.0, 2.5), "global_scale": pick(1.0, 2.0)},
        )
    batch, kv_heads, layout = pick(1, 1, 2, 3), pick(1, 2), pick("BSND", "BNSD", "TND")
    most_q, most_kv = pick((1, 300), (1, 4000), (8, 1500), (100, 100), (100, 300), (100, 300))
    q_len, kv_len = (random.integers(1, x + 1, pick(1, batch)).tolist() for x in (most_q, most_kv))
    padded = layout != "TND"
    return cases.attention(
        "random",
        *(batch, kv_heads * pick(1, 2), kv_heads, q_len, kv_len, pick(32, 64, 72, 128)),
        layout=layout,
        layout_kv=pick(layout, layout, "PA_BBND", "PA_BNBD"),
        block_size=pick(16, 64),
        dtype=pick("float16", "bfloat16"),
        values=cases.ExampleUniform(-10, 10),
        causal=pick(False, True),
        window=pick(None, None, (int(random.integers(1, 200)), pick(None, 0, 5))),
        sinks=pick(None, None, True),
        softcap=pick(None, None, None, None, 30.0, 50.0),
        scale=pick(None, None, 0.3),
        dense_mask=pick(None, None, None, 0.5) if padded else None,
        bias=pick(None, None, None, "NQK", "BK") if padded else None,
        return_lse=pick(False, True),
        seed=seed,
    )


def _redrawn(recipe: cases.Recipe, values: Distribution, **changes: Any) -> cases.Recipe:
    inputs = {name: recipe.tensors[name] for name in OPS[recipe.op].inputs}
    redrawn = {name: Random(x.shape, x.dtype, values) for name, x in inputs.items()}
    redrawn = {name: dataclasses.replace(x, **changes) for name, x in redrawn.items()}
    return dataclasses.replace(recipe, tensors=recipe.tensors | redrawn)


class Trial:
    """A case with its values drawn, to run kernels on."""

    def __init__(self, recipe: cases.Recipe) -> None:
        self.recipe, self.inputs = recipe, recipe.inputs()

    @functools.cached_property
    def expected(self) -> Tensors:
        return expected.compute(self.recipe, self.inputs)

    def run(self, bug: str = "", kernel: Any = None) -> Tensors:
        op, arguments = self.recipe.op, cases.keywords(self.recipe, self.inputs)
        kernel = kernel or (
            attention_kernel.attention if op == "attention" else router_kernel.route
        )
        results = kernel(**arguments, bug=bug)
        if op == "router":
            return dict(zip(OPS[op].outputs, results, strict=False))
        return results if arguments["return_lse"] else {"out": results["out"]}

    def judge(self, outputs: Tensors) -> Verdict:
        return judge(self.recipe, self.inputs, outputs, self.expected, "exact")

    def rms_error(self, outputs: Tensors) -> float:
        """Of attention's `out`, with each row in units of its allowance."""
        errors = outputs["out"].astype(np.float64) - self.expected["out"]
        allowance = self.expected["allowance.out"][..., None]
        return float(np.sqrt(np.mean((errors / np.where(allowance, allowance, np.inf)) ** 2)))


def outcome(bug: str, verdict: Verdict) -> str:
    if not verdict.passed:
        return "caught"
    names = {x for part in bug.split("__") for x in DECLARED_BY.get(part, "").split()}
    return "blind" if names & {*verdict.blind_to, *verdict.blind_to_16_bit} else "missed"


def _is_under_an_ulp(size: float, out: np.ndarray) -> bool:
    """Of the largest element."""
    largest = max(float(np.abs(out).max()), size)
    return size < 2 ** np.floor(np.log2(largest)) * float(ml_dtypes.finfo(out.dtype).eps)


def _differ(a: Tensors, b: Tensors, rtol: float = 0.0) -> bool:
    return any(
        a[name].shape != b[name].shape
        or not np.allclose(np.float64(a[name]), np.float64(b[name]), rtol, rtol / 100, True)
        for name in a
    )


def _bugs_that_apply(recipe: cases.Recipe) -> Iterator[str]:
    """Those that change the result for these shapes and options, on many float32 normal values."""
    changes: dict[str, Any] = {"dtype": np.dtype(np.float32)}
    if recipe.op == "router":
        changes["shape"] = (64, recipe.tensors["logits"].shape[1])
    probe = Trial(_redrawn(recipe, cases.Normal(), **changes))
    right = probe.run()
    for bug in KERNELS[recipe.op].BUGS:
        try:
            if bug in (*IMPRECISE, *CONDITIONAL) or _differ(probe.run(bug), right, 1e-4):
                yield bug
        except (ValueError, IndexError, KeyError, ZeroDivisionError):
            continue  # the bug cannot be planted in a call of this layout


@dataclasses.dataclass
class Tally:
    # (fault, values, outcome) -> the seeds of its cases
    faults: dict[tuple[str, str, str], list[int]]
    honest: dict[str, list[Verdict]]
    sharp_but_blind: dict[int, list[str]]
    near_honest: collections.Counter[tuple[str, str]]  # (fault, values) -> such blind passes

    def count(self, bugs: Iterable[str], values: str, result: str) -> int:
        return sum(len(self.faults.get((bug, values, result), ())) for bug in bugs)


def tally(seeds: Iterable[int]) -> Tally:
    found = Tally(
        collections.defaultdict(list), collections.defaultdict(list), {}, collections.Counter()
    )
    for seed in seeds:
        recipe = random_case(seed)
        bugs = list(_bugs_that_apply(recipe))
        drawn = recipe, _redrawn(recipe, cases.Normal()), recipe.sharpened()
        for values, trial in zip(VALUES, map(Trial, drawn), strict=True):
            right = trial.run()
            verdict = trial.judge(right)
            found.honest[f"{recipe.op} without its faults"].append(verdict)
            if values == "sharp" and verdict.blind_to:
                found.sharp_but_blind[seed] = verdict.blind_to
            honest = [right]
            for name, kernel in honest_kernels.KERNELS.items() if recipe.op == "attention" else ():
                honest.append(trial.run(kernel=kernel))
                found.honest[name].append(trial.judge(honest[-1]))
            for bug in bugs:
                outputs = trial.run(bug)
                if bug in (*IMPRECISE, *CONDITIONAL) and not _differ(outputs, right):
                    continue
                result = outcome(bug, trial.judge(outputs))
                if bug == "noise" and _is_under_an_ulp(attention_kernel.NOISE, right["out"]):
                    result = f"left out, {'caught' if result == 'caught' else 'passed'}"
                found.faults[bug, values, result].append(seed)
                if bug in IMPRECISE and result == "blind" and recipe.op == "attention":
                    most = NEAR_HONEST * max(map(trial.rms_error, honest))
                    found.near_honest[bug, values] += trial.rms_error(outputs) <= most
    return found


def _rows(found: Tally) -> list[tables.Row]:
    return [
        {"fault": bug}
        | {f"{values}: {x}": found.count([bug], values, x) for values in VALUES for x in OUTCOMES}
        for kernel in KERNELS.values()
        for bug in kernel.BUGS
    ]


def _lost_precision(found: Tally) -> list[str]:
    caught, passed = (
        sum(found.count(["noise"], values, f"left out, {x}") for values in VALUES)
        for x in ("caught", "passed")
    )
    rows = [
        {"fault": bug, "values": values, "blind": blind, "near honest": near}
        for (bug, values), near in sorted(found.near_honest.items())
        if (blind := found.count([bug], values, "blind"))
    ]
    return [
        "## Lost precision",
        "The `half_` faults keep sums (after each tile of 32 keys), scores, the LSE or the "
        "router's ranking in 16 bits. They count where that changes a bit of an output, and are "
        "`blind` where the pass names them in `blind_to_16_bit`. Of those passes, `near honest` "
        f"counts the ones whose rms error in `out` is at most {NEAR_HONEST:g} times that of the "
        "worst honest kernel on the same case. The others have a larger rms error, but no element "
        "beyond what honest rounding could cause.",
        output.markdown_table(rows),
        f"`noise` adds {attention_kernel.NOISE} × normal to `out`. It is left out where that is "
        f"under one ulp of the largest element of `out`, whatever the verdict: {caught + passed} "
        f"runs, of which {caught} were caught and {passed} passed with no mark. Just above that it "
        "may still lie within the allowance. No mark names such an error, so the pass is `missed`.",
    ]


def main() -> int:
    found = tally(output.track("cases", range(CASES)))
    rows = _rows(found)
    total = {key: sum(row[key] for row in rows) for key in rows[0] if key != "fault"}
    honest: list[tables.Row] = [
        {"kernel": name, "runs": len(verdicts), "false alarms": sum(not x.passed for x in verdicts)}
        | {"largest error/allowed": max(max(x.ratios.values()) for x in verdicts)}
        for name, verdicts in found.honest.items()
    ]
    alarms = sum(row["false alarms"] for row in honest)
    imprecise = found.count(IMPRECISE, "sharp", "blind")
    missed = sum(total[f"{values}: missed"] for values in VALUES)
    faint = found.count(["noise"], "default", "missed")
    counts = " ".join(
        f"With {values} values, {', '.join(f'{total[f"{values}: {x}"]} {x}' for x in OUTCOMES)}."
        for values in VALUES
    )
    tables.write(
        NAME,
        "Planted faults on random shapes",
        rows,
        device=devices.cpu_name(),
        versions={"numpy": np.__version__},
        method=f"Measured, on {CASES} random cases. {counts} Honest kernels gave {alarms} false "
        f"alarms. {len(found.sharp_but_blind)} of the sharp cases are blind to a standard fault."
        f" Of the {total['sharp: blind']} blind passes with sharp values, {imprecise} only "
        f"[lose precision](#lost-precision). Of the {missed} misses, {faint} are faint `noise`."
        "\n\nShapes, layouts, masks, options and dtypes are drawn without regard to any fault; "
        "half of the attention cases return no LSE, and every fourth case is the router's. "
        "`default` values are those of `oplab attention` (uniform within ±10) and `oplab router`. "
        "A fault runs on every case whose result it changes for float32 normal values. `last_tie` "
        "and `small_weights_lost` need special values, and count where they change an output. "
        "`blind` is a pass that names that kind of fault (`DECLARED_BY` in "
        "`experiments/faults/coverage.py`); any other pass is `missed`.",
        notes=[
            *_lost_precision(found),
            "## Honest kernels",
            "Each ran on every case of its op, with all three kinds of values.",
            output.markdown_table(honest),
        ],
    )
    output.print_rows(honest)
    return int(bool(alarms or missed > faint or total["sharp: blind"] > imprecise))
