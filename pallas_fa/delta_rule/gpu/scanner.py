"""The scanner warpgroups, which carry the state through the chunks, or its gradient back.

The state's value channels are independent. A scanner keeps 64 of them in its registers, transposed,
so that every matmul takes its left operand from the registers of the one before.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_fa._gpu import gmem, registers, smem, threads
from pallas_fa._gpu.barriers import wait_for_all
from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import ROWS, divide
from pallas_fa._gpu.registers import downcast
from pallas_fa._gpu.smem import Tile
from pallas_fa._gpu.types import Ref
from pallas_fa._gpu.wgmma import Pending, wgmma, wgmma_wait
from pallas_fa.delta_rule.gpu import inverse, prepare, states, vectors
from pallas_fa.delta_rule.gpu.matrices import times_rows
from pallas_fa.delta_rule.gpu.work import Vector, Work, padded_width
from pallas_fa.delta_rule.problem import CHUNK, Tokens


class Results(NamedTuple):
    """Arrays, Refs or shapes. None where a scan has no such result."""

    out: Any  # a replay's updates are (chunk, head, token, value channel)
    state: Any
    # Forwards, the checkpoints. Else (chunk, head, value channel, key channel), in 16 bits.
    earlier_states: Any


@dataclasses.dataclass(frozen=True)
class _Step:
    """One chunk, for one scanner."""

    work: Work
    results: Results
    scanner: jax.Array
    index: jax.Array

    @property
    def lean(self) -> bool:
        """Beside a solver, two scanners have few registers, and can overlap less."""
        return not self.work.spec.per_channel and self.work.buffers.v.shape[2] > ROWS

    def _values_tile(self) -> Tile:
        stage = self.work.pipelines.v.stage(self.index)
        return Tile(self.work.buffers.v, stage, CHUNK, ROWS, column=self.scanner * ROWS).T

    def rounded(self, matrix: jax.Array) -> jax.Array:
        return downcast(matrix, self.work.buffers.keys.dtype)

    def start(self) -> None:
        pipelines = self.work.pipelines
        # Whoever solved the chunk in this thread block has waited for the keys already.
        keys = self.work.rank is not None or (self.work.spec.per_channel and not self.work.prepares)
        wait_for_all([pipelines.solved, pipelines.v, *[pipelines.keys] * keys], self.index)

    def release(self, done: str) -> None:
        """Where the scanners prepare, `written` and the vectors go with what is solved."""
        keys, solved = self.work.pipelines.keys, self.work.pipelines.solved
        if self.work.prepares:
            pipeline = {"k and q": keys, "all": solved}.get(done)
        else:
            pipeline = {"solved": solved, "all": keys}.get(done)
        if pipeline:
            pipeline.release(self.index)

    def values(self) -> jax.Array:
        return smem.load_tile(self._values_tile())

    def put(self, matrix: jax.Array) -> None:
        """A warp overwrites just the values that it has read."""
        smem.store_tile(self._values_tile(), self.rounded(matrix))
        threads.sync_warp()
        self.work.pipelines.v.release(self.index)
        self.work.pipelines.out.publish(self.index)

    def keep(self, state: jax.Array) -> None:
        work, column = self.work, self.work.column + self.scanner * ROWS
        place = work.chunk(self.index), column, work.head, work.spec.dim_v - column
        gmem.store(Slice(self.results.earlier_states, True, *place, ROWS), state)

    def scaler(self, vector: Vector) -> Callable[[jax.Array], jax.Array]:
        """Loads a factor for each token now, to multiply a matrix by later."""
        if self.work.spec.per_channel and (self.work.mode, vector) == ("forward", Vector.WRITE):
            return lambda matrix: matrix  # it is in the solution
        factors = smem.load_vector(*self.work.slot(vector, self.index))
        return lambda matrix: matrix * factors

    def times(self, matrix: jax.Array, vector: Vector) -> jax.Array:
        return self.scaler(vector)(matrix)

    def decayed(self, state: jax.Array) -> jax.Array:
        if not self.work.spec.per_channel:
            decay = smem.load_rows(*self.work.slot(Vector.DECAY, self.index))
            return times_rows(state, jnp.abs(decay))
        slots = (
            self.work.slot(Vector.DECAY + n, self.index) for n in range(state.shape[1] // ROWS)
        )
        decays = (smem.load_vector(*slot) for slot in slots)
        return state * functools.reduce(registers.join_columns, decays)

    def residual(self, v: jax.Array, predicted: jax.Array) -> jax.Array:
        return registers.upcast(v) + self.times(predicted, Vector.READ)

    def solve(self, matrix: jax.Array, both: bool = True) -> Pending:
        terms = self.work.solved(self.index)[:2]
        first, second = terms if self.work.mode == "reverse" else (term.T for term in terms)
        return wgmma(matrix, second, wgmma(matrix, first)) if both else wgmma(matrix, first)

    def solve_finely(self, matrix: jax.Array) -> Pending:
        """For gradients. A decay a channel has rounded q and k once more, and this makes up."""
        if not self.work.spec.per_channel:
            return self.solve(self.rounded(matrix))
        first, second = inverse.in_two_terms(matrix, self.work.buffers.keys.dtype)
        solution = self.work.solved(self.index)[0]
        return wgmma(
            second, solution if self.work.mode == "reverse" else solution.T, self.solve(first)
        )

    def forward(self, state: jax.Array) -> jax.Array:
        first = self.rounded(state)
        self.start()
        both = functools.partial(self._forward, state, first, True)
        if not self.work.one_term:
            return both()
        marked = vectors.first(*self.work.slot(Vector.DECAY, self.index)) < 0
        return lax.cond(marked, both, lambda: self._forward(state, first, False))

    def _forward(self, state: jax.Array, first: jax.Array, both_terms: bool) -> jax.Array:
        (k, q, written), (*_, scores) = self.work.keys(self.index), self.work.solved(self.index)
        reading, v = wgmma(first, k.T), self.values()
        if self.lean:
            residual = self.rounded(self.residual(v, wgmma_wait(reading)))
            querying = wgmma(first, q.T)
        else:
            read, querying = self.scaler(Vector.READ), wgmma(first, q.T)
            residual = self.rounded(registers.upcast(v) + read(wgmma_wait(reading, pending=1)))
        out = wgmma_wait(querying)
        solving = self.solve(residual, both_terms)
        self.release("k and q")
        state = self.decayed(state)
        out, write = self.times(out, Vector.QUERY), self.scaler(Vector.WRITE)
        update = wgmma_wait(solving)
        querying = wgmma(self.rounded(update), scores, out)
        writing = wgmma(self.rounded(write(update)), written, state)
        out = wgmma_wait(querying, pending=1)
        self.release("solved")
        self.put(out)
        state = wgmma_wait(writing)
        self.release("all")
        return state

    def replay(self, state: jax.Array) -> jax.Array:
        k, _, written = self.work.keys(self.index)
        first = self.rounded(state)
        self.start()
        reading = wgmma(first, k.T)
        self.keep(first)
        predicted = wgmma_wait(reading)
        solving = self.solve_finely(self.residual(self.values(), predicted))
        self.release("k and q")
        state = self.decayed(state)
        update = wgmma_wait(solving)
        self.release("solved")
        writing = wgmma(self.rounded(self.times(update, Vector.WRITE)), written, state)
        self.put(update)
        state = wgmma_wait(writing)
        self.release("all")
        return state

    def reverse(self, dstate: jax.Array) -> jax.Array:
        """The transpose of `forward`."""
        index, pipelines = self.index, self.work.pipelines
        (k, q, written), (*_, scores) = self.work.keys(index), self.work.solved(index)
        last = self.rounded(dstate)
        self.start()
        writing = wgmma(last, written.T)
        self.keep(last)
        dupdate = self.times(wgmma_wait(writing), Vector.WRITE)
        if self.lean:
            pipelines.v.scheduling_fence(index)
        dout = self.values()
        writing = wgmma(dout, scores.T, dupdate)
        dstate = self.decayed(dstate)
        dout = self.rounded(self.times(registers.upcast(dout), Vector.QUERY))
        solving = self.solve_finely(wgmma_wait(writing))
        querying = wgmma(dout, q, dstate)
        dv = wgmma_wait(solving, pending=1)
        self.release("solved")
        reading = wgmma(self.rounded(self.times(dv, Vector.READ)), k, querying)
        self.put(dv)
        dstate = wgmma_wait(reading)
        self.release("k and q")
        self.release("all")
        return dstate


def scan_sequence(
    work: Work, tokens: Tokens[Ref], initial: Ref | None, results: Results, scanner: jax.Array
) -> None:
    spec, sequence, column = work.spec, work.sequence, work.column + scanner * ROWS

    def step(index: jax.Array, state: jax.Array) -> jax.Array:
        if work.mode == "forward" and spec.segment:

            @pl.when((divide(index, spec.segment // CHUNK)[1] == 0) & (index > 0))
            def _() -> None:
                slot = spec.checkpoint(sequence, index * CHUNK)
                states.store(results.earlier_states, slot, work.head, column, state)

        if work.prepares:  # two chunks at once, one by each scanner
            pl.when((index & 1 == 0) & (index + scanner < work.steps))(
                lambda: prepare.prepare_in_scan(work, tokens, index + scanner)
            )
        return getattr(_Step(work, results, scanner, index), work.mode)(state)

    state = registers.full(0.0, padded_width(spec))
    if initial is not None:
        state = states.load(
            initial, jnp.maximum(sequence.slot, 0), work.head, column, padded_width(spec)
        )
    state = lax.fori_loop(0, work.steps, step, state)
    if work.rank is not None:  # the other thread block's last releases arrive here too
        work.pipelines.solved.producer_tail(work.steps)
    if work.prepares:
        work.pipelines.solved.producer_tail(work.steps + (work.steps + scanner & 1), step=2)
    final = results.state if spec.pool is None else initial
    if final is not None:
        pl.when(sequence.slot >= 0)(
            lambda: states.store(final, sequence.slot, work.head, column, state)
        )
    if work.with_queries:

        @pl.loop(sequence.length, sequence.span, step=CHUNK)
        def _(token: jax.Array) -> None:
            place = sequence.batch, sequence.start + token, work.head, sequence.span - token
            padding = Slice(results.out, spec.heads_first, *place, CHUNK)
            gmem.store(padding, registers.full(0.0, ROWS), column)
