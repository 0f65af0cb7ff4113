"""Operations in which each warp works alone on its 16 rows, straight from global memory.

On the device a thread holds runs of 8 adjacent columns, which is not the order of a matrix in
registers. A product contracts over that order or passes it on, and `Parts.send` undoes it.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith

from pallas_fa._gpu import launch
from pallas_fa._gpu.barriers import WAIT
from pallas_fa._gpu.gmem import row_pointer
from pallas_fa._gpu.launch import (
    ROWS,
    WARP_ROWS,
    f32,
    i32,
    inline,
    interpreted,
    ptx,
)
from pallas_fa._gpu.registers import first_column, split_rows
from pallas_fa._gpu.smem import ptx_type

COLUMN_STEP = 32  # what a row's four lanes load with one instruction


def load(ref: Any, rows: jax.Array, exists: jax.Array) -> jax.Array:
    """Rows of a 16-bit tensor whose leading axes are flattened; zeros where none `exists`."""
    width = ref.shape[-1]
    if interpreted():
        values = ref[...].reshape(-1, width).at[rows].get(mode="fill")
        return jnp.where(exists[:, None], values, 0)

    def emit(tensor: Any, indices: list[Any], flags: list[Any]) -> list[Any]:
        column = arith.muli(first_column(), mgpu.c(4, i32()))
        starts = [row_pointer(tensor, index, column) for index in indices]
        registers = []
        for at in range(0, width, COLUMN_STEP):
            text = f""".reg .pred p; setp.ne.b32 p, $5, 0;
            mov.b32 $0, 0; mov.b32 $1, 0; mov.b32 $2, 0; mov.b32 $3, 0;
            @p ld.global.nc.L1::no_allocate.L2::128B.v4.b32 {{$0, $1, $2, $3}}, [$4 + {2 * at}];"""
            halves = [
                ptx(text, *row, results=[i32()] * 4) for row in zip(starts, flags, strict=True)
            ]
            registers += [register for pair in zip(*halves, strict=True) for register in pair]
        return [registers]

    matrix = jax.ShapeDtypeStruct((ROWS, width), ref.dtype)
    return inline(emit, rows, exists.astype(jnp.int32), refs=[ref], returns=[matrix])[0]


def _by_warp(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    a, b = (x.astype(jnp.float32).reshape(-1, WARP_ROWS, x.shape[1]) for x in (a, b))
    return jnp.einsum(subscripts, a, b, precision="highest").reshape(ROWS, -1)


def _mma(dtype: Any, a: list[Any], b: list[Any], addend: list[Any]) -> list[Any]:
    kind = ptx_type(dtype)
    text = f"""mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32
    {{$0, $1, $2, $3}}, {{$4, $5, $6, $7}}, {{$8, $9}}, {{$10, $11, $12, $13}};"""
    return ptx(text, *a, *b, *addend, results=[f32()] * 4)


def multiply_transposed(a: jax.Array, b: jax.Array) -> jax.Array:
    """Each warp's `a @ b.T`, for two results of `load`."""
    if interpreted():
        return _by_warp("wrd,wcd->wrc", a, b)

    def emit(left: list[Any], right: list[Any]) -> list[Any]:
        sums = [[mgpu.c(0.0, f32())] * 4] * 2
        for at in range(0, len(left), 4):
            pairs = right[at : at + 4 : 2], right[at + 1 : at + 4 : 2]
            sums = [_mma(a.dtype, left[at : at + 4], *x) for x in zip(pairs, sums, strict=True)]
        return [sums[0] + sums[1]]

    return inline(emit, a, b, returns=[jax.ShapeDtypeStruct((ROWS, WARP_ROWS), jnp.float32)])[0]


def multiply(a: jax.Array, b: jax.Array, addend: jax.Array) -> jax.Array:
    """Each warp's `addend + a @ b`. `a` comes from `tiles.narrow` and `b` from `load`."""
    if interpreted():
        return addend + _by_warp("wrk,wkc->wrc", a, b)

    def emit(left: list[Any], right: list[Any], sums: list[Any]) -> list[Any]:
        text = "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;"
        right = [ptx(text, register, results=[i32()])[0] for register in right]
        blocks = [(right[at : at + 2], sums[2 * at : 2 * at + 4]) for at in range(0, len(right), 2)]
        return [[register for block in blocks for register in _mma(a.dtype, left, *block)]]

    return inline(emit, a, b, addend, returns=[addend])[0]


