"""Does the DMA model predict the pipelines that were timed on a real v4?"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from experiments import probing
from experiments.tables import Row
from lab import cycles
from lab.cycles import chips

CREDIT = "ayaka14732 (pallas-tpu-tutorial, chapter02/02_dma_pipeline)"
SHAPE = "f32[32768,128]"
# (what is double-buffered, rows in a tile) -> cycles measured for one pass on one core.
PUBLISHED = {
    ("nothing", 512): 102958,
    ("input", 512): 67660,
    ("both", 512): 67425,
    ("both", 1024): 53147,
    ("both", 2048): 43872,
}
COLUMNS = {
    "buffered": "double-buffered",
    "rows": "rows in a tile",
    "published": "published cycles",
    "cycles": "estimated cycles",
    "error_percent": "error, %",
    "early_cycles": "estimated, next load started before the wait",
}
METHOD = f"""\
y = 2x + 1 over {SHAPE} in HBM, on one core, with hand-written copies. The **published** cycles \
were measured on a real v4 by {CREDIT}. Ours are **estimated**: `microseconds` times the clock. No \
v4 constant is fitted.

Our kernels follow the author's description, not the author's code. The description leaves open \
whether a tile's load starts after the wait for the tile before it, or before. We take it to start \
after, since only then do the second and third rows take the same time, as they were measured to. \
The last column shows the other order."""


def pipeline(x: jax.Array, buffered: str, rows: int, early: bool = False) -> jax.Array:
    tiles = len(x) // rows

    def kernel(x: jax.Ref, y: jax.Ref, a: jax.Ref, b: jax.Ref, done: jax.Ref) -> None:
        def copies(i: jax.Array | int):  # type: ignore[no-untyped-def]
            tile, slot = pl.ds(i * rows, rows), i % 2
            load = pltpu.make_async_copy(x.at[tile], a.at[slot], done.at[0, slot])
            return load, pltpu.make_async_copy(b.at[slot], y.at[tile], done.at[1, slot])

        if buffered != "nothing":
            copies(0)[0].start()

        @pl.loop(0, tiles)
        def _(i: jax.Array) -> None:
            (load, store), prefetch = copies(i), pl.when(i + 1 < tiles)
            if buffered == "nothing":
                load.start()
            elif early:
                prefetch(copies(i + 1)[0].start)
            load.wait()
            if buffered != "nothing" and not early:
                prefetch(copies(i + 1)[0].start)
            if buffered == "both":
                pl.when(i >= 2)(store.wait)  # for the earlier store from this slot
            b[i % 2] = 2 * a[i % 2] + 1
            store.start()
            if buffered != "both":
                store.wait()

        for i in (tiles - 2, tiles - 1) if buffered == "both" else ():
            copies(i)[1].wait()

    in_hbm, buffer = pl.BlockSpec(memory_space=pl.ANY), pltpu.VMEM((2, rows, 128), jnp.float32)
    scratch = buffer, buffer, pltpu.SemaphoreType.DMA((2, 2))
    return pl.pallas_call(kernel, x, in_specs=[in_hbm], out_specs=in_hbm, scratch_shapes=scratch)(x)


def estimate(buffered: str, rows: int, early: bool = False) -> int:
    program = functools.partial(pipeline, buffered=buffered, rows=rows, early=early)
    row = cycles.estimate(program, SHAPE)
    if row.microseconds is None:
        raise SystemExit(row.reason)
    return round(row.microseconds * chips.TABLE["v4"].megahertz)


def main() -> None:
    table: list[Row] = []
    for (buffered, rows), measured in PUBLISHED.items():
        found = estimate(buffered, rows)
        table.append(
            {"buffered": buffered, "rows": rows, "published": measured, "cycles": found}
            | {"error_percent": round(100 * (found / measured - 1), 1)}
            | {"early_cycles": estimate(buffered, rows, early=True)}
        )
    title = "DMA pipelines: estimated against measured TPU v4 cycles"
    probing.write("tpu_dma_probe", title, table, COLUMNS, method=METHOD)
