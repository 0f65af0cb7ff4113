"""The tensors of a call as the kernels address them: always four axes, never a transposed copy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_fa._gpu.gmem import Slice
from pallas_fa._gpu.launch import round_up
from pallas_fa._gpu.types import Index, Ref
from pallas_fa.attention.gpu.scheduler.tile_scheduler import AnyWorkTile
from pallas_fa.attention.layouts import nz_to_bnbd

ALIGNMENT = 8  # elements: TMA needs rows that are multiples of 16 bytes
SMEM_BYTES = 225 << 10  # of a block's 227 KiB; alignment and the barriers take one each


def heads_first(layout: str) -> bool:
    return layout in ("BNSD", "PA_BNBD", "PA_NZ", "PA_NZ_TOKENS")


def for_kernel(x: jax.Array, layout: str) -> jax.Array:
    """A view of `x`. Only PA_NZ_TOKENS and head dims that are no multiple of 8 are copied."""
    if layout == "PA_NZ":  # the pieces of a head's channels count as heads
        return x.reshape(x.shape[0], -1, *x.shape[3:])
    if layout == "PA_NZ_TOKENS":
        x = nz_to_bnbd(layout, x)
    if layout == "TND":
        x = x[None]
    missing = round_up(x.shape[3], ALIGNMENT) - x.shape[3]
    return jnp.pad(x, [(0, 0)] * 3 + [(0, missing)]) if missing else x


def row_stats_for_kernel(x: jax.Array) -> jax.Array:
    """The LSE, or an array shaped like it, as (batch, head, token, 1)."""
    return x.reshape(-1, *x.shape[-2:], 1)


def from_kernel(x: jax.Array, layout: str, head_dim: int) -> jax.Array:
    return (x[0] if layout == "TND" else x)[..., :head_dim]


class Rows(NamedTuple):
    """`tokens` x `heads` rows of a work tile's sequence. Tokens from `stop` on do not exist."""

    work: AnyWorkTile
    token: Index
    stop: Index
    head: Index
    tokens: int
    heads: int = 1

    def of_queries(self, ref: Ref, layout: str) -> Slice:
        return self._in(ref, layout, self.work.q_start, heads_first(layout))

    def of_keys(self, ref: Ref, layout: str) -> Slice:
        return self._in(ref, layout, self.work.kv_start, heads_first(layout))

    def of_row_stats(self, ref: Ref, layout_q: str) -> Slice:
        """In an array from `row_stats_for_kernel`."""
        return self._in(ref, layout_q, self.work.q_start, True)

    def _in(self, ref: Ref, layout: str, start: Index, by_head: bool) -> Slice:
        batch, start = (0, start) if layout == "TND" else (self.work.sequence, 0)
        token, count = start + self.token, self.stop - self.token
        return Slice(ref, by_head, batch, token, self.head, count, self.tokens, self.heads)
