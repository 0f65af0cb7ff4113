"""How fast is `top_k` on a Hopper GPU, beside `jax.lax.top_k` and `torch.topk`?"""

import functools
import os
import statistics

import jax
import jax.numpy as jnp
import numpy as np

import pallas_fa
from experiments import tables, timing
from experiments.tables import Row

NAME, TITLE = "topk_speed", "top_k's speed on a Hopper GPU"
CASES = [  # rows, width, k, dtype
    (8, 128, 8, "float32"),
    (4096, 256, 8, "float32"),
    (65536, 128, 8, "bfloat16"),
    (4096, 1024, 32, "float32"),
    (4096, 1024, 256, "float32"),
    (1, 131072, 50, "float32"),
    (64, 131072, 50, "float32"),
    (256, 151936, 50, "bfloat16"),
    (1, 50257, 256, "float32"),
    (4096, 8192, 512, "float32"),
    (4096, 32768, 2048, "float32"),
    (4096, 131072, 2048, "float32"),
]
COLUMNS = {
    "case": "rows, width, k, dtype",
    "ours_us": "ours µs",
    "xla_us": "lax.top_k µs",
    "torch_us": "torch.topk µs",
    "ratio": "best peer ÷ ours",
}


def measure(pytorch: timing.PeerProcess, rows: int, width: int, k: int, dtype: str) -> Row:
    name = f"{rows}, {width}, {k}, {dtype}"
    x = jnp.asarray(np.random.default_rng(0).standard_normal((rows, width), np.float32), dtype)
    ours, xla = (
        jax.jit(functools.partial(pallas_fa.top_k, k=k, backend=backend))
        for backend in ("gpu", "xla")
    )
    timers = {"ours": timing.jax_timer(ours, x), "xla": timing.jax_timer(xla, x)}
    timers["torch"], (values, _) = pytorch.prepare(name, "top_k", {"k": k}, {"x": x})
    for mine, theirs in zip((*ours(x), ours(x)[0]), (*xla(x), values), strict=True):
        np.testing.assert_array_equal(mine, theirs, err_msg=name)
    us = {f"{who}_us": statistics.median(times) for who, times in timing.alternate(timers).items()}
    return {"case": name, **us, "ratio": min(us["xla_us"], us["torch_us"]) / us["ours_us"]}


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU
    with timing.start_pytorch() as pytorch:
        rows = [measure(pytorch, *case) for case in CASES]
    tables.write(
        NAME,
        TITLE,
        rows,
        COLUMNS,
        device=jax.devices()[0].device_kind,
        versions=pytorch.versions,
        method=f"{timing.METHOD} Our values equal both peers', and our indices equal XLA's.",
    )
