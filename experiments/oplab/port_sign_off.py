"""Do honest ports of whole models pass, and is each planted bug blamed on its own module?"""

import json
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from experiments import tables
from experiments.oplab.model_capture import in_runner
from lab import devices, output
from lab.compare.rows import Row, compare_case
from npu_runner.store import Store

NAME = "port_sign_off"
FAMILIES = {
    "qwen3_5_moe": "Qwen3.5-MoE, with its vision tower",
    "deepseek_v32": "DeepSeek-V3.2",
    "deepseek_v4": "DeepSeek-V4",
    "glm_moe_dsa": "GLM-5",
    "kimi_linear": "Kimi Linear",
    "gpt_oss": "gpt-oss",
    "gemma4_text": "Gemma 4",
    "nemotron_h": "Nemotron-H",
}
HONEST = ("bfloat16-eager", "bfloat16-fused", "float16-eager", "float16-fused")
OUTCOMES = CAUGHT, MARKED, MISBLAMED, MISSED = ("caught", "marked", "misblamed", "missed")
METHOD = (
    "Measured. Each model is a tiny random-weight one of its family, built by "
    "`experiments/planted_ports.py`, with two golden runs in float32 on 40 tokens: one with two "
    "decode steps, and one with a loss and the backward pass. An honest port is the model cast to "
    "that dtype. A fused one has `sdpa`, if transformers has that for the family, and grouped "
    "experts. Its cell counts the modules' calls by verdict, with the worst error over the "
    "allowance in brackets; above 1 fails. `at parent` are calls that it lacks, such as one "
    "expert's activation. `blind` passes hardly depend on something, such as a state that random "
    "weights forget at once. "
    "Each bug is planted in a bfloat16 port, in a module drawn at random from "
    "those that can have it. `caught`: that module fails, and no other. `marked`: nothing fails, "
    "and the module's pass is blind. `misblamed`: another module fails. `missed`: none of these."
)


def outcome(rows: list[Row], module: str) -> str:
    if failing := {row["module"] for row in rows if not row["ok"]}:
        return CAUGHT if failing == {module} else MISBLAMED
    return MARKED if any(row["blind_to"] for row in rows if row["module"] == module) else MISSED


def _tally(rows: list[Row]) -> str:
    words = Counter("blind" if row["blind_to"] else row["verdict"] for row in rows).most_common()
    counts = ", ".join(f"{n} {word.replace('skipped', 'at parent')}" for word, n in words)
    return f"{counts} ({max(row['ratio'] or 0 for row in rows):.2g})"


def main(argv: list[str]) -> int:
    parser = tables.parser(NAME)
    parser.add_argument("--seed", default="7", help="of the weights, the tokens and the modules")
    parser.add_argument("--families", default=",".join(FAMILIES), help="or those of model_capture")
    arguments = parser.parse_args(argv)
    families, table, remarks = arguments.families.split(","), [], []
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as temporary:
        in_runner("planted_ports", temporary, arguments.seed, *families)
        for family in families:
            stores = {name: Store(Path(temporary, family, name)) for name in ("decode", "backward")}
            rows = defaultdict(list)
            for store in stores.values():
                for row in (x for case in store.case_names() for x in compare_case(store, case)):
                    rows[row["backend"]].append(row)
            title, found = FAMILIES.get(family, family), Counter[str]()
            for bug in json.loads(Path(temporary, family, "bugs.json").read_text()):
                word = outcome(rows[bug["name"]], bug["module"])
                found[word] += 1
                kinds[bug["kind"]][word] += 1
                own = (row for row in rows[bug["name"]] if row["module"] == bug["module"])
                blind = ", ".join(dict.fromkeys(x for row in own for x in row["blind_to"]))
                text = f"{word}: {title}, {bug['module']}: {bug['kind']}"
                remarks += [text + f" (blind to {blind})" * bool(blind)] * (word != CAUGHT)
            alarms = [row for name in HONEST for row in rows[name] if not row["ok"]]
            remarks += [f"false alarm: {title}, {x['module']}: {x['reason']}" for x in alarms]
            tallies = {name.replace("-", ", "): _tally(rows[name]) for name in HONEST}
            counts = {"false alarms": len(alarms), "bugs": found.total()}
            table.append({"model": title, **tallies, **counts, **{x: found[x] for x in OUTCOMES}})
    by_kind = [{"bug": kind, **{x: n[x] for x in OUTCOMES}} for kind, n in kinds.items()]
    notes = ["By kind of bug:", output.markdown_table(by_kind, None)]
    tables.write(
        NAME,
        "Signing off ports: honest ones, and planted bugs",
        table,
        device=devices.cpu_name(),
        method=METHOD,
        versions={"torch": rows[HONEST[0]][0]["versions"]["torch"]},
        flags=argv,
        notes=notes + ["All that was not caught:", *tables.bullets(remarks)] * bool(remarks),
    )
    return int(any(line["false alarms"] or line[MISBLAMED] or line[MISSED] for line in table))
