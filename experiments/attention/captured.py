"""Do the attention backends agree on a real model's activations?"""

import tempfile
from pathlib import Path

from experiments import agreement, tables
from lab import cases, cli
from lab.compare.rows import Row, compare_case

NAME = "captured_agreement"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(argv: list[str]) -> int:
    parser = agreement.parser(NAME, "pallas-gpu,cudnn,torch-cuda,xla")
    parser.add_argument("--model", default=MODEL, help="for oplab capture (default: %(default)s)")
    arguments = parser.parse_args(argv)
    tables.require(NAME)
    with tempfile.TemporaryDirectory() as folder:
        if status := cli.main(["capture", arguments.model, "--store", folder]):
            return status
        store, names = cases.locate(Path(folder))
        recipes = [
            cases.from_tensors(
                case.name, case.op, store.read_inputs(case), case.params, case.source
            )
            for case in map(store.read_case, names)
        ]
        own: list[Row] = []
        for name in names:
            recorded = [run for run in store.run_names(name) if run.startswith("recorded-")]
            own += compare_case(store, name, recorded)
        rows = agreement.compare(recipes, arguments.backends, arguments.timeout)
    q, k = (recipes[0].tensors[name] for name in "qk")
    return agreement.publish(
        NAME,
        "Attention: agreement on a real model's activations",
        sorted([*rows, *own], key=lambda row: row["case"]),
        "Each case is the q, k and v that one layer saw, stored by `oplab capture`. The first has "
        f"{q.dtype} q {q.shape} and k {k.shape}. The model ran on {own[0]['device']}; "
        f"`{own[0]['backend']}` is its own output.",
        argv,
    )
