"""The fused router kernel: score, select and finalise in one launch.

Scores become int32 keys that sort as they do, and a team of lanes takes a row's k best in k rounds
of "largest key, lowest index". With few rows, the keys stay in the team's registers. With many,
they go to shared memory and a register holds only the best key of a chunk of neighbours, so a
round looks at the chunk maxima and at one chunk, not at every expert.

Values are (registers, 128) arrays: see `threads`. Warps share nothing, so no barrier is wider.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_fa.router.gpu.threads import Emulated, Native, Ref
from pallas_fa.router.gpu.tiling import VECTOR, Tiling, choose_tiling
from pallas_fa.router.problem import Routing, Spec
from pallas_fa.router.stages import RETIRED, clip_finite, from_key, to_key

NOWHERE = np.int32(np.iinfo(np.int32).max)  # loses every search for the lowest index
BANKS = 32

# A row's largest logit and 1 / its denominator; empty when the gate is a sigmoid.
type Softmax = tuple[jax.Array, ...]


def forward(
    spec: Spec,
    logits: jax.Array,
    bias: jax.Array | None,
    scale: jax.Array | None,
    interpret: bool = False,
    tiling: Tiling | None = None,
) -> Routing:
    tokens = len(logits)
    tiling = tiling or choose_tiling(spec, tokens)
    outputs = [
        jax.ShapeDtypeStruct((tokens, spec.k), logits.dtype),
        jax.ShapeDtypeStruct((tokens, spec.k), jnp.int32),
    ]
    if spec.shared:
        outputs.append(jax.ShapeDtypeStruct((tokens, spec.shared), logits.dtype))
    scratch = {}
    if tiling.chunk > 1:
        scratch["table"] = plgpu.SMEM((tiling.rows, tiling.pitch(spec.experts)), jnp.int32)
    given = {"logits": logits, "bias": bias, "scale": scale}
    inputs = {name: x for name, x in given.items() if x is not None}

    def route_kernel(*refs: Ref, table: Ref = None) -> None:
        threads = (Emulated if interpret else Native)(tiling.rows)
        block = Block(spec, tiling, threads, threads.thread_index(), lax.axis_index("block"))
        block.route(refs[len(inputs) :], table, **dict(zip(inputs, refs, strict=False)))

    routed, indices, *shared = plgpu.kernel(
        route_kernel,
        out_type=outputs,
        scratch_types=scratch,
        grid=(pl.cdiv(tokens, tiling.rows),),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=0
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )(*inputs.values())
    return routed, indices, shared[0] if shared else jnp.zeros((tokens, 0), logits.dtype)


@dataclasses.dataclass(frozen=True)
class Block:
    """One warpgroup's work on its rows."""

    spec: Spec
    tiling: Tiling
    threads: Emulated
    thread: jax.Array
    number: jax.Array

    def route(
        self, outputs: tuple[Ref, ...], table: Ref, logits: Ref, bias: Ref = None, scale: Ref = None
    ) -> None:
        spec, threads = self.spec, self.threads
        tokens = logits.shape[0]
        row = self.number * self.tiling.rows + self.team
        # Teams past the last row repeat it, and store nothing.
        source = jnp.minimum(row, tokens - 1)

        def read(columns: jax.Array) -> jax.Array:
            return threads.load(logits, (threads.like(source, columns), columns)).astype(
                jnp.float32
            )

        # What does not depend on the choice is requested first, to wait for memory only once.
        factor: Any = spec.scale
        if scale is not None:
            factor *= threads.load(scale, (threads.constant([0]),)).astype(jnp.float32)
        slots = [self.deal(count) for count in (spec.k, spec.shared) if count]
        shared = [read(spec.experts + jnp.minimum(s, spec.shared - 1)) for s in slots[1:]]
        if bias is not None:
            bias = threads.load(
                bias, (self.run_starts(self.columns(turns=1)),), run=self.tiling.run
            )

        if table is None:
            keys, _, columns, softmax = self.score(logits, bias, 0)
            chosen = self.select_in_registers(keys, columns)
        else:
            softmax = self.fill_table(table, logits, bias)
            if spec.groups > 1:
                self.retire_losing_groups(table)
            chosen = self.select_by_chunk(table)

        used = [s < count for s, count in zip(slots, (spec.k, spec.shared), strict=False)]
        weights = self.finalize([read(chosen), *shared], used, softmax, factor)
        for ref, x, part in zip(
            outputs, (weights[0], chosen, weights[-1]), (0, 0, 1), strict=False
        ):
            rows = threads.like(row, x)
            where = used[part] & (rows < tokens)
            threads.store(ref, (rows, slots[part]), x.astype(ref.dtype), where=where)

    # Score

    def score(
        self, logits: Ref, bias: jax.Array | None, first_turn: int | jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array, Softmax]:
        """Keys for one batch of rows, with the block row and the column of each.

        Several teams join up and take their rows in turn: reads coalesce and the bias is reused.
        """
        spec, threads, tiling = self.spec, self.threads, self.tiling
        lanes, turns = tiling.score_lanes, tiling.batch
        columns = self.columns(turns)
        real = columns < spec.experts
        turn, place = np.indices((turns, len(columns) // turns)).reshape(2, -1)
        rows = threads.plus(_divide(self.thread, lanes) * tiling.turns + first_turn, turn)
        sources = self.number * tiling.rows + self.every(tiling.run, rows)
        index = jnp.minimum(sources, logits.shape[0] - 1), self.run_starts(columns)
        x = threads.load(logits, index, run=tiling.run).astype(jnp.float32)

        softmax: Softmax = ()
        if spec.scoring == "softmax":
            x = jnp.where(real, clip_finite(x), -jnp.inf)
            peak = threads.reduce("max", x, lanes=lanes, parts=turns)
            powers = threads.exp(x - threads.take(peak, turn))
            inverse = threads.reciprocal(threads.reduce("sum", powers, lanes=lanes, parts=turns))
            scores = powers * threads.take(inverse, turn)
            mine = (
                threads.plus((self.team & (tiling.turns - 1)) - first_turn, -np.arange(turns)) == 0
            )
            softmax = tuple(threads.reduce("sum", jnp.where(mine, v, 0)) for v in (peak, inverse))
        else:
            scores = threads.sigmoid(x)
        if bias is not None:
            scores += threads.take(bias, place)
        keys = jnp.where(real, to_key(threads.nan_to_lowest(scores)), RETIRED)
        return keys, rows, columns, softmax

    def fill_table(self, table: Ref, logits: Ref, bias: jax.Array | None) -> Softmax:
        threads, tiling = self.threads, self.tiling

        def one_batch(i: jax.Array, softmax: Softmax) -> Softmax:
            keys, rows, columns, found = self.score(logits, bias, i * tiling.batch)
            index = self.every(tiling.run, rows), self.every(tiling.run, columns)
            threads.store(table, index, keys, run=tiling.run)
            return tuple(map(jnp.add, softmax, found))

        zero = threads.constant([0]).astype(jnp.float32)
        start = (zero, zero) if self.spec.scoring == "softmax" else ()
        softmax = _loop(tiling.turns // tiling.batch, one_batch, start)
        scored = len(self.columns(turns=1)) * tiling.score_lanes
        if padding := table.shape[1] - scored:
            self.retire(table, scored + self.deal(padding))
        threads.sync_warp()
        return softmax

    def columns(self, turns: int) -> jax.Array:
        """The experts that a thread scores, once for each turn. The last may lie past the end."""
        lanes, run = self.tiling.score_lanes, self.tiling.run
        steps = pl.cdiv(self.spec.experts, lanes * run)
        _, step, offset = np.indices((turns, steps, run)).reshape(3, -1)
        return self.threads.plus((self.thread & (lanes - 1)) * run, step * lanes * run + offset)

    def run_starts(self, columns: jax.Array) -> jax.Array:
        run = self.tiling.run
        return jnp.minimum(self.every(run, columns), self.spec.experts - run)

    # Select

    def select_in_registers(self, keys: jax.Array, columns: jax.Array) -> jax.Array:
        def pop(keys: jax.Array) -> tuple[jax.Array, jax.Array]:
            column = self.first(keys, self.best(keys), columns)
            return self.without(keys, columns, column), column

        return self.collect(pop, keys)

    def select_by_chunk(self, table: Ref) -> jax.Array:
        threads, lanes, chunk = self.threads, self.tiling.lanes, self.tiling.chunk
        starts = self.deal(table.shape[1] // chunk) * chunk
        share = chunk // lanes  # of a chunk, for each lane
        run = min(share, VECTOR)

        # A maximum takes any order, so neighbouring lanes start in different banks.
        owner, piece = np.indices((len(starts), chunk // VECTOR)).reshape(2, -1)
        rotation = _divide(self.thread * chunk, BANKS)
        pieces = threads.take(starts, owner) + (
            threads.plus(rotation, piece) * VECTOR & (chunk - 1)
        )
        heads = threads.reduce("max", self.read_table(table, pieces, VECTOR), parts=len(starts))
        threads.sync_warp()

        def pop(state: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
            heads, best = state
            start = self.first(heads, best, starts)
            columns = threads.plus(start + self.lane * share, np.arange(share))
            keys = self.read_table(table, self.every(run, columns), run)
            column = self.first(keys, best, columns)
            self.retire(table, column)  # by every lane, so that none has to wait for another
            # These two searches are independent, so their shuffles overlap.
            elsewhere = self.best(self.without(heads, starts, start))
            runner_up = self.best(self.without(keys, columns, column))
            heads = jnp.where(
                starts == threads.like(start, heads), threads.like(runner_up, heads), heads
            )
            return (heads, jnp.maximum(elsewhere, runner_up)), column

        return self.collect(pop, (heads, self.best(heads)))

    def retire_losing_groups(self, table: Ref) -> None:
        """Lanes take whole groups: they score them, rank them, and wipe those that lost."""
        spec, threads = self.spec, self.threads
        groups = self.deal(spec.groups)
        real = groups < spec.groups
        starts = jnp.minimum(groups, spec.groups - 1) * spec.group_size
        run = math.gcd(spec.group_size, VECTOR)
        pieces = spec.group_size // run
        rotation = threads.like(lax.rem(self.thread, np.int32(pieces)), starts)  # spreads the banks

        def piece(i: jax.Array) -> jax.Array:
            turned = rotation + i
            return starts + jnp.where(turned < pieces, turned, turned - pieces) * run

        def keep_best_two(i: jax.Array, best_two: tuple[Any, Any]) -> tuple[Any, Any]:
            first, second = best_two
            keys = self.read_table(table, piece(i), run)
            for offset in range(run):
                key = threads.take(keys, range(offset, len(keys), run))
                second = jnp.maximum(second, jnp.minimum(first, key))
                first = jnp.maximum(first, key)
            return first, second

        def pop(_: jax.Array, keys: jax.Array) -> jax.Array:
            winner = self.first(keys, self.best(keys), groups)
            return self.without(keys, groups, winner)

        nothing = threads.constant([RETIRED] * len(groups))
        first, second = _loop(pieces, keep_best_two, (nothing, nothing))
        keys = to_key(threads.nan_to_lowest(from_key(first) + from_key(second)))
        lost = _loop(spec.top_groups, pop, jnp.where(real, keys, RETIRED)) != RETIRED
        threads.sync_warp()
        _loop(pieces, lambda i, _: self.retire(table, piece(i), run, lost), None)
        threads.sync_warp()

    def collect(self, pop: Callable[[Any], tuple[Any, jax.Array]], state: Any) -> jax.Array:
        """Pops k columns, and deals them to the team in that order."""
        slots = self.deal(self.spec.k)

        def one_round(i: jax.Array, carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
            state, column = pop(carry[0])
            return state, jnp.where(slots == i, self.threads.like(column, slots), carry[1])

        start = state, self.threads.constant([0] * len(slots))
        unroll = isinstance(self.threads, Native)  # the interpreter would only trace more
        return lax.fori_loop(np.int32(0), np.int32(self.spec.k), one_round, start, unroll=unroll)[1]

    def best(self, keys: jax.Array) -> jax.Array:
        return self.threads.reduce("max", keys, lanes=self.tiling.lanes)

    def first(self, keys: jax.Array, wanted: jax.Array, labels: jax.Array) -> jax.Array:
        """The team's lowest label whose key is `wanted`."""
        found = jnp.where(keys == self.threads.like(wanted, keys), labels, NOWHERE)
        return self.threads.reduce("min", found, lanes=self.tiling.lanes)

    def without(self, keys: jax.Array, labels: jax.Array, label: jax.Array) -> jax.Array:
        # The scalar goes last: as the first choice, Mosaic would make the result unsigned.
        return jnp.where(labels != self.threads.like(label, keys), keys, RETIRED)

    def read_table(self, table: Ref, columns: jax.Array, run: int) -> jax.Array:
        return self.threads.load(table, (self.threads.like(self.team, columns), columns), run=run)

    def retire(
        self, table: Ref, columns: jax.Array, run: int = 1, where: jax.Array | None = None
    ) -> None:
        retired = self.threads.constant([RETIRED] * len(columns) * run)
        index = self.threads.like(self.team, columns), columns
        self.threads.store(table, index, retired, run=run, where=where)

    # Finalise

    def finalize(
        self, logits: list[jax.Array], used: list[jax.Array], softmax: Softmax, factor: Any
    ) -> list[jax.Array]:
        """Weights for the chosen logits and, if there are any, the shared ones."""
        threads, lanes = self.threads, self.tiling.lanes
        xs = [jnp.where(u, clip_finite(x), -jnp.inf) for x, u in zip(logits, used, strict=True)]

        def over_row(op: str, combine: Callable[..., Any], parts: list[jax.Array]) -> jax.Array:
            own = functools.reduce(combine, [threads.reduce(op, part) for part in parts])
            return threads.reduce(op, own, lanes=lanes)

        def peak() -> jax.Array:
            return from_key(over_row("max", jnp.maximum, [to_key(x) for x in xs]))

        if softmax:
            shift, inverse = softmax
            if self.spec.renormalize:
                shift = peak()
            gates = [threads.exp(x - threads.like(shift, x)) * threads.like(inverse, x) for x in xs]
        elif self.spec.renormalize:
            # sigmoid(x) / exp(shift): the largest is at least 1/2, however far all would underflow.
            shift = jnp.minimum(peak(), 0)
            shifts = [threads.like(shift, x) for x in xs]
            gates = [
                threads.reciprocal(threads.exp(s) + threads.exp(s - x))
                for x, s in zip(xs, shifts, strict=True)
            ]
        else:
            gates = [threads.sigmoid(x) for x in xs]
        if self.spec.renormalize:
            factor *= threads.reciprocal(over_row("sum", jnp.add, gates))
        return [
            g * (factor if isinstance(factor, float) else threads.like(factor, g)) for g in gates
        ]

    # Who holds what

    @property
    def team(self) -> jax.Array:
        """The row of the block that this thread selects for."""
        return _divide(self.thread, self.tiling.lanes)

    @property
    def lane(self) -> jax.Array:
        return self.thread & (self.tiling.lanes - 1)

    def deal(self, count: int) -> jax.Array:
        """0 .. count - 1 dealt round the team, running on past the end until the hands are even."""
        return self.threads.plus(self.lane, np.arange(0, count, self.tiling.lanes))

    def every(self, nth: int, x: jax.Array) -> jax.Array:
        return self.threads.take(x, range(0, len(x), nth))


def _divide(x: jax.Array, power_of_two: int) -> jax.Array:
    return x >> (power_of_two.bit_length() - 1)


def _loop(count: int, body: Callable[[jax.Array, Any], Any], start: Any) -> Any:
    return lax.fori_loop(np.int32(0), np.int32(count), body, start)
