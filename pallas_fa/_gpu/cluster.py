"""Combining split-KV results inside one launch, in a cluster's distributed shared memory."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa._gpu import launch
from pallas_fa._gpu.barriers import WAIT
from pallas_fa._gpu.gmem import pointer
from pallas_fa._gpu.launch import WARP_ROWS, inline, interpreted, ptx, ptx_type, run_ptx
from pallas_fa._gpu.mma import COLUMN_STEP
from pallas_fa._gpu.registers import split_rows
from pallas_fa._gpu.types import Index, Ref, Registers, Scratch, Value
from pallas_fa._math import cdiv


@dataclasses.dataclass(frozen=True)
class ClusterCombine:
    """Each warp of the cluster is one split, with its own output and LSE for the same `rows`.

    Row r goes to block r % blocks, into its shared memory: which is (outputs, LSEs, an mbarrier).
    An LSE travels as two terms, row_max and log(row_sum).
    """

    rows: int
    width: int
    blocks: int
    warpgroups: int  # in a block

    @property
    def num_splits(self) -> int:
        return self.blocks * self.warpgroups * launch.WARPGROUP_WARPS

    @property
    def slots(self) -> int:
        return cdiv(self.rows, self.blocks)

    def scratch(self) -> tuple[Scratch, ...]:
        values = plgpu.SMEM((self.slots, self.num_splits, self.width), jnp.float32)
        return (
            values,
            plgpu.SMEM((self.slots, self.num_splits, 2), jnp.float32),
            plgpu.SMEM((2,), jnp.int32),
        )

    def init(self, scratch: tuple[Ref, ...], block: jax.Array) -> None:
        """Every thread calls it, first of all."""
        if interpreted():
            return
        own_rows = lax.div(self.rows - block + self.blocks - 1, self.blocks)
        run_ptx(
            """.reg .pred first; .reg .b32 t; mov.b32 t, %tid.x; setp.eq.b32 first, t, 0;
            @first mbarrier.init.shared::cta.b64 [$0], 1;
            @first mbarrier.arrive.expect_tx.relaxed.cta.shared::cta.b64 _, [$0], $1;
            fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;""",
            launch.shared_address(scratch[2]),
            own_rows * (self.num_splits * (self.width + 2) * 4),
        )

    def send(
        self,
        scratch: tuple[Ref, ...],
        row: jax.Array,
        split: jax.Array,
        out: jax.Array,
        lse: tuple[jax.Array, jax.Array],
    ) -> None:
        """`out` comes from `mma`. `row` and `split` say what each row in registers is."""
        if interpreted():  # there a cluster is one warpgroup
            for ref, values in zip(scratch, (out, jnp.stack(lse, 1)), strict=False):
                by_split = values.reshape(self.num_splits, WARP_ROWS, *values.shape[1:])
                ref[...] = by_split[:, : self.rows].swapaxes(0, 1)
            return
        store = "st.async.shared::cluster.mbarrier::complete_tx::bytes"
        lines = [
            f""".reg .pred p; .reg .b32 block, entry, lane, at, barrier;
            setp.ge.u32 p, $3, {self.rows}; @p bra DONE; rem.u32 block, $3, {self.blocks};
            div.u32 entry, $3, {self.blocks}; mad.lo.u32 entry, entry, {self.num_splits}, $4;
            mov.b32 lane, %tid.x; and.b32 lane, lane, 3;
            mad.lo.u32 at, entry, {self.width * 4}, $0; mad.lo.u32 at, lane, 32, at;
            mapa.shared::cluster.u32 at, at, block; mapa.shared::cluster.u32 barrier, $2, block;"""
        ]
        for index in range(0, self.width // 4, 4):
            four = ", ".join(f"${7 + index + i}" for i in range(4))
            offset = 4 * (index // 8 * COLUMN_STEP + index % 8)
            lines.append(f"{store}.v4.f32 [at + {offset}], {{{four}}}, [barrier];")
        lines.append(
            f"""setp.ne.u32 p, lane, 0; @p bra DONE; mad.lo.u32 at, entry, 8, $1;
            mapa.shared::cluster.u32 at, at, block; {store}.v2.f32 [at], {{$5, $6}}, [barrier];
            DONE:"""
        )

        def emit(outs: Value, lses: Value, barrier: Value, *by_row: Registers) -> None:
            *place, values = by_row
            ptx("barrier.cluster.wait.aligned;")
            halves = list(zip(*place, split_rows(values), strict=True))
            for *own, registers in halves[: cdiv(self.rows, 8)]:
                ptx("\n".join(lines), outs, lses, barrier, *own, *registers)

        inline(emit, *map(launch.shared_address, scratch), row, split, *lse, out)

    def combine(
        self,
        scratch: tuple[Ref, ...],
        slot: Index,
        out: Ref,
        lse: Ref | None,
        places: tuple[Index, Index],
    ) -> None:
        """Stores a slot's weighted mean and LSE, at these rows of `out` and `lse` (or None)."""
        if interpreted():
            values, (maxima, log_sums) = scratch[0][slot], scratch[1][slot].T
            top = jnp.maximum(maxima.max(), -1e30)
            total = (weights := jnp.exp(maxima - top + log_sums)).sum()
            results = weights @ values / jnp.maximum(total, 0.1), (top + jnp.log(total))[None]
            for ref, place, result in zip((out, lse), places, results, strict=True):
                if ref is not None:
                    ref[jnp.unravel_index(place, ref.shape[:-1])] = result.astype(ref.dtype)
            return
        run_ptx(WAIT, launch.shared_address(scratch[2]), 0)
        addresses = [
            launch.shared_address(ref) + slot * (self.num_splits * 4 * width)
            for ref, width in zip(scratch, (self.width, 2), strict=False)
        ]
        targets = map(pointer, [out] if lse is None else [out, lse], places)
        text = self._combine_ptx(ptx_type(out.dtype), with_lse=lse is not None)
        run_ptx(text, *addresses, *targets, write=True)

    def _combine_ptx(self, kind: str, with_lse: bool) -> str:
        """A thread takes every 128th column. A lane works out the weight of every 32nd split."""
        rounds = range(cdiv(self.num_splits, launch.WARP_THREADS))

        def over_lanes(operation: str, name: str) -> str:
            step = "shfl.sync.bfly.b32 x, {0}, {1}, 31, 0xffffffff; {2}.f32 {0}, {0}, x;"
            return "".join(step.format(name, 1 << bit, operation) for bit in range(5))

        text = f""".reg .pred p; .reg .b32 t, lane, at; .reg .b64 to; .reg .b16 rounded;
        .reg .f32 x, y, top, total, sum, w<{len(rounds)}>, s<{len(rounds)}>;
        mov.b32 t, %tid.x; and.b32 t, t, 127;
        and.b32 lane, t, 31; mad.lo.u32 at, lane, 8, $1; mov.f32 top, -1e30; mov.f32 total, 0.0;"""
        for r in rounds:
            text += f"""mov.b32 w{r}, 0fff800000; mov.f32 s{r}, 0.0;
            setp.lt.u32 p, lane, {self.num_splits - 32 * r};
            @p ld.shared.v2.f32 {{w{r}, s{r}}}, [at + {256 * r}]; max.f32 top, top, w{r};"""
        text += over_lanes("max", "top")
        for r in rounds:
            text += f"""sub.f32 x, w{r}, top; add.f32 x, x, s{r}; mul.f32 x, x, 1.4426950408889634;
            ex2.approx.ftz.f32 w{r}, x; add.f32 total, total, w{r};"""
        text += over_lanes("add", "total") + "mad.lo.u32 at, t, 4, $0; mad.wide.u32 to, t, 2, $2;"
        for column in range(0, self.width, launch.WARPGROUP_THREADS):
            text += f"setp.lt.u32 p, t, {self.width - column}; mov.f32 sum, 0.0;"
            for split in range(self.num_splits):
                text += f"""shfl.sync.idx.b32 y, w{split // 32}, {split % 32}, 31, 0xffffffff;
                mov.f32 x, 0.0; @p ld.shared.f32 x, [at + {4 * (split * self.width + column)}];
                fma.rn.f32 sum, x, y, sum;"""
            text += f"""max.f32 x, total, 0.1; div.approx.f32 sum, sum, x;
            cvt.rn.{kind}.f32 rounded, sum; @p st.global.b16 [to + {2 * column}], rounded;"""
        if with_lse:
            text += """lg2.approx.f32 x, total; fma.rn.f32 x, x, 0.6931471805599453, top;
            setp.eq.u32 p, t, 0; @p st.global.f32 [$3], x;"""
        return text
