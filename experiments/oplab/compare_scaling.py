"""How do the time and memory of `oplab compare` grow with the number of stored cases?"""

import os
import subprocess
import sys
import tempfile
import time

from experiments import tables
from lab import cases, devices, expected
from npu_runner.store import Run, Store, Timing

COUNTS = (100, 1000)
# A child's peak memory starts at its parent's, so a small process stands between.
_MEASURED = (
    "import resource, subprocess, sys\n"
    "subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)\n"
    "used = resource.getrusage(resource.RUSAGE_CHILDREN)\n"
    "print(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)"
)


def _add_case(store: Store, seed: int) -> None:
    """Two runs that hold the rounded reference. The reference itself is left to `compare`."""
    recipe = cases.attention(f"case{seed}", 1, 2, 1, 32, 64, 64, causal=True, seed=seed)
    case, exact = recipe.write(store), expected.compute(recipe, recipe.inputs())
    outputs = {name: exact[name].astype(dtype) for name, dtype in (("out", "f2"), ("lse", "f4"))}
    for backend in ("first", "second"):
        store.write_run(case, Run(backend, "ok", timing=Timing("wall", [1.0] * 15)), outputs)


def main() -> None:
    rows = []
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as folder:
            for seed in range(count):
                _add_case(Store(folder), seed)
            for reference in ("computed", "stored"):
                compare = [sys.executable, "-m", "lab", "compare", folder]
                load, start = os.getloadavg()[0], time.perf_counter()
                printed = subprocess.check_output([sys.executable, "-c", _MEASURED, *compare])
                cpu_s, peak = map(float, printed.split())
                figures = {"wall s": time.perf_counter() - start, "CPU s": cpu_s, "peak MiB": peak}
                rows.append({"cases": count, "reference": reference, **figures, "load": load})
    tables.write(
        "compare_scaling",
        "`oplab compare` on many small cases",
        rows,
        device=f"{devices.cpu_name()}, {devices.cpu_count()} cores",
        method="Measured, one command a row. A case is causal float16 attention with 2 heads, 32 "
        "queries, 64 keys and D = 64, and has two stored runs, which pass. The first comparison "
        "computes and stores each reference. `load` is the machine's load average at the start.",
    )
