"""A few tokens for each sequence: the recurrence itself, in float32, on a state in registers.

A thread block takes some value channels of one head, and a thread four of those for a run of key
channels. All of a token's sums over the key channels are made in one exchange between threads.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir.dialects import arith

from pallas_fa._gpu import launch, threads
from pallas_fa._gpu.gmem import row_pointer
from pallas_fa._gpu.launch import (
    WARP_THREADS,
    WARPGROUP_THREADS,
    WARPGROUP_WARPS,
    divide,
    f32,
    interpreted,
    ptx,
)
from pallas_fa._gpu.threads import broadcast, take
from pallas_fa._gpu.types import Ref, Registers, Value
from pallas_fa.delta_rule.problem import NORM_EPSILON, Lengths, Spec, Tokens

VECTOR = threads.MAX_VEC_SIZE
COLUMNS = 32  # the fewest value channels of a thread block: a cache line of each row
_SUMS = 3 * VECTOR  # Sᵀk and Sᵀq for a thread's channels; k·k, q·q and q·k, twice

type _Place = tuple[jax.Array, ...]  # indices into the axes before the channels


@dataclasses.dataclass(frozen=True)
class _Block:
    """How a thread block's `columns` value channels, from `first` on, lie over its threads."""

    dim_k: int
    columns: int
    first: jax.Array
    cache: str  # the state's operator: streaming speeds up several tokens, and slows one a little

    @property
    def across(self) -> int:
        return self.columns // VECTOR

    @property
    def rows(self) -> int:
        """A thread's key channels. Its registers hold all of one value channel, then the next."""
        return self.dim_k * self.across // WARPGROUP_THREADS

    def row(self) -> jax.Array:
        return (threads.thread_index() >> self.across.bit_length() - 1) * self.rows

    def column(self) -> jax.Array:
        return self.first + (threads.thread_index() & self.across - 1) * VECTOR

    def load(self, ref: Ref, slot: jax.Array, head: jax.Array) -> jax.Array:
        if interpreted():
            block = ref[slot, head, :, pl.ds(self.first, self.columns)]
            block = block.reshape(-1, self.rows, self.across, VECTOR)
            return block.transpose(3, 1, 0, 2).reshape(-1, WARPGROUP_THREADS)
        text = "ld.global" + self.cache + ".v4.f32 {{$0, $1, $2, $3}}, [$4 + {}];"

        def emit(tensor: Value, row: Registers, column: Registers) -> Registers:
            at, offsets = row_pointer(tensor, *row, *column), self._offsets(ref)
            loaded = [ptx(text.format(n), at, results=[f32()] * VECTOR) for n in offsets]
            return [each[n] for n in range(VECTOR) for each in loaded]

        corner = self._corner(ref, slot, head)
        return threads.inline(emit, VECTOR * self.rows, jnp.float32, *corner, refs=[ref])

    def store(self, ref: Ref, slot: jax.Array, head: jax.Array, state: jax.Array) -> None:
        if interpreted():
            block = state.reshape(VECTOR, self.rows, -1, self.across).transpose(2, 1, 3, 0)
            ref[slot, head, :, pl.ds(self.first, self.columns)] = block.reshape(self.dim_k, -1)
            return
        text = "st.global" + self.cache + ".v4.f32 [$0 + {}], {{$1, $2, $3, $4}};"

        def emit(tensor: Value, row: Registers, column: Registers, values: Registers) -> None:
            at = row_pointer(tensor, *row, *column)
            for n, offset in enumerate(self._offsets(ref)):
                ptx(text.format(offset), at, *values[n :: self.rows])

        corner = self._corner(ref, slot, head)
        launch.inline(emit, *corner, state, refs=[ref], write=True, layout=threads.layout)

    def _corner(self, ref: Ref, slot: jax.Array, head: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (slot * ref.shape[1] + head) * self.dim_k + self.row(), self.column()

    def _offsets(self, ref: Ref) -> list[int]:
        return [4 * ref.shape[3] * row for row in range(self.rows)]

    def store_token(self, ref: Ref, place: _Place, values: jax.Array) -> None:
        values = values.astype(ref.dtype)
        if interpreted():
            ref[*place, pl.ds(self.first, self.columns)] = values[:, : self.across].T.reshape(-1)
            return
        index = (*(0 * self.column() + i for i in place), self.column())
        threads.store(ref, index, values, block_rows=1, vec_size=VECTOR, where=self.row() == 0)

    def totals(self, shares: list[jax.Array], scratch: Ref, token: jax.Array) -> jax.Array:
        """The sums of these registers, in order, over the threads that have the same channels."""
        if interpreted():
            sums = jnp.concatenate(shares).reshape(_SUMS, -1, self.across).sum(1)
            return jnp.tile(sums, WARPGROUP_THREADS // self.across)
        warp_bytes, four = 4 * _SUMS * self.across, "{$0, $1, $2, $3}"

        def emit(own: Registers, first: Registers, *parts: Registers) -> Registers:
            values, sums = [x for part in parts for x in part], list[Value]()
            for bit in range(self.across.bit_length() - 1, WARP_THREADS.bit_length() - 1):
                values = [arith.addf(x, mgpu_utils.shfl_bfly(x, 1 << bit)) for x in values]
            for at in range(0, _SUMS, VECTOR):
                ptx(f"st.shared.v4.f32 [$4 + {4 * at}], {four};", *values[at : at + VECTOR], *own)
            ptx("bar.sync 0;")
            for at in range(0, _SUMS, VECTOR):
                a, b, c, d = (
                    ptx(
                        f"ld.shared.v4.f32 {four}, [$4 + {n * warp_bytes + 4 * at}];",
                        *first,
                        results=[f32()] * VECTOR,
                    )
                    for n in range(WARPGROUP_WARPS)
                )
                sums += map(arith.addf, map(arith.addf, a, b), map(arith.addf, c, d))
            return sums

        thread = threads.thread_index()
        # Tokens alternate between two buffers, so that one barrier is enough.
        start = launch.shared_address(scratch) + (token & 1) * (WARPGROUP_WARPS * warp_bytes)
        first = start + (thread & self.across - 1) * (4 * _SUMS)
        own = first + (thread >> WARP_THREADS.bit_length() - 1) * warp_bytes
        return threads.inline(emit, _SUMS, jnp.float32, own, first, *shares)


def _read(ref: Ref, place: _Place, first: jax.Array, count: int) -> jax.Array:
    size = math.gcd(count, 4 * VECTOR // ref.dtype.itemsize)
    starts = threads.add_offsets(first, np.arange(0, count, size))
    index = (*(0 * starts + i for i in place), starts)
    return threads.load(ref, index, vec_size=size).astype(jnp.float32)


def decode(
    spec: Spec,
    tokens: Tokens[jax.Array],
    lengths: Lengths[jax.Array],
    initial: jax.Array | Ref | None,
    interpret: bool,
    columns: int,
) -> tuple[jax.Array, jax.Array | None]:
    """A pool of states is a Ref, and is updated."""
    splits = spec.dim_v // columns

    def body(
        tokens: Tokens[Ref],
        lengths: Lengths[Ref],
        initial: Ref | None,
        out: Ref,
        final: Ref | None,
        scratch: Ref,
    ) -> None:
        rest, split = divide(lax.axis_index("block"), splits)
        index, head = divide(rest, spec.heads_v)
        sequence, block = (
            spec.sequence(lengths, index),
            _Block(spec.dim_k, columns, split * columns, ".cs" * (spec.extent > 1)),
        )
        by_column, by_row = np.divmod(np.arange(VECTOR * block.rows), block.rows)
        zero = 0 * threads.thread_index()

        def place(token: jax.Array, head: jax.Array) -> _Place:
            token += sequence.start
            return sequence.batch, *((head, token) if spec.heads_first else (token, head))

        def step(token: jax.Array, state: jax.Array) -> jax.Array:
            of_keys, own = place(token, divide(head, spec.group)[0]), place(token, head)
            q, k = (_read(ref, of_keys, block.row(), block.rows) for ref in (tokens.q, tokens.k))
            v, beta = _read(tokens.v, own, block.column(), VECTOR), _read(tokens.beta, own, zero, 1)
            if spec.per_channel:
                state *= take(threads.exp(_read(tokens.g, own, block.row(), block.rows)), by_row)
            else:
                state *= broadcast(threads.exp(_read(tokens.g, own, zero, 1)), state)
            shares = [
                threads.reduce("sum", state * take(x, by_row), segments=VECTOR) for x in (k, q)
            ]
            shares += [threads.reduce("sum", x) for x in (k * k, q * q, q * k)]
            sums = block.totals([*shares, shares[-1]], scratch, token)
            predicted, old = (take(sums, range(n, n + VECTOR)) for n in (0, VECTOR))
            kk, qq, qk = (take(sums, [2 * VECTOR + n] * VECTOR) for n in range(3))
            k_norm, q_norm = (
                lax.rsqrt(x + NORM_EPSILON) if spec.normalize_qk else 1.0 for x in (kk, qq)
            )
            update = (v - predicted * k_norm) * (broadcast(beta, v) * k_norm)
            block.store_token(out, own, (old + update * qk) * (q_norm * spec.scale))
            return state + take(k, by_row) * take(update, by_column)

        state = take(zero, 0 * by_row).astype(jnp.float32)
        if initial is not None:
            state = block.load(initial, jnp.maximum(sequence.slot, 0), head)
        if spec.extent == 1 and all(x is None for x in lengths):
            state = step(jnp.int32(0), state)
        else:
            state = lax.fori_loop(0, sequence.length, step, state)

            @pl.loop(sequence.length, sequence.span)
            def _(token: jax.Array) -> None:
                block.store_token(out, place(token, head), take(zero, [0] * VECTOR))

        final = final if spec.pool is None else initial
        if final is not None:
            pl.when(sequence.slot >= 0)(lambda: block.store(final, sequence.slot, head, state))

    state = jax.ShapeDtypeStruct(spec.state_shape, jnp.float32)
    out, final = threads.kernel(
        body,
        "delta_rule_decode",
        interpret,
        spec.sequences * spec.heads_v * splits,
        out_type=(
            jax.ShapeDtypeStruct(tokens.v.shape, tokens.v.dtype),
            state if spec.return_state and spec.pool is None else None,
        ),
        scratch_types=[plgpu.SMEM((2, WARPGROUP_WARPS, columns // VECTOR, _SUMS), jnp.float32)],
    )(tokens, lengths, initial)
    return out, final
