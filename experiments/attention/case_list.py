"""Does our GPU kernel pass every case of a list, such as one made from Huawei's own tests?"""

import sys
from pathlib import Path

from experiments import agreement, tables
from lab.intake.case_lists import read_case_list

NAME = "case_list_agreement"
TITLE = "Attention: agreement on a list of Ascend cases"
COMMAND = f"python -m experiments.{NAME} LIST.jsonl"


def main() -> int:
    parser = agreement.parser(NAME, __doc__, "pallas-gpu")
    parser.add_argument(
        "path",
        nargs="?",
        type=Path,
        default=agreement.path_from("OPLAB_CASE_LIST"),
        help="a list that `oplab add` reads (default: $OPLAB_CASE_LIST)",
    )
    arguments = parser.parse_args()
    if arguments.path is None:
        tables.not_run(NAME, TITLE, "no case list was given", COMMAND)
        return tables.NOT_RUN
    try:
        recipes = [recipe.sharpened() for recipe in read_case_list(arguments.path)]
    except ValueError as error:
        parser.error(str(error))
    return agreement.publish(
        NAME,
        TITLE,
        agreement.compare(recipes, arguments.backends, arguments.timeout),
        f"The {len(recipes)} cases take their names and parameters from a list that is not part of "
        "this project. Their values are [sharp](../docs/verdicts.md#sharp-values).",
        COMMAND,
    )


if __name__ == "__main__":
    sys.exit(main())
