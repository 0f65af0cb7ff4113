"""The shape of a tile of forward work. It affects speed, and never which keys a query sees."""

import dataclasses
import math

from pallas_fa.attention.gpu.scheduler.block_lists import BlockShape
from pallas_fa.attention.problem import MAX_HEAD_DIM, Spec

CONSUMER_ROWS = 64  # one warpgroup's rows
SHORT_ROW = 256  # keys
_DECODE_TOKENS = 8  # the mean length up to which a ragged batch is a decode, whatever its `max_q`
# A step's time by the number of warpgroups, in matmuls: a lone one cannot hide its softmax.
_STEP_TIME = {1: 1.45, 2: 2.0, 3: 2.7}
_CLUSTER_STEP_TIME = 1.3  # of latent attention, when two thread blocks share each load


@dataclasses.dataclass(frozen=True)
class Tiling:
    num_consumers: int  # warpgroups in a thread block, each with its own 64 rows
    heads: int  # query heads of one KV head, packed into the rows of a tile (GQA packing)
    block_n: int  # keys in a block
    cluster: int = 1  # thread blocks that run a tile together, and share its K and V by multicast
    in_waves: bool = False  # SMs take neighbouring tiles together, though each is a decode

    @property
    def consumer_heads(self) -> int:
        return min(self.heads, CONSUMER_ROWS)

    @property
    def consumer_tokens(self) -> int:
        return CONSUMER_ROWS // self.consumer_heads

    @property
    def block_m(self) -> int:
        """The tokens in a tile, each with a row for each of its `heads`."""
        rows = self.cluster * self.num_consumers * self.consumer_tokens * self.consumer_heads
        return rows // self.heads

    def num_clusters(self, num_sms: int) -> int:
        """What a plan shares the tiles among: SMs, or clusters of them."""
        return max(num_sms // self.cluster, 1)

    @property
    def block_shape(self) -> BlockShape:
        return BlockShape(self.block_m, self.heads, self.block_n)

    def is_decode(self, spec: Spec) -> bool:
        """Whether a sequence's queries fit in one tile, with few exceptions or none."""
        few = spec.layout_q == "TND" and spec.extent_q <= _DECODE_TOKENS * spec.batch
        return few or spec.max_q <= self.block_m

    def shares_keys(self, spec: Spec) -> bool:
        """Whether tiles read the same keys, as a rule."""
        return self.in_waves or not self.is_decode(spec) or spec.group > self.heads

    def streams_keys(self, spec: Spec) -> bool:
        """Whether the kernel just waits for TMA to bring each key once."""
        return self.num_consumers == 1 and not (self.shares_keys(spec) or dequantises_kv(spec))


def has_small_pages(spec: Spec) -> bool:
    """Whether a page may end inside a run of 16 keys, so that each key is looked up."""
    return bool(spec.page_size and spec.page_size % 16)


def gathers_kv(spec: Spec) -> bool:
    """Whether `dequantises_kv`'s producers have nothing to convert, and so copy with cp.async."""
    return has_small_pages(spec) and spec.kv_dtype is None


def dequantises_kv(spec: Spec) -> bool:
    """Whether K and V pass through a producer's registers: 8-bit ones, and others as if so."""
    return spec.kv_dtype is not None or spec.layout_kv == "PA_NZ" or has_small_pages(spec)


def is_wide(spec: Spec) -> bool:
    """Whether the latent kernel runs the call, since one warpgroup cannot hold a tile's output."""
    return spec.latent or max(spec.head_dim, spec.head_dim_v) > MAX_HEAD_DIM


def choose_tiling(spec: Spec, num_sms: int) -> Tiling:
    """The tiling whose tiles, in waves over the SMs, take the least time."""
    block_n = 128 if spec.head_dim_v <= 128 and spec.head_dim <= 192 else 64 if spec.paged else 80
    # Short rows mostly fill and drain the pipeline, which small blocks do sooner. But the block
    # size changes a row's bits, and `max_kv` depends on the batch.
    if spec.max_kv <= SHORT_ROW and not spec.deterministic:
        block_n = 64
    widest = max(spec.head_dim, spec.head_dim_v)
    if widest > 128 and (is_wide(spec) or spec.bias_shape or dequantises_kv(spec)):
        block_n = 64  # these need the SMEM or the registers
    max_consumers = 1 if is_wide(spec) else 2 if widest > 64 or dequantises_kv(spec) else 3
    typical, ragged = spec.max_q, spec.layout_q == "TND"
    if ragged:
        typical = min(typical, math.ceil(spec.extent_q / max(spec.batch, 1)))
    mean_share = 1.0  # a tile's blocks, of those that the longest has
    if spec.causal and spec.left is None and spec.max_kv:
        mean_share -= max(min(typical, spec.max_kv) - block_n, 0) / (2 * spec.max_kv)

    def time(tiling: Tiling) -> tuple[float, int]:
        per_sequence: float = math.ceil(typical / tiling.block_m)
        if ragged and spec.max_q > tiling.block_m:
            per_sequence = max(typical / tiling.block_m + 0.5, 1)
        waves = spec.batch * spec.heads_q // tiling.heads * per_sequence / num_sms
        waves *= tiling.cluster
        if spec.max_kv <= 16 * block_n:  # longer rows are split to fill the last wave
            waves = max(math.ceil(waves) * mean_share, 1)
        step = _STEP_TIME[tiling.num_consumers] if tiling.cluster == 1 else _CLUSTER_STEP_TIME
        return waves * step, -tiling.heads

    packs = [heads for heads in range(1, CONSUMER_ROWS + 1) if spec.group % heads == 0]
    options = [Tiling(n, heads, block_n) for n in range(1, max_consumers + 1) for heads in packs]
    if is_wide(spec) and not dequantises_kv(spec):
        packs += [2 * CONSUMER_ROWS] * (spec.group % (2 * CONSUMER_ROWS) == 0)
        options += [Tiling(1, heads, block_n, cluster=2) for heads in packs]
    best = min(options, key=time)
    if best.streams_keys(spec) and widest > 64 and not spec.deterministic:
        best = dataclasses.replace(best, block_n=64)  # HBM delivers more with less in flight
    return best
