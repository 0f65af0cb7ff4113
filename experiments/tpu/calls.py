"""From the cycles of a step to those of a whole head, by counting the steps that a mask leaves."""

import jax
import jax.numpy as jnp
import numpy as np

from experiments.tpu.contenders import Setting
from experiments.tpu.steps import Steps
from pallas_fa.attention.arguments import describe
from pallas_fa.attention.problem import Operands, Spec
from pallas_fa.attention.tpu import mask
from pallas_fa.attention.tpu.schedule import WorkTile, block_range, list_work_tiles
from pallas_fa.attention.tpu.tiling import Tiling, backward_tiling, forward_tiling


def head_cycles(setting: Setting, steps: Steps, length: int) -> int:
    """Of one head with `length` queries and keys. A block that is skipped counts as free."""
    spec, operands = _describe(setting, length)
    work_tiles = list_work_tiles(spec, operands.sequences, Tiling(setting.rows, setting.keys))
    total = 0
    for work in map(WorkTile._make, zip(*np.broadcast_arrays(*work_tiles), strict=True)):
        first, stop = block_range(work, setting.keys)
        # The forward pass takes its first maxima from the last block, in a masked step.
        candidates = range(first, stop if setting.backward else stop - 1)
        unmasked = sum(mask.is_full(work, i * setting.keys, setting.keys) for i in candidates)
        total += steps.tile + unmasked * steps.unmasked + (stop - first - unmasked) * steps.masked
    return int(total)


def default_tile(setting: Setting, length: int) -> tuple[int, int]:
    choose = backward_tiling if setting.backward else forward_tiling
    tiling = choose(_describe(setting, length)[0], setting.mask == "dense")
    return tiling.block_m, tiling.block_n


def _describe(setting: Setting, length: int) -> tuple[Spec, Operands]:
    x = jax.ShapeDtypeStruct((1, 1, length, setting.head_dim), jnp.dtype(setting.dtype))
    keywords = setting.keywords(1 if setting.mask == "dense" else length)
    return describe(x, x, x, **keywords)
