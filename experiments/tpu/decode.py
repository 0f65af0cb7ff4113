"""What share of each chip's HBM bandwidth does a paged decode reach, beside JAX's own kernel?"""

import functools

import jax
import numpy as np
from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

import pallas_fa
from experiments import probing
from experiments.tables import Row
from lab import cycles, output
from lab.cycles import chips

BATCH, KEYS, PAGE, HEADS, KV_HEADS, DIM = 32, 4096, 64, 32, 8, 128
PAGES = BATCH * KEYS // PAGE
CACHE_BYTES = BATCH * KEYS * KV_HEADS * DIM * 2 * 2
THEIR_BLOCK = {"num_kv_pages_per_block": 512 // PAGE, "num_queries_per_block": 8}
COLUMNS = {
    "chip": "chip",
    "ours": "ours, µs",
    "ours_percent": "% of peak bandwidth",
    "bound": "bound by",
    "jax": "ragged_paged_attention, µs",
    "jax_percent": "% of peak bandwidth",
    "ceiling_percent": "the model's ceiling, %",
}
METHOD = f"""\
One query token for each of {BATCH} sequences of {KEYS} keys, in shuffled pages of {PAGE}; \
{HEADS} query and {KV_HEADS} KV heads of {DIM}, in bfloat16. Whole calls are **estimated** by \
[`oplab cycles`](../docs/tpu/cycles.md), and v5e's are unchecked. The bandwidth counts the cache's \
bytes once. The ceiling is the share of the peak that the model gives to any DMA.

JAX's `ragged_paged_attention` has blocks of 512 keys and 8 queries, which we did not tune, and \
its own interleaved cache."""


def ours(q: jax.Array, k: jax.Array, v: jax.Array, table: jax.Array, lengths: jax.Array) -> object:
    return pallas_fa.flash_attention(
        q, k, v, layout_kv="PA_ND", block_table=table, seqused_kv=lengths, backend="tpu"
    )


def compare(chip: chips.Chip) -> Row:
    table = np.random.default_rng(0).permutation(PAGES).astype(np.int32).reshape(BATCH, -1)
    lengths, cache = np.full(BATCH, KEYS, np.int32), f"bf16[{PAGES},{PAGE},{KV_HEADS},{DIM}]"
    own = f"bf16[{BATCH},1,{HEADS},{DIM}]", cache, cache, table, lengths
    theirs = f"bf16[{BATCH},{HEADS},{DIM}]", f"bf16[{PAGES},{PAGE},{2 * KV_HEADS},{DIM}]", lengths
    batch = np.arange(BATCH + 1, dtype=np.int32), np.array([BATCH], np.int32)
    bundled = functools.partial(ragged_paged_attention, **THEIR_BLOCK)
    estimates = {
        "ours": cycles.estimate(ours, *own, chip=chip.name),
        "jax": cycles.estimate(bundled, *theirs, table, *batch, chip=chip.name),
    }
    at_peak = CACHE_BYTES / chip.hbm_gb_per_s / 1000
    least = CACHE_BYTES / 1024 * chip.link("hbm", "vmem").cycles_per_kib / chip.megahertz
    row: Row = {"chip": chip.name, "bound": estimates["ours"].bound}
    for name, each in estimates.items():
        row[name] = round(each.microseconds) if each.microseconds else each.reason
        row[f"{name}_percent"] = each.microseconds and round(100 * at_peak / each.microseconds)
        row[f"{name}_notes"] = each.notes
    return row | {"ceiling_percent": round(100 * at_peak / least)}


def main() -> None:
    rows = [compare(chip) for chip in output.track("compiling", list(chips.TABLE.values()))]
    title, everywhere = "Paged decode on TPUs, in estimated time", ", ".join(cycles.CHIPS)
    probing.write("tpu_decode_speed", title, rows, COLUMNS, method=METHOD, chips=everywhere)