@dataclasses.dataclass(frozen=True)
class Parts:
    """Merges the results that the warps of a cluster reach for the same `rows` rows.

    Row r goes to block r % blocks, into its shared memory: a vector and its LSE from each warp.
    """

    rows: int
    width: int
    blocks: int
    warpgroups: int  # in a block

    @property
    def count(self) -> int:
        return self.blocks * self.warpgroups * launch.WARPGROUP_WARPS

    @property
    def slots(self) -> int:
        return -(-self.rows // self.blocks)

    def scratch(self) -> Any:
        values = plgpu.SMEM((self.slots, self.count, self.width), jnp.float32)
        return (
            values,
            plgpu.SMEM((self.slots, self.count), jnp.float32),
            plgpu.SMEM((2,), jnp.int32),
        )

    def open(self, scratch: Any, block: jax.Array) -> None:
        """Every thread calls it, first of all."""
        if interpreted():
            return
        own_rows = lax.div(self.rows - block + self.blocks - 1, self.blocks)
        launch.run_ptx(
            """.reg .pred first; .reg .b32 t; mov.b32 t, %tid.x; setp.eq.b32 first, t, 0;
            @first mbarrier.init.shared::cta.b64 [$0], 1;
            @first mbarrier.arrive.expect_tx.relaxed.cta.shared::cta.b64 _, [$0], $1;
            fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;""",
            launch.shared_address(scratch[2]),
            own_rows * (self.count * (self.width + 1) * 4),
        )

    def send(
        self, scratch: Any, row: jax.Array, part: jax.Array, out: jax.Array, lse: jax.Array
    ) -> None:
        """`out` comes from `multiply`. `row` and `part` say what each row in registers is."""
        if interpreted():  # there a cluster is one warpgroup
            for ref, values in zip(scratch, (out, lse), strict=False):
                by_part = values.reshape(self.count, WARP_ROWS, *values.shape[1:])
                ref[...] = by_part[:, : self.rows].swapaxes(0, 1)
            return
        store = "st.async.shared::cluster.mbarrier::complete_tx::bytes"
        lines = [
            f""".reg .pred p; .reg .b32 block, entry, lane, at, barrier;
            setp.ge.u32 p, $3, {self.rows}; @p bra DONE; rem.u32 block, $3, {self.blocks};
            div.u32 entry, $3, {self.blocks}; mad.lo.u32 entry, entry, {self.count}, $4;
            mov.b32 lane, %tid.x; and.b32 lane, lane, 3;
            mad.lo.u32 at, entry, {self.width * 4}, $0; mad.lo.u32 at, lane, 32, at;
            mapa.shared::cluster.u32 at, at, block; mapa.shared::cluster.u32 barrier, $2, block;"""
        ]
        for index in range(0, self.width // 4, 4):
            four = ", ".join(f"${6 + index + i}" for i in range(4))
            offset = 4 * (index // 8 * COLUMN_STEP + index % 8)
            lines.append(f"{store}.v4.f32 [at + {offset}], {{{four}}}, [barrier];")
        lines.append(
            f"""setp.ne.u32 p, lane, 0; @p bra DONE; mad.lo.u32 at, entry, 4, $1;
            mapa.shared::cluster.u32 at, at, block; {store}.f32 [at], $5, [barrier]; DONE:"""
        )

        def emit(*operands: Any) -> None:
            *addresses, rows, parts, lses, values = operands
            ptx("barrier.cluster.wait.aligned;")
            halves = list(zip(rows, parts, lses, split_rows(values), strict=True))
            for *place, registers in halves[: -(-self.rows // 8)]:
                ptx("\n".join(lines), *addresses, *place, *registers)

        inline(emit, *map(launch.shared_address, scratch), row, part, lse, out)

    def merge(self, scratch: Any, slot: Any, out: Any, lse: Any, places: tuple[Any, Any]) -> None:
        """Stores a slot's weighted mean and LSE, at these rows of `out` and `lse` (or None)."""
        if interpreted():
            values, lses = scratch[0][slot], scratch[1][slot]
            total = jax.nn.logsumexp(lses)
            weights = jnp.where(lses == -jnp.inf, 0.0, jnp.exp(lses - total))
            results = (weights[:, None] * values).sum(axis=0), total[None]
            for ref, place, result in zip((out, lse), places, results, strict=True):
                if ref is not None:
                    ref[jnp.unravel_index(place, ref.shape[:-1])] = result.astype(ref.dtype)
            return
        launch.run_ptx(WAIT, launch.shared_address(scratch[2]), 0)
        addresses = [
            launch.shared_address(ref) + slot * (self.count * 4 * width)
            for ref, width in zip(scratch, (self.width, 1), strict=False)
        ]
        refs = [out] if lse is None else [out, lse]
        text = self._merge_text(ptx_type(out.dtype), with_lse=lse is not None)

        def emit(*operands: Any) -> None:
            tensors, (values, lses, *rows) = operands[: len(refs)], operands[len(refs) :]
            zero = mgpu.c(0, i32())
            pointers = [row_pointer(*place, zero) for place in zip(tensors, rows, strict=False)]
            ptx(text, values, lses, *pointers)

        inline(emit, *addresses, *places, refs=refs)

    def _merge_text(self, kind: str, with_lse: bool) -> str:
        """A thread takes every 128th column. A lane works out the weight of every 32nd part."""
        rounds = range(-(-self.count // launch.WARP_THREADS))

        def over_lanes(operation: str, name: str) -> str:
            step = "shfl.sync.bfly.b32 x, {0}, {1}, 31, 0xffffffff; {2}.f32 {0}, {0}, x;"
            return "".join(step.format(name, 1 << bit, operation) for bit in range(5))

        text = f""".reg .pred p; .reg .b32 t, lane, at; .reg .b64 to; .reg .b16 rounded;
        .reg .f32 x, y, peak, total, sum, w<{len(rounds)}>; mov.b32 t, %tid.x; and.b32 t, t, 127;
        and.b32 lane, t, 31; mad.lo.u32 at, lane, 4, $1; mov.f32 peak, -1e30; mov.f32 total, 0.0;"""
        for r in rounds:
            text += f"""mov.b32 w{r}, 0fff800000; setp.lt.u32 p, lane, {self.count - 32 * r};
            @p ld.shared.f32 w{r}, [at + {128 * r}]; max.f32 peak, peak, w{r};"""
        text += over_lanes("max", "peak")
        for r in rounds:
            text += f"""sub.f32 x, w{r}, peak; mul.f32 x, x, 1.4426950408889634;
            ex2.approx.ftz.f32 w{r}, x; add.f32 total, total, w{r};"""
        text += over_lanes("add", "total") + "mad.lo.u32 at, t, 4, $0; mad.wide.u32 to, t, 2, $2;"
        for column in range(0, self.width, launch.WARPGROUP_THREADS):
            text += f"setp.lt.u32 p, t, {self.width - column}; mov.f32 sum, 0.0;"
            for part in range(self.count):
                text += f"""shfl.sync.idx.b32 y, w{part // 32}, {part % 32}, 31, 0xffffffff;
                mov.f32 x, 0.0; @p ld.shared.f32 x, [at + {4 * (part * self.width + column)}];
                fma.rn.f32 sum, x, y, sum;"""
            text += f"""max.f32 x, total, 1.0; div.approx.f32 sum, sum, x;
            cvt.rn.{kind}.f32 rounded, sum; @p st.global.b16 [to + {2 * column}], rounded;"""
        if with_lse:
            text += """lg2.approx.f32 x, total; fma.rn.f32 x, x, 0.6931471805599453, peak;
            setp.eq.u32 p, t, 0; @p st.global.f32 [$3], x;"""
        return text
