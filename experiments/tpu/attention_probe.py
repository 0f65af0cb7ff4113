"""What does a step of TPU attention cost, by tile, head dim and mask, beside JAX's own kernels?"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import lab
from experiments import probing
from experiments.tables import Row
from experiments.tpu import calls, contenders
from experiments.tpu.contenders import Setting
from experiments.tpu.steps import Steps, price
from lab import output
from lab._math import cdiv
from lab.cycles import machine

LENGTHS = (1024, 4096, 16384)
COMPARED_LENGTH = 4096
TILES = [(128, 128), (256, 256), (512, 512), (1024, 512), (1024, 1024)]
SETTINGS = [
    *(Setting(*tile, mask) for mask in ("causal", "none") for tile in TILES),
    *(Setting(size, size, "window") for size in (256, 512)),
    Setting(mask="dense"),
    *(Setting(head_dim=dim) for dim in (64, 256)),
    Setting(dtype="float16"),
    *(Setting(*tile, backward=True) for tile in ((512, 512), (1024, 512))),
]
COLUMNS = {
    "pass": "pass",
    "mask": "mask",
    "head_dim": "D",
    "dtype": "dtype",
    "tile": "rows × keys",
    "floor": "MXU floor",
    "unmasked": "ours, unmasked",
    "masked": "ours, masked",
    "splash": "splash",
    "flash": "flash",
    "per_tile": "ours, a tile",
    **{f"head_{n}": f"head of {n}" for n in LENGTHS},
    "speedup": f"splash ÷ ours, head of {COMPARED_LENGTH}",
    "default_at": "default at",
    "correct": "correct",
}
METHOD = f"""\
**Estimated** v4 cycles of one core ([how](../docs/tpu/cycles.md)); nothing ran on a TPU, and \
DMA time is left out. \
A step is one turn of a kernel's loop over keys, scalar code included. Each kernel is \
compiled for the same tile, on two heads of four tiles or more.

- The MXU floor is the time that the four matrix units need for the step's matmuls: two \
forward, five backward, and seven forward in float16, whose numbers are two bfloat16 pieces each.
- Ours has two kinds of step. splash and flash, which JAX bundles, have one. splash is given the \
better of computing a block of 512 keys or more whole and in halves, and its fused backward kernel.
- "A tile" is what ours spends on a tile of queries besides its steps. A head's cycles add up the \
tiles and steps that the mask leaves; splash's steps on empty blocks count as free.
- The window is {contenders.WINDOW} keys to the left, and the dense mask is random.
- "Default at" lists the lengths for which `flash_attention` picks this tile.
- "Correct": every kernel in the row passed the lab's rule against float64 in an interpreter, at \
this tile, on one head of two tiles or blocks."""


def probe(setting: Setting) -> Row:
    makers: dict[str, list[Callable[..., Any]]] = {
        "ours": [contenders.ours],
        "splash": [functools.partial(contenders.splash, substeps=n) for n in (1, 2)],
        "flash": [contenders.flash] if contenders.flash(setting) else [],
    }
    if setting.keys < 512:
        makers["splash"].pop()
    shapes = _shapes(setting, 2, 4 * max(setting.rows, 512 if setting.mask == "window" else 0))
    steps: dict[str, Steps] = {}
    row: Row = {"correct": True, "refusals": {}}
    for name, options in makers.items():
        priced = []
        for make in options:
            compiled, kernels = price(make(setting), *shapes)
            if compiled.ok:  # a backward kernel is the longer of the two in its program
                priced.append((max(kernels, key=lambda each: each.masked), make))
            else:
                row["refusals"][name] = compiled.reason
        if priced:
            steps[name], make = min(priced, key=lambda pair: pair[0].masked)
            row["correct"] &= _is_correct(setting, make(setting, interpret=True))
            row["refusals"].pop(name, None)
    row |= dict.fromkeys(row["refusals"], "refused")
    row |= {name: steps[name].masked for name in ("splash", "flash") if name in steps}
    if own := steps.get("ours"):
        row |= {"unmasked": own.unmasked, "masked": own.masked, "per_tile": own.tile}
        row |= {f"head_{n}": calls.head_cycles(setting, own, n) for n in LENGTHS}
    if own and "splash" in steps:
        theirs = calls.head_cycles(setting, steps["splash"], COMPARED_LENGTH)
        row["speedup"] = round(theirs / row[f"head_{COMPARED_LENGTH}"], 2)
    return _description(setting) | row


def _description(setting: Setting) -> Row:
    tile = setting.rows, setting.keys
    matmuls = 5 if setting.backward else 7 if setting.dtype == "float16" else 2
    passes = matmuls * setting.keys // 128 * cdiv(setting.head_dim, 128)
    return dataclasses.asdict(setting) | {
        "pass": "backward" if setting.backward else "forward",
        "tile": f"{setting.rows} × {setting.keys}",
        "floor": passes * setting.rows // len(machine.MXU_LATENCY),
        "default_at": ", ".join(str(n) for n in LENGTHS if calls.default_tile(setting, n) == tile),
    }


def _shapes(setting: Setting, heads: int, length: int) -> list[jax.ShapeDtypeStruct]:
    x = jax.ShapeDtypeStruct((1, heads, length, setting.head_dim), jnp.dtype(setting.dtype))
    return [x] * (4 if setting.backward else 3)


def _is_correct(setting: Setting, program: contenders.Program) -> bool:
    length, rng = 2 * max(setting.rows, setting.keys), np.random.default_rng(0)
    shapes = _shapes(setting, 1, length)
    q, k, v, *dout = (rng.standard_normal(x.shape).astype(x.dtype) for x in shapes)
    q = (q * 0.125).astype(q.dtype)
    outputs = jax.jit(program)(q, k, v, *dout)
    cotangent = {"dout": dout[0]} if dout else {}
    try:
        lab.check_attention(outputs, q, k, v, **cotangent, **setting.keywords(length))
    except AssertionError as error:
        output.note(f"{setting}: {error}")
        return False
    return True


def main() -> int:
    rows = []
    for setting in SETTINGS:
        output.note(str(setting))
        rows.append(probe(setting))
    refusals = [
        f"The compiler refused {name} at {row['tile']}, {row['dtype']}: "
        + output.markdown(reason.partition(" The MLIR operation")[0])
        for row in rows
        for name, reason in row["refusals"].items()
    ]
    title = "A step of attention on TPU v4"
    probing.write("tpu_attention_probe", title, rows, COLUMNS, method=METHOD, notes=refusals)
    return int(not all(row["correct"] for row in rows))
