"""Does our GPU kernel pass a list of cases in Ascend's terms, in every layout and mask mode?"""

import itertools
import json
import tempfile
from pathlib import Path

from experiments import agreement, tables
from lab.intake.case_lists import read_case_list

NAME = "case_list_agreement"
TITLE = "Attention: agreement on a list of cases in Ascend's terms"


def own_list() -> list[tables.Row]:
    masks = {"full": {}, "causal": {"mask_mode": 3}}
    masks["window"] = {"mask_mode": 4, "win_left": 200, "win_right": 0}
    ragged = {"cu_seqlens_q": [0, 1, 130, 400], "cu_seqlens_kv": [0, 700, 829, 1500]}
    paged = {"seqused_kv": [1000, 77]}
    layouts: list[tuple[str, str, list[int], list[int], tables.Row]] = [
        ("BSND", "BSND", [2, 333, 8, 64], [2, 1100, 2, 64], {}),
        ("BNSD", "BNSD", [1, 4, 640, 256], [1, 4, 640, 256], {}),
        ("TND", "TND", [400, 6, 128], [1500, 2, 128], ragged),
        ("BSND", "PA_BBND", [2, 1, 16, 128], [16, 128, 2, 128], paged),
        ("BNSD", "PA_BNBD", [2, 8, 40, 128], [80, 1, 16, 128], paged),
    ]
    return [
        {"name": f"{layout_kv}-{mask}-{dtype}", "dtype": dtype, "return_softmax_lse": True}
        | {"layout_q": layout_q, "layout_kv": layout_kv, "q_shape": q, "k_shape": kv, "v_shape": kv}
        | lengths
        | masks[mask]
        for (layout_q, layout_kv, q, kv, lengths), mask, dtype in itertools.product(
            layouts, masks, ("float16", "bfloat16")
        )
    ]


def main(argv: list[str]) -> int:
    parser = agreement.parser(NAME, "pallas-gpu")
    parser.add_argument("path", nargs="?", type=Path, help="your own list, as `oplab add` reads it")
    arguments = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        own = Path(folder, "cases.jsonl")
        own.write_text("\n".join(map(json.dumps, own_list())))
        try:
            recipes = [recipe.sharpened() for recipe in read_case_list(arguments.path or own)]
        except ValueError as error:
            parser.error(str(error))
    origin = "a list that is not part of this project" if arguments.path else "this script"
    return agreement.publish(
        NAME,
        TITLE,
        agreement.compare(recipes, arguments.backends, arguments.timeout),
        f"The {len(recipes)} cases come from {origin}. Their values are "
        "[sharp](../docs/check/verdicts.md#sharp-values).",
        [Path(x).name if Path(x) == arguments.path else x for x in argv],
    )
