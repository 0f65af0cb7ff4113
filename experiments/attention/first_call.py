"""How long does the first call take, when nothing else is compiling?"""

import time

import jax

from experiments import tables
from experiments.attention import contenders, workloads
from experiments.bench import on_jax
from experiments.bench.worker import lock

NAME, TITLE = "attention_first_call", "Attention's first call on a Hopper GPU"
CASES = ("causal-4k", "causal-4k, forward + backward", "decode-b64, pages of 16", "ragged")


@lock("gpu")
def main() -> None:
    rows = []
    for workload in (w for w in workloads.STANDARD if w.name in CASES):
        entry = contenders.ours(workload, jax.block_until_ready(on_jax.arrays(workload.inputs())))
        start = time.perf_counter()
        jax.block_until_ready(jax.jit(entry.call)(*entry.arguments))
        rows.append({"case": workload.name, "first_call_s": time.perf_counter() - start})
    tables.write(
        NAME,
        TITLE,
        rows,
        {"case": "case", "first_call_s": "first call s"},
        device=jax.devices()[0].device_kind,
        method="Measured: wall time to trace, compile and run once, in this order in one process, "
        "with no compilation cache. The last two cases also compile a plan for traced lengths.",
    )
