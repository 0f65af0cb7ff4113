"""Does `oplab capture` store every attention and router call of a model, and do they agree?"""

import json
import subprocess
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from experiments import agreement, tables
from lab import backends, devices, runner_process, sweep
from lab.compare.coverage import percent
from lab.compare.rows import Row, compare_case
from npu_runner.core import coverage, skipped
from npu_runner.store import Store

NAME = "model_capture"
FAMILIES = {
    "deepseek_v3": "DeepSeek-V3",
    "qwen3_moe": "Qwen3-MoE",
    "gpt_oss": "gpt-oss",
    "gemma3_text": "Gemma 3",
    "qwen3_next": "Qwen3-Next",
    "t5": "T5",
    "bloom": "Bloom",
    "bert": "BERT",
    "whisper": "Whisper",
    "qwen3_5_text": "Qwen3.5",
    "kimi_linear": "Kimi Linear",
    "deepseek_v32": "DeepSeek-V3.2",
    "deepseek_v4": "DeepSeek-V4",
    "glm_moe_dsa": "GLM-5",
    "llama": "Llama",
    "gemma2": "Gemma 2",
    "mixtral": "Mixtral",
    "olmoe": "OLMoE",
    "glm4_moe": "GLM-4-MoE",
    "granitemoe": "Granite MoE",
    "llama4_text": "Llama 4",
    "falcon": "Falcon",
    "mpt": "MPT",
    "gpt2": "GPT-2",
    "gptj": "GPT-J",
    "vit": "ViT",
    "bart": "BART",
}
DTYPES = ("bfloat16", "float32")
OWN = "recorded-cpu"
METHOD = (
    "Measured. Each model is a tiny random-weight checkpoint of its family, built by "
    "`experiments/tiny_models.py` and captured with `--max-tokens 24 --decode 2` (BERT and "
    "ViT have no decode step). The attention, router and moe calls are counted apart from the "
    "recorder, by forward hooks on the model's own modules in plain passes. `same modules` says "
    "that the stored cases name exactly those modules, as often. The verdicts are against the "
    "float64 reference, with the worst error over the allowance in brackets; above 1 fails."
)


def in_runner(module: str, *arguments: str | Path) -> None:
    """Runs a module of this package in the runner's Python, on the CPU."""
    subprocess.run(
        [runner_process.find_python(), "-m", f"experiments.{module}", *arguments],
        cwd=Path(__file__).parents[2],
        env=runner_process.environment() | {"CUDA_VISIBLE_DEVICES": ""},
        check=True,
    )


def counts(folder: Path, family: str, dtype: str) -> Row:
    """The calls that the model made, beside those that its capture holds."""
    made = json.loads((folder / family / "calls.json").read_text())
    store = Store(folder / family / dtype)
    cases = map(store.read_case, store.case_names())
    stored = [(x.op.removeprefix("latent_"), x.source["module"]) for x in cases]
    (modules,) = coverage.read(store).values()
    held = sum(flops for module in modules for flops in module.cases.values())
    return {
        **{f"{kind} calls": len(paths) for kind, paths in made.items()},
        "stored": len(stored),
        "skipped": sum(call.count for call in skipped.read(store)),
        "FLOPs in cases": percent(held / sum(module.flops for module in modules)),
        "fails --strict at": ", ".join(dict.fromkeys(x.type for x in modules if x.unchecked)),
        "same modules": Counter(stored) == Counter((k, x) for k in made for x in made[k]),
    }


def _tally(rows: Sequence[Row]) -> str:
    words = Counter(row["verdict"] for row in rows).most_common()
    worst = max(row["ratio"] or 0 for row in rows)
    return f"{', '.join(f'{count} {word}' for word, count in words)} ({worst:.2g})"


def main(argv: list[str]) -> int:
    arguments = agreement.parser(NAME, "xla,torch-cpu").parse_args(argv)
    named = backends.split([arguments.backends]) or []
    table, remarks, failed = [], [], False
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        # In one store, so that each backend starts once.
        store, names = Store(folder / "all"), {}
        store.root.mkdir()
        for dtype in DTYPES:
            in_runner("tiny_models", folder, dtype, *FAMILIES)
            for family, title in FAMILIES.items():
                table.append({"model": title, "dtype": dtype, **counts(folder, family, dtype)})
                own = Store(folder / family / dtype)
                names[title, dtype] = [
                    own.case_dir(name).rename(store.case_dir(f"{name}-{dtype}")).name
                    for name in own.case_names()
                ]
        sweep.run(store, store.case_names(), named, sweep.Settings(0, 0, arguments.timeout))
        for line in table:
            rows = [x for n in names[line["model"], line["dtype"]] for x in compare_case(store, n)]
            for backend in (OWN, *map(backends.stored_name, named)):
                heading = "the model's own output" if backend == OWN else backend
                line[heading] = _tally([row for row in rows if row["backend"] == backend])
            wrong = [row for row in rows if not row["ok"]]
            remarks += [f"{x['case']}, {x['backend']}: {x['reason']}" for x in wrong[:1]]
            failed |= not line["same modules"] or any(row["backend"] != OWN for row in wrong)
        versions = store.read_case(store.case_names()[0]).source["versions"]
    notes = ["The first run of each line that does not pass:", *tables.bullets(remarks)]
    tables.write(
        NAME,
        "Whole models: calls made, stored and skipped",
        table,
        device=devices.cpu_name(),
        method=METHOD,
        versions=versions,
        flags=argv,
        notes=notes if remarks else [],
    )
    return int(failed)
