"""The kernels' types, and constructors of them."""

from typing import cast

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.typing import DTypeLike

type Ref = jax.Ref  # a buffer in HBM, VMEM or SMEM, or a semaphore
type Index = int | jax.Array  # an int32 scalar, which is a Python int if known while tracing
type Flag = bool | jax.Array
type Heads = Index | slice  # one of a tile's KV heads, or all of them


def vmem(dtype: DTypeLike, *shape: int) -> Ref:
    """Declares a scratch buffer. The kernel gets a Ref in its place."""
    return cast(Ref, pltpu.VMEM(shape, dtype))


def aligned(index: Index, multiple: int) -> Index:
    return index if isinstance(index, int) else pl.multiple_of(index, multiple)
