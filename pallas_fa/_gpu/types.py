"""What kernels pass around, while they are traced and while their PTX is emitted."""

import jax
from jax.experimental import pallas as pl
from jaxlib.mlir import ir

type Ref = jax.Ref  # to global memory (GMEM), shared memory (SMEM) or an array of barriers
type Scratch = pl.MemoryRef  # the shape and dtype of a buffer in SMEM
type Index = int | jax.Array  # an int32 scalar, or int32[64]: one for each row in registers
type Value = ir.Value  # one register, or a Ref's memref, in the function that emits PTX
type Registers = list[Value]  # one thread's share of an array
