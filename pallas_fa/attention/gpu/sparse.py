"""The forward pass with `indices`, as a call of the latent kernel.

Each query becomes a sequence of one token, whose keys are the slots of its list. Those lengths are
static, so the plan is too, and the kernel skips the blocks after a list's last used slot.
"""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_fa import backends
from pallas_fa._gpu.launch import ROWS, round_up
from pallas_fa._math import cdiv
from pallas_fa.attention import sparse
from pallas_fa.attention.gpu import latent
from pallas_fa.attention.gpu.cache import Cache
from pallas_fa.attention.gpu.key_lists import BLOCK_KEYS, KeyLists
from pallas_fa.attention.gpu.latent_producer import PARTS, Inputs
from pallas_fa.attention.gpu.planned import Planned
from pallas_fa.attention.gpu.scheduler.plan import make_plan, useful_sms
from pallas_fa.attention.gpu.scheduler.tiling import Tiling
from pallas_fa.attention.lengths import FullLengths
from pallas_fa.attention.problem import Operands, Spec

_LEAST_BLOCKS = 2  # in a split: with one, loading Q and storing the partial result take longer
_WHOLE_WAVES = 4  # from so many on, SMs take neighbouring queries, which choose much the same keys
_MERGE_BLOCKS = 3  # what a merge through global memory costs
# A cluster's size: what its merge costs, and the share of the SMs that such clusters always fill,
# though none spans two GPCs. Larger ones trade their results too slowly.
_CLUSTERS = {2: (1.0, 1.0), 4: (1.5, 0.9)}


def tile_heads(heads: int) -> int:
    """The most heads of one query that fit a tile and divide them all."""
    return max(n for n in range(1, ROWS + 1) if heads % n == 0)


def _cluster_splits(tiles: int, blocks: int, num_sms: int) -> int:
    """How many thread blocks should split each tile and merge it in their SMEM; else 1."""
    split = max(cdiv(tiles * blocks, num_sms), _LEAST_BLOCKS) + _MERGE_BLOCKS
    costs: dict[int, float] = {1: min(split, cdiv(tiles, num_sms) * blocks)}
    for size, (merge, share) in _CLUSTERS.items():
        if tiles * size <= share * num_sms:
            costs[size] = cdiv(blocks, size) + merge
    return min(costs, key=costs.__getitem__)


def _for_kernel(spec: Spec, cache: sparse.FlatCache, widens: bool) -> Cache[jax.Array]:
    """What the producer cannot widen, XLA does first, for the whole cache."""
    values, scale = cache
    if values.dtype == spec.dtype or (widens and (scale is None or PARTS % scale.shape[1] == 0)):
        return Cache(values, scale)
    return Cache(cache.read(jnp.arange(len(values))).astype(spec.dtype))


def sparse_fwd(
    spec: Spec, q: jax.Array, kv: jax.Array, operands: Operands, interpret: bool
) -> tuple[jax.Array, jax.Array | None]:
    latent_cache, *rope_cache = sparse.flat_caches(spec, kv, operands)
    lists = KeyLists.of(spec, operands, len(latent_cache.values))
    queries, slots = lists.queries, round_up(lists.slots, BLOCK_KEYS)
    flat = dataclasses.replace(
        spec,
        batch=queries,
        extent_q=1,
        max_q=1,
        extent_kv=slots,
        max_kv=slots,
        layout_q="BSND",
        layout_kv="BSND",
        layout_out="BSND",
        page_size=None,
        causal=False,
        left=None,
        right=None,
        traced_window=False,
        by_depth=False,
    )
    heads, num_sms = tile_heads(spec.heads_q), backends.num_sms(interpret)
    tiles = queries * spec.heads_q // heads
    may_cluster = not (interpret or spec.deterministic)
    splits = _cluster_splits(tiles, slots // BLOCK_KEYS, num_sms) if may_cluster else 1
    in_waves = tiles >= _WHOLE_WAVES * num_sms
    num_sms = min(num_sms, max(tiles * slots // (_LEAST_BLOCKS * BLOCK_KEYS), tiles))
    tiling, lengths = Tiling(1, heads, BLOCK_KEYS, in_waves=in_waves), FullLengths(None, 0)
    sequences = lengths.sequences(flat)
    num_sms = tiles if splits > 1 else useful_sms(flat, tiling, num_sms)
    plan = make_plan(flat, sequences, num_sms, tiling, split_kv=splits == 1)
    planned = Planned.of(flat, plan, Operands(sequences, lengths), interpret)
    q, *q_rope = (x.reshape(-1, x.shape[2]) for x in sparse.flat_queries(spec, q, operands))
    inputs = Inputs(
        q,
        q_rope[0] if q_rope else None,
        _for_kernel(spec, latent_cache, widens=True),
        _for_kernel(spec, rope_cache[0], widens=False) if rope_cache else None,
        None,
        planned.scores,
        operands.sinks,
        lists,
    )
    out, lse = latent.launch(planned, inputs, splits)
    lse = None if lse is None else sparse.finish_lse(spec, operands, lse)
    return sparse.in_layout(spec, out[:, 0], spec.layout_out), lse
