"""Whole attention calls that the tokamax authors timed on real chips, and their kernel."""

import csv
import dataclasses
import importlib
import importlib.util
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp

from lab import cycles
from lab.cycles import chips, dump
from lab.cycles.programs import Function

FILE = Path(__file__).parents[2] / "results" / "tpu_attention_published.csv"
CREDIT = "the tokamax authors (openxla/tokamax at 783ea95, Apache-2.0)"


@dataclasses.dataclass(frozen=True)
class Shape:
    """Of a bfloat16 call in BSND."""

    batch: int
    seq: int
    heads: int
    kv_heads: int
    head_dim: int
    head_dim_v: int
    causal: int

    def arguments(self) -> list[jax.ShapeDtypeStruct]:
        axes = [(self.heads, self.head_dim), (self.kv_heads, self.head_dim)]
        axes.append((self.kv_heads, self.head_dim_v))
        return [jax.ShapeDtypeStruct((self.batch, self.seq, *x), jnp.bfloat16) for x in axes]


SHAPE_COLUMNS = {
    "batch": "B",
    "seq": "S",
    "heads": "Nq",
    "kv_heads": "Nkv",
    "head_dim": "D",
    "head_dim_v": "Dv",
    "causal": "causal",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Measurement:
    chip: str
    shape: Shape
    config: dict[str, int]  # the kernel's tuned `Config`
    microseconds: int

    @property
    def name(self) -> str:
        return "-".join(map(str, [self.chip, *dataclasses.astuple(self.shape)]))

    def tokamax(self, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        """With its `Config` given, tokamax does not consult its own autotuning data."""
        for module in ("xprof", "tensorboardX"):  # it imports them, but not for attention
            if module not in sys.modules and importlib.util.find_spec(module) is None:
                sys.modules[module] = sys.modules[f"{module}.cli.tools"] = mock.MagicMock()
        kernels = importlib.import_module("tokamax._src.ops.attention.pallas_mosaic_tpu")
        importlib.import_module("absl.flags").FLAGS.mark_as_parsed()
        op = kernels.PallasMosaicTpuFlashAttention
        with mock.patch.object(op, "supported_on", return_value=True):  # it asks the local device
            return op(config=kernels.Config(**self.config))(
                q, k, v, is_causal=bool(self.shape.causal)
            )


def compiled(function: Function, case: Measurement, folder: Path) -> dump.Dump:
    """Compiles `function` for the case's shape and chip, unless `folder` has its listings."""
    keep = folder / case.name
    if not (keep / dump.TABLES).exists():
        row = cycles.estimate(function, *case.shape.arguments(), chip=case.chip, keep=keep)
        if not row.ok:
            raise SystemExit(f"{case.name}: {row.reason}")
    return dump.Dump(keep, chips.TABLE[case.chip])


def measurements() -> list[Measurement]:
    lines = [line for line in FILE.read_text().splitlines() if not line.startswith("#")]
    found = []
    for row in csv.DictReader(lines):
        chip, microseconds = row.pop("chip"), int(row.pop("microseconds"))
        shape = Shape(*(int(row.pop(key)) for key in SHAPE_COLUMNS))
        config = {key: int(x) if x.isdigit() else x == "True" for key, x in row.items()}
        found.append(Measurement(chip, shape, config, microseconds))
    return found
