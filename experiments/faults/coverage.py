"""On random shapes, is every planted fault caught or declared, and no honest kernel accused?"""

import collections
import dataclasses
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from experiments import tables
from experiments.faults import attention_kernel, honest_kernels, router_kernel
from lab import cases, compare, devices, expected, output
from lab.cases.values import Distribution, Random
from lab.ops import OPS
from lab.ops.op import Tensors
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
    **dict.fromkeys(
        ("top_left", "no_causal", "strict_causal", "padded_diagonal"), f"{_EDGES} last-key"
    ),
    **dict.fromkeys(("no_window", "short_window", "open_window", "swapped_window"), _EDGES),
    **dict.fromkeys(("unit_scale", "exp2_scale", "odd_scale", "near_scale"), "scale"),
    **dict.fromkeys(("no_sinks", "sink_per_split", "sinkless_lse"), "sinks"),
    **dict.fromkeys(("no_score_bias", "no_bias", "early_bias", "biased_weights"), "bias"),
    **dict.fromkeys(("no_groups", "group_max"), "groups"),
    "reshape_layout": f"key-block {_EDGES}",  # with one KV head it only moves the queries
    **{"no_mask": "mask", "no_softcap": "softcap", "unmasked_tail": "padded-tail"},
    **{"tiled_heads": "head-pairing", "routed_sum": "shared-experts"},
    **{
        "page_start_lost": "page-edge",
        "no_rescale": "rescale key-block",
        "softmax": "scoring",
        "by_index": "order",
    },
}
# These compute the right thing less precisely, which on some inputs costs no more than honest
# rounding does. No value is then wrong, and a pass is the right verdict.
IMPRECISE = ("half_sums", "half_scores", "half_lse", "half_ranking", "noise")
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
        self._expected: Tensors | None = None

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
        self._expected = self._expected or expected.compute(self.recipe, self.inputs)
        return compare.judge(self.recipe, self.inputs, outputs, self._expected, ordered_ties=True)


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


def tally(seeds: Iterable[int]) -> Tally:
    found = Tally(collections.defaultdict(list), collections.defaultdict(list), {})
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
            for name, kernel in honest_kernels.KERNELS.items() if recipe.op == "attention" else ():
                found.honest[name].append(trial.judge(trial.run(kernel=kernel)))
            for bug in bugs:
                outputs = trial.run(bug)
                if bug in (*IMPRECISE, *CONDITIONAL) and not _differ(outputs, right):
                    continue
                verdict = trial.judge(outputs)
                names = {x for part in bug.split("__") for x in DECLARED_BY.get(part, "").split()}
                outcome = "blind" if names & set(verdict.blind_to) else "missed"
                found.faults[bug, values, outcome if verdict.passed else "caught"].append(seed)
    return found


def _rows(found: Tally, bugs: Iterable[str], outcomes: dict[str, str]) -> list[tables.Row]:
    return [
        {"fault": bug}
        | {
            f"{values}: {heading}": len(found.faults[bug, values, outcome])
            for values in VALUES
            for outcome, heading in outcomes.items()
        }
        for bug in bugs
    ]


def _counted(seeds: range) -> Iterator[int]:
    with output.Progress("cases", len(seeds)) as progress:
        for seed in seeds:
            yield seed
            progress.advance(f"seed {seed}")


def main() -> int:
    found = tally(_counted(range(CASES)))
    bugs = [bug for kernel in KERNELS.values() for bug in kernel.BUGS if bug not in IMPRECISE]
    rows = _rows(found, bugs, {outcome: outcome for outcome in OUTCOMES})
    total = {key: sum(row[key] for row in rows) for key in rows[0] if key != "fault"}
    honest: list[tables.Row] = [
        {"kernel": name, "runs": len(verdicts), "false alarms": sum(not x.passed for x in verdicts)}
        | {"largest error/allowed": max(max(x.ratios.values()) for x in verdicts)}
        for name, verdicts in found.honest.items()
    ]
    alarms = sum(row["false alarms"] for row in honest)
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
        " Faults that only lose precision are counted apart, below; some of those pass."
        "\n\nShapes, layouts, masks, options and dtypes are drawn without regard to any fault; "
        "half of the attention cases return no LSE, and every fourth case is the router's. "
        "`default` values are those of `oplab attention` (uniform within ±10) and `oplab router`. "
        "A fault runs on every case whose result it changes for float32 normal values. `last_tie` "
        "and `small_weights_lost` need special values, and count where they change an output. "
        "`blind` is a pass whose `blind_to` names that kind of fault (`DECLARED_BY` in "
        "`experiments/faults/coverage.py`); any other pass is `missed`.",
        notes=[
            "## Lost precision",
            "These keep sums, scores, the LSE or the router's ranking in 16 bits, or add noise of "
            "0.05 to `out`, and count where that changes a bit of an output. A pass means that "
            "every element is still within what honest rounding allows, as when a row has only a "
            "few tiles of keys. `blind_to` does not cover them.",
            output.markdown_table(
                _rows(found, IMPRECISE, {"caught": "caught", "missed": "passed"})
            ),
            "## Honest kernels",
            "Each ran on every case of its op, with all three kinds of values.",
            output.markdown_table(honest),
        ],
    )
    output.print_rows(honest)
    return int(bool(alarms or total["sharp: blind"] or any(total[f"{x}: missed"] for x in VALUES)))


if __name__ == "__main__":
    sys.exit(main())
