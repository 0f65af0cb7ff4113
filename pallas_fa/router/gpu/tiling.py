"""How the router kernel maps rows to threads. It affects speed only."""

import dataclasses
import math

from jax.experimental import pallas as pl

from pallas_fa._gpu.launch import WARP_THREADS, WARPGROUP_THREADS, round_up
from pallas_fa._gpu.threads import MAX_VEC_SIZE
from pallas_fa.router.problem import Spec

_LOADS_IN_FLIGHT = 32  # logits per thread


@dataclasses.dataclass(frozen=True)
class Tiling:
    lanes: int  # threads in the subwarp that selects one row's experts
    chunk: int  # adjacent experts whose maximum one register holds; 1 needs no SMEM
    score_lanes: int  # threads that load and score a row together
    vec_size: int  # adjacent logits in one load
    batch: int  # rows that those threads score at once
    group_lanes: int = 0  # with groups and no SMEM, the threads that hold one group

    @property
    def score_rows(self) -> int:
        """Rows that one set of `score_lanes` threads scores in all."""
        return self.score_lanes // self.lanes

    @property
    def rows(self) -> int:
        """Rows per block."""
        return WARPGROUP_THREADS // self.lanes

    def pitch(self, experts: int) -> int:
        """A row's length in SMEM: whole chunks for each lane, and whole vectors when scoring."""
        return round_up(experts, max(self.lanes * self.chunk, self.score_lanes * self.vec_size))


def make_tiling(spec: Spec, lanes: int, chunk: int) -> Tiling:
    widest = min(WARP_THREADS, pl.next_power_of_2(spec.experts))
    score_lanes = lanes if chunk == 1 else max(lanes, widest)
    per_lane = pl.next_power_of_2(pl.cdiv(spec.experts, score_lanes))
    batch = min(score_lanes // lanes, max(1, _LOADS_IN_FLIGHT // per_lane))
    vec_size = math.gcd(min(MAX_VEC_SIZE, per_lane), spec.experts, spec.shared)
    return Tiling(lanes, chunk, score_lanes, vec_size, batch)


def _in_registers(spec: Spec) -> Tiling:
    if spec.groups == 1:
        return make_tiling(spec, WARP_THREADS, 1)
    group_lanes = WARP_THREADS // pl.next_power_of_2(spec.groups)
    per_lane = pl.next_power_of_2(pl.cdiv(spec.group_size, group_lanes))
    vec_size = math.gcd(min(MAX_VEC_SIZE, per_lane), spec.group_size, spec.shared)
    return Tiling(WARP_THREADS, 1, WARP_THREADS, vec_size, 1, group_lanes)


def choose_tiling(spec: Spec, tokens: int) -> Tiling:
    """Few rows are latency-bound and get a warp each. Many share a warp, for fewer instructions."""
    if spec.groups <= WARP_THREADS and tokens <= min(2048, 2**19 // spec.experts):
        return _in_registers(spec)
    if spec.experts > 512:
        return make_tiling(spec, 16, 16)
    if spec.experts <= 128 and tokens >= 16384:
        return make_tiling(spec, 2, 4 if spec.experts <= 16 else 8)
    return make_tiling(spec, 8 if spec.experts > (64 if tokens < 8192 else 256) else 4, 16)
