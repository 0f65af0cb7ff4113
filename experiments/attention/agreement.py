"""Do the attention backends agree, on the standard cases and on a real model's activations?"""

import sys
from pathlib import Path

from experiments import agreement
from lab import cases
from lab.cases import standard
from lab.compare import Row, compare_case

NAME = "attention_agreement"


def _captured(path: Path) -> list[cases.Recipe]:
    store, names = cases.locate(path)
    return [
        cases.from_tensors(case.name, case.op, store.read_inputs(case), case.params, case.source)
        for case in map(store.read_case, names)
    ]


def _own_rows(path: Path) -> list[Row]:
    """The verdicts on the outputs that the model itself computed."""
    store, names = cases.locate(path)
    own = {name: [x for x in store.run_names(name) if x.startswith("recorded-")] for name in names}
    return [row for name in names if own[name] for row in compare_case(store, name, own[name])]


def _described(recipe: cases.Recipe) -> str:
    q, k = recipe.tensors["q"], recipe.tensors["k"]
    options = ", ".join(f"{key}={value}" for key, value in recipe.params.items())
    return f"{q.dtype} q {q.shape}, k {k.shape}, {options}"


def main() -> int:
    parser = agreement.parser(NAME, __doc__, "pallas-gpu,cudnn,torch-cuda,xla")
    parser.add_argument(
        "--captured",
        type=Path,
        default=agreement.path_from("OPLAB_CAPTURED"),
        metavar="STORE",
        help="from `oplab capture` (default: $OPLAB_CAPTURED); without it that table is kept",
    )
    arguments = parser.parse_args()
    captured = _captured(arguments.captured) if arguments.captured else []
    built_in = [standard.attention(name) for name in standard.ATTENTION]
    rows = agreement.compare([*built_in, *captured], arguments.backends, arguments.timeout)
    status = agreement.publish(
        NAME,
        "Attention: agreement on the standard cases",
        [row for row in rows if row["case"] in standard.ATTENTION],
        "The cases are in `lab/ops/attention/standard.py`, and their values are "
        "[sharp](../docs/verdicts.md#sharp-values); `default` is the call of Huawei's example.",
    )
    if captured:
        own = _own_rows(arguments.captured)
        rows = [row for row in [*rows, *own] if row["case"] not in standard.ATTENTION]
        ran = (
            f" The model ran on {own[0]['device']}; `{own[0]['backend']}` is its own output."
            if own
            else ""
        )
        status |= agreement.publish(
            "captured_agreement",
            "Attention: agreement on a real model's activations",
            sorted(rows, key=lambda row: row["case"]),
            "Each case is the q, k and v that one layer saw, stored by "
            f"`oplab capture`. The first has `{_described(captured[0])}`.{ran}",
            f"python -m experiments.{NAME} --captured STORE",
        )
    return status


if __name__ == "__main__":
    sys.exit(main())
