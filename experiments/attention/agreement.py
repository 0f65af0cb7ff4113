"""Do the attention backends agree, on the standard cases and on a real model's activations?"""

import sys
from pathlib import Path

from experiments import agreement
from lab import cases
from lab.cases import standard

NAME = "attention_agreement"


def _captured(path: Path) -> list[cases.Recipe]:
    store, names = cases.locate(path)
    return [
        cases.from_tensors(case.name, case.op, store.read_inputs(case), case.params, case.source)
        for case in map(store.read_case, names)
    ]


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
        status |= agreement.publish(
            "captured_agreement",
            "Attention: agreement on a real model's activations",
            [row for row in rows if row["case"] not in standard.ATTENTION],
            "Each case is the q, k and v that one layer saw, stored by "
            f"`oplab capture`. The first has `{_described(captured[0])}`.",
            f"python -m experiments.{NAME} --captured STORE",
        )
    return status


if __name__ == "__main__":
    sys.exit(main())
