"""Do Ascend's ops agree with the reference, on the checklist and on the standard cases?"""

from experiments.ascend import checklist, running
from lab import cases
from lab.compare import display
from lab.ops.attention import standard
from lab.ops.router import standard as routing

NAME, TITLE = "ascend_agreement", "Ascend: agreement with the reference"
METHOD = (
    "Measured. Each case ran on the card and is judged against the float64 reference: "
    "`error/allowed` above 1 fails (see [the rules](../docs/check/verdicts.md)). "
    "[The checklist](../docs/ascend/card.md#checklist) says what each `check-` case settles."
)
_SHOWN = ("case", "verdict", "ratio", "ascend", "max_abs_error")
COLUMNS = {key: display.COLUMNS[key] for key in _SHOWN} | {"op_called": "op"}


def recipes() -> list[cases.Recipe]:
    return [
        *checklist.recipes(),
        *map(standard.attention, standard.ATTENTION),
        *(routing.router(*sizes) for sizes in routing.ROUTER),
    ]


def main(argv: list[str]) -> int:
    return running.main(argv, NAME, TITLE, METHOD, recipes, COLUMNS)
