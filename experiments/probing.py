"""What the probes that need the TPU compiler share."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from experiments import tables
from experiments.tables import Row
from lab import cycles, output

INPUTS = 4
COUNTS = {"bundles": "bundles", "xlu_ops": "XLU ops", "hlo_ops": "HLO ops", "dmas": "DMAs"}


def counts(row: cycles.Row) -> Row:
    """The cells that every probe has. A compile failure is a row too."""
    return {"cycles": row.cycles, "reason": row.reason} | {key: getattr(row, key) for key in COUNTS}


def write(
    name: str,
    title: str,
    rows: Sequence[output.Row],
    columns: output.Columns = None,
    *,
    method: str,
    notes: Sequence[str] = (),
    chips: str = "v4",
) -> None:
    device = f"none: compiled offline for TPU {chips}"
    versions = {"libtpu": output.version("libtpu")}
    tables.write(
        name, title, rows, columns, device=device, method=method, versions=versions, notes=notes
    )


def sorts_permutations(
    top_k: Callable[[jax.Array], Sequence[jax.Array]], rows: int, width: int, k: int
) -> bool:
    """Whether it agrees with a stable argsort on four inputs whose rows are random permutations."""
    compiled = jax.jit(top_k)
    for seed in range(INPUTS):
        ordered = np.tile(np.arange(width, dtype=np.float32) - width // 2, (rows, 1))
        x = np.random.default_rng(seed).permuted(ordered, axis=1)
        values, indices = compiled(x)
        expected = np.argsort(-x, axis=1, kind="stable")[:, :k]
        if not np.array_equal(indices, expected):
            return False
        if not np.array_equal(values, np.take_along_axis(x, expected, 1)):
            return False
    return True
