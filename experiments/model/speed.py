"""How fast is a whole Qwen3.5-MoE on our kernels, beside JAX without them and transformers?"""

import collections
import contextlib
import dataclasses
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from examples.qwen import checkpoint
from examples.qwen.checkpoint import Config
from experiments import tables
from experiments.bench.worker import Failed, Worker, lock
from experiments.model.job import COMPARED, PERIOD, RUNS, STEPS, Job, Measured, Shape
from experiments.tables import Row
from lab import output, runner_process

NAME, TITLE = "model_speed", "A whole Qwen3.5-MoE on a Hopper GPU"
CONTENDERS = {"ours": "ours", "jax": "JAX without us", "transformers": "transformers"}
INFERENCE = {
    "prefill, 8192 tokens": Shape(1, 0, 8192),
    "decode, batch 1": Shape(1, 2048, 1),
    "decode, batch 64": Shape(64, 2048, 1),
}
TRAINING = {"training step, 8192 tokens": Shape(1, 0, 8192)}
TOLERANCE = 0.1  # of the logits' norm: rounding flips some of the routers' choices
_TURN_S = 60
_OTHERS_BYTES = 8e9  # on the card before the turns start, with our own idle processes
COLUMNS = {"case": "case", "layers": "layers"}
COLUMNS |= {f"{key}_ms": f"{name} ms" for key, name in CONTENDERS.items()}
COLUMNS |= {"ratio": "best peer ÷ ours", "spread": "spread", "difference": "difference"}
METHOD = f"""Measured in one run: wall time of a step of `examples/qwen` at Qwen3.5-35B-A3B's \
widths, in bfloat16, the median of {RUNS} runs. All contenders have the same random weights and \
tokens, and the card to themselves in turn. The whole model has 40 layers. A prefill gives its \
last token's logits. A decode run is {STEPS} steps back to back, each with its argmax, after \
2048 cached tokens. A training step is the loss over the whole vocabulary, its gradients and \
plain SGD, with no checkpointing. A row has a ratio only if both peers ran. `spread` is \
the largest (max − min) ÷ median of ours and the \
best peer. `difference` is a peer's largest from our first {COMPARED} logits or our loss, as a \
share of the norm; transformers' decodes start from another cache, and are left out.

**JAX without us** is the same model file, with our five calls replaced by \
`experiments/model/without_us.py`: cuDNN's attention on a contiguous cache, tokamax's \
`ragged_dot` with tuned tiles (for one token, XLA's faster gather and sum), `lax.top_k`, and a \
chunked delta rule in XLA. Unlike ours it takes no ragged batch, pages or pool. Both JAX \
programs run as CUDA graphs, with XLA's autotuning. **transformers** runs eagerly with `sdpa`, \
`grouped_mm` experts, fla's delta rule and fused SGD. causal-conv1d has no wheel, so fla's \
convolution stands in for it, except in a decode."""


def make_job(contender: str, config: Config, rows: dict[str, Shape], trains: bool) -> Job:
    """Layers add little to the embedding, so tokens stay apart and reach all the experts."""
    recipes, starts = {}, np.random.default_rng(2)
    for name, shape in checkpoint.shapes(config).items():
        scale = 1 if "embed_tokens" in name else 0.1 if len(shape) == 1 else shape[-1] ** -0.5
        scale /= 8 if any(x in name for x in ("out_proj", "o_proj", "down_proj")) else 1
        shift = 1 if "linear_attn.norm" in name else -3 if "A_log" in name else 0
        recipes[name] = int(starts.integers(PERIOD)), float(scale), float(shift)
    return Job(contender, dataclasses.asdict(config), "bfloat16", trains, rows, recipes)


def _jax_worker(allocator: str) -> Worker:
    memory = {"PREALLOCATE": "false", "ALLOCATOR": allocator, "MEM_FRACTION": "0.95"}
    variables = os.environ | {f"XLA_PYTHON_CLIENT_{name}": x for name, x in memory.items()}
    return Worker(sys.executable, "experiments.model.on_jax", variables)


def _torch_worker() -> Worker:
    settings = {"FLA_FLASH_QLA": "0", "PYTORCH_ALLOC_CONF": "expandable_segments:True"}
    variables = settings | runner_process.environment()
    return Worker(runner_process.find_python(), "experiments.model.on_transformers", variables)


def _prepare(job: Job, timer: Worker, folder: Path) -> dict[str, str]:
    """Returns the versions. Each of JAX's programs is compiled by a process of its own."""
    seconds = float(os.environ.get("OPLAB_COMPILE_S") or 3600)
    if job.contender == "transformers":
        return timer.ask(seconds, "load", job)
    files = {row: folder / f"{job.contender} {row}" for row in job.rows}

    def build(row: str) -> dict[str, str]:
        start = time.monotonic()
        with contextlib.closing(_jax_worker("platform")) as builder:
            versions = builder.ask(seconds, "build", job, row, files[row])
        output.note(f"{row}, {job.contender}: compiled in {time.monotonic() - start:.0f} s")
        return versions

    with ThreadPoolExecutor() as pool:
        versions = list(pool.map(build, job.rows))
    return versions[0] | timer.ask(seconds, "load", job, files)


def _used_bytes() -> float:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    try:
        return 2**20 * float(subprocess.check_output(query, text=True).split()[0])
    except OSError:
        return 0


