"""Does `examples/llama.py` agree with transformers on real weights, and is a wrong one found?"""

import contextlib
import dataclasses
import functools
import hashlib
import io
import json
import multiprocessing
import os
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp

import lab
from examples import generate, llama
from experiments import tables
from lab import cli, devices, output
from lab.compare.coverage import Coverage, percent
from lab.compare.rows import Row, compare_case
from npu_runner.core import coverage
from npu_runner.signoff.cases import Golden
from npu_runner.store import Store

NAME = "llama_sign_off"
DECODE_STEPS = 2
WEIGHTS_SHA256 = "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c"
# Each port's dtype, and the factor on its rotary base
PORTS = {
    "bfloat16": (jnp.bfloat16, 1.0),
    "float32": (jnp.float32, 1.0),
    "bfloat16, rotary base 10,000": (jnp.bfloat16, 0.1),
    "float32, rotary base 110,000": (jnp.float32, 1.1),
    "bfloat16, rotary base 110,000": (jnp.bfloat16, 1.1),
}


def cpu_seconds() -> float:
    """Of this process, and of its children that have ended."""
    return sum(os.times()[:4])


def oplab(*arguments: object) -> float:
    """Runs a command, and returns its CPU seconds."""
    start = cpu_seconds()
    with contextlib.redirect_stdout(io.StringIO()):
        if status := cli.main(list(map(str, arguments))):
            tables.not_run(NAME, f"oplab {arguments[0]} gave the exit status {status}")
    return cpu_seconds() - start


def summary(store: Store, port: str) -> Row:
    rows = [row for name in store.case_names() for row in compare_case(store, name, [port])]
    rows.sort(key=lambda row: row["order"])
    wrong = [row for row in rows if not row["ok"]]
    classes = Counter(store.read_case(row["case"]).source["class"] for row in wrong)
    free = next(row["free"] for row in rows if row["free"])
    (modules,) = coverage.read(store).values()
    return {
        "verdict": "mismatch" if wrong else "pass",
        "blind passes": sum(bool(row["blind_to"]) for row in rows),
        "calls judged": sum(row["verdict"] != "skipped" for row in rows),
        "FLOPs covered": percent(Coverage(modules, rows).share()),
        "worst error/allowed": max(row["ratio"] or 0 for row in rows),
        "first departs at": wrong[0]["module"] if wrong else None,
        "departing calls": ", ".join(f"{count} of {name}" for name, count in classes.items()),
        "top-1": percent(free["port"]["top1"]),
        "KL": free["port"]["kl"],
        "top-1 of transformers": free["golden"] and percent(free["golden"]["top1"]),
        "KL of transformers": free["golden"] and free["golden"]["kl"],
    }


def replayed(root: Path, checkpoint: Path, tokens: int, title: str) -> tuple[Row, float, str]:
    """A port's row, the CPU seconds of its replay, and its device."""
    (dtype, factor), name = PORTS[title], f"port{list(PORTS).index(title)}"
    config, weights = llama.load(checkpoint, dtype)
    config = dataclasses.replace(config, rope_theta=factor * config.rope_theta)
    start = cpu_seconds()
    lab.replay(root, llama.port(config, weights, tokens), name)
    took, row = cpu_seconds() - start, {"port": title, **summary(Store(root), name)}
    output.note(json.dumps(row))
    return row, took, jax.devices()[0].device_kind


def main(argv: list[str]) -> int:
    parser = tables.parser(NAME)
    parser.add_argument("--tokens", type=int, default=128, help="of the built-in passage")
    parser.add_argument("--model", default=generate.MODEL, help="or a folder with a copy of it")
    arguments = parser.parse_args(argv)
    tables.require(NAME)
    tokens, checkpoint, seconds = arguments.tokens, generate.find_checkpoint(arguments.model), {}
    digest = hashlib.sha256((checkpoint / "model.safetensors").read_bytes()).hexdigest()
    whose = f"the weights of {generate.MODEL}" if digest == WEIGHTS_SHA256 else "unknown weights"
    with tempfile.TemporaryDirectory() as folder:
        store, flags = Store(Path(folder, "store")), [f"--decode={DECODE_STEPS}", "--golden"]
        flags += [f"--max-tokens={tokens}", "--device=cpu"]
        seconds["the golden run"] = oplab("capture", checkpoint, "--store", store.root, *flags)
        # On a GPU, compiling takes most of the time, so the ports run side by side.
        workers = 1 if devices.absent("cuda") else len(PORTS)
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            done = pool.map(functools.partial(replayed, store.root, checkpoint, tokens), PORTS)
            table, took, kinds = zip(*done, strict=True)
        seconds["the first replay"] = took[0]
        versions = Golden(store).cases[-1].source.get("versions")
    times = ", ".join(f"{step} {took:.0f} s" for step, took in seconds.items())
    is_cpu = kinds[0] == "cpu"
    tables.write(
        NAME,
        "Signing off the JAX Llama against transformers",
        table,
        device=devices.cpu_name() if is_cpu else kinds[0],
        method=(
            f"Measured, with {whose} and a rotary base of 100,000. The "
            f"golden run is transformers' on the CPU, on {tokens} tokens of the built-in passage, "
            f"of which the last {DECODE_STEPS} are decode steps. The port runs on the device, "
            "under `jit` and `lax.scan` with a paged cache. "
            "Top-1 agreement and KL divergence are of the prefill's logits when "
            "the port runs freely, beside those of transformers in the same dtype. "
            + ("On a CPU" if is_cpu else "In float32")
            + " its attention is the `xla` backend, so no GPU kernel is judged there."
        ),
        versions=versions,
        flags=[f"--tokens={tokens}"] * (tokens != parser.get_default("tokens")),
        notes=[f"CPU time, over all cores: {times}."],
    )
    expected = ["pass" if factor == 1 else "mismatch" for _, factor in PORTS.values()]
    return int([row["verdict"] for row in table] != expected)
