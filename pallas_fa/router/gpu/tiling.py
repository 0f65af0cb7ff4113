"""How the router kernel spreads rows over threads. It affects speed only."""

from __future__ import annotations

import dataclasses
import math

from pallas_fa.router.gpu.threads import THREADS, WARP
from pallas_fa.router.problem import Spec

VECTOR = 4  # 32-bit words in the widest load or store
_LOADS = 32  # logits that a thread has in flight


@dataclasses.dataclass(frozen=True)
class Tiling:
    lanes: int  # the team of threads that selects one row's experts
    chunk: int  # neighbouring experts that one register stands for; 1 needs no shared memory
    score_lanes: int  # the threads that read and score a row together
    run: int  # neighbouring logits that a thread reads at once
    batch: int  # rows that those threads score at once

    @property
    def turns(self) -> int:
        """Rows that they score in all."""
        return self.score_lanes // self.lanes

    @property
    def rows(self) -> int:
        """Rows per block."""
        return THREADS // self.lanes

    def pitch(self, experts: int) -> int:
        """A row's length in shared memory: whole chunks for each lane, whole runs when scoring."""
        step = max(self.lanes * self.chunk, self.score_lanes * self.run)
        return math.ceil(experts / step) * step


def make_tiling(spec: Spec, lanes: int, chunk: int) -> Tiling:
    score_lanes = lanes if chunk == 1 else max(lanes, min(WARP, _power_of_two(spec.experts)))
    per_lane = _power_of_two(spec.experts / score_lanes)
    batch = min(score_lanes // lanes, max(1, _LOADS // per_lane))
    run = math.gcd(min(VECTOR, per_lane), spec.experts, spec.shared)
    return Tiling(lanes, chunk, score_lanes, run, batch)


def choose_tiling(spec: Spec, tokens: int) -> Tiling:
    """Few rows wait on latency and get a warp each. Many share a warp, for fewer instructions."""
    if spec.groups == 1 and tokens <= min(2048, 2**19 // spec.experts):
        return make_tiling(spec, WARP, 1)
    if spec.experts > 512:
        return make_tiling(spec, 16, 16)
    if spec.experts <= 128 and tokens >= 16384:
        return make_tiling(spec, 2, 4 if spec.experts <= 16 else 8)
    return make_tiling(spec, 8 if spec.experts > (64 if tokens < 8192 else 256) else 4, 16)


def _power_of_two(at_least: float) -> int:
    return 1 << (math.ceil(at_least) - 1).bit_length()