@contextlib.contextmanager
def _whole_card() -> Iterator[None]:
    """Other tables' processes hold memory while they wait for their turns, so those go first."""
    end = time.monotonic() + float(os.environ.get("OPLAB_LIMIT_S") or 600)
    while True:
        with lock("gpu"):
            if _used_bytes() < _OTHERS_BYTES or time.monotonic() > end:
                yield
                return
        time.sleep(0.5)


def run(jobs: Sequence[Job]) -> tuple[dict[str, dict[str, Measured]], dict[str, str], list[str]]:
    """Each row's measurements by contender, the versions, and what failed."""
    measured, failures = collections.defaultdict[str, Measured](dict), []
    versions: dict[str, str] = {}
    with contextlib.ExitStack() as stack:
        folder, timers = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for job in jobs:
            timer = _torch_worker() if job.contender == "transformers" else _jax_worker("bfc")
            timers.append(stack.enter_context(contextlib.closing(timer)))
        with lock("gpu", shared=True), ThreadPoolExecutor(len(jobs)) as pool:
            prepared = [pool.submit(_prepare, *x, folder) for x in zip(jobs, timers, strict=True)]
        with _whole_card():
            for job, timer, ready in zip(jobs, timers, prepared, strict=True):
                for row in job.rows:
                    try:
                        versions |= ready.result()
                        found = measured[row][job.contender] = timer.ask(_TURN_S, "measure", row)
                        peak = (found["peak_bytes"] or 0) / 1e9
                        output.note(f"{row}, {job.contender}: {found['ms']} ms, {peak:.0f} GB")
                    except Failed as error:
                        failures.append(f"{row}, {CONTENDERS[job.contender]}: not run: {error}")
                        output.note(failures[-1])
                timer.close()
    return measured, versions, failures


def summary(case: str, job: Job, measured: dict[str, Measured]) -> Row:
    ms = {name: statistics.median(x["ms"]) for name, x in measured.items()}
    peers = [name for name in ms if name != "ours"]
    best = min(peers, key=ms.__getitem__) if len(ms) == len(CONTENDERS) else None
    ours = np.array(measured["ours"]["result"])
    alike = [x for x in peers if x != "transformers" or not job.rows[case].cached]
    gaps = [np.linalg.norm(ours - measured[x]["result"]) / np.linalg.norm(ours) for x in alike]
    if not all(gap <= TOLERANCE for gap in gaps):
        tables.not_run(NAME, f"{case}: ours differs from {' and '.join(alike)} by {gaps}")
    return {
        "case": case,
        "layers": len(job.config["layer_types"]),
        **{f"{name}_ms": ms.get(name) for name in CONTENDERS},
        "ratio": best and ms[best] / ms["ours"],
        "spread": max(float(np.ptp(measured[x]["ms"])) / ms[x] for x in ("ours", best or "ours")),
        "difference": float(max(gaps)) if gaps else None,
        "profile_ms": {
            x: measured[x]["profile"] for x in CONTENDERS if "profile" in measured.get(x, ())
        },
    }


def profile(rows: Sequence[Row]) -> str:
    def cell(row: Row, op: str) -> str:
        return "; ".join(f"{x.get(op, 0):.2f}" for x in row["profile_ms"].values())

    ours = [collections.Counter(row["profile_ms"]["ours"]) for row in rows]
    ops = sum(ours, collections.Counter[str]()).most_common()
    table = [{"op": op, **{row["case"]: cell(row, op) for row in rows}} for op, _ in ops]
    return (
        "## By op\n\nA step's device time in ms, from JAX's profiler: ours; JAX without us. An op "
        f"that XLA fused into another counts there. Without us, the delta rule's matmuls "
        f"count as dense ones.\n\n{output.markdown_table(table)}"
    )


def main(argv: Sequence[str]) -> int:
    parser, depths = tables.parser(NAME), range(4, 41, 4)
    parser.add_argument("--layers", type=int, choices=depths, default=40, metavar="N")
    parser.add_argument("--training-layers", type=int, choices=depths, default=12, metavar="N")
    args = parser.parse_args(argv)
    tables.require(NAME)
    parts = (TRAINING, args.training_layers), (INFERENCE, args.layers)
    jobs = [  # the largest last, when the others have left the card
        make_job(contender, Config(Config.layer_types[:depth]), rows, rows is TRAINING)
        for rows, depth in parts
        for contender in reversed(CONTENDERS)
    ]
    return write(jobs, argv)


def write(jobs: Sequence[Job], flags: Sequence[str]) -> int:
    measured, versions, failures = run(jobs)
    ours = {row: job for job in reversed(jobs) if job.contender == "ours" for row in job.rows}
    rows = [summary(x, job, measured[x]) for x, job in ours.items() if "ours" in measured[x]]
    if not rows:
        tables.not_run(NAME, "; ".join(failures))
    notes = [*map(output.markdown, failures), profile(rows)]
    if not failures:
        mean = statistics.geometric_mean(row["ratio"] for row in rows)
        notes.insert(0, f"The ratios' geometric mean is {mean:.2f}.")
    about = {"device": versions.pop("device"), "method": METHOD}
    tables.write(NAME, TITLE, rows, COLUMNS, **about, versions=versions, flags=flags, notes=notes)
    return int(bool(failures))
