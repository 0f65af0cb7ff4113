"""How fast is DeepSeek-V3's grouped router on a Hopper GPU, beside XLA and FlashInfer?"""

import contextlib
import functools
import os
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_fa
from experiments import tables, timing
from experiments.tables import Row
from lab import check_route, output

NAME, TITLE = "router_grouped", "The grouped router's speed on a Hopper GPU"
EXPERTS, TOKENS = 256, (1, 16, 128, 1024, 4096, 16384)
OPTIONS: dict[str, Any] = {"k": 8, "n_groups": 8, "top_groups": 4, "route_scale": 2.5}
_CHECKED_ROWS = 1024
COLUMNS = {
    "tokens": "tokens",
    "gpu_us": "ours µs",
    "xla_us": "our xla backend µs",
    "flashinfer_us": "FlashInfer µs",
    "ratio": "best peer ÷ ours",
}


def measure(tokens: int, pytorch: timing.PeerProcess | None) -> Row:
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(tokens, EXPERTS)).astype(jnp.bfloat16)
    # FlashInfer takes the bias in the logits' dtype.
    bias = (0.1 * rng.normal(size=EXPERTS)).astype(jnp.bfloat16).astype(np.float32)
    arrays, timers, results = {"logits": jnp.asarray(logits), "bias": jnp.asarray(bias)}, {}, {}
    for backend in "gpu", "xla":
        call = jax.jit(functools.partial(pallas_fa.route, backend=backend, **OPTIONS))
        timers[backend] = timing.jax_timer(call, *arrays.values())
        results[backend] = call(*arrays.values())
        first_rows = [np.asarray(x)[:_CHECKED_ROWS] for x in results[backend]]
        check_route(first_rows, logits[:_CHECKED_ROWS], bias, **OPTIONS)
    if pytorch:
        timers["flashinfer"], theirs = pytorch.prepare("", "flashinfer_router", OPTIONS, arrays)
        # Its sigmoid is a fast approximation, so near ties may fall the other way.
        if (same := np.mean(np.sort(theirs[1]) == np.sort(results["gpu"][1]))) < 0.99:
            raise RuntimeError(f"FlashInfer chose only {same:.1%} of our experts")
    us = {f"{who}_us": statistics.median(times) for who, times in timing.alternate(timers).items()}
    ours, *peers = us.values()
    return {"tokens": tokens, **us, "ratio": min(peers) / ours}


def main(argv: list[str]) -> None:
    parser = tables.parser(NAME)
    parser.add_argument("--flashinfer", action="store_true", help="it compiles for a minute or two")
    wanted = parser.parse_args(argv).flashinfer
    tables.require(NAME)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    with timing.start_pytorch() if wanted else contextlib.nullcontext() as pytorch:
        rows = [measure(tokens, pytorch) for tokens in TOKENS]
    tables.write(
        NAME,
        TITLE,
        rows,
        {key: title for key, title in COLUMNS.items() if key in rows[0]},
        device=jax.devices()[0].device_kind,
        versions={"flashinfer": output.version("flashinfer-python")} if wanted else {},
        flags=["--flashinfer"] * wanted,
        method=f"{timing.METHOD} Logits are bfloat16, with {EXPERTS} experts, 4 of 8 groups and "
        f"k = 8. Our first {_CHECKED_ROWS} rows agree with the reference.",
    )
