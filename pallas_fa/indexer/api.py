"""The front door of `lightning_indexer`: it checks a call, and reduces its layouts to one."""

import functools
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pallas_fa import _op, backends, sharding
from pallas_fa.attention import layouts, problem
from pallas_fa.attention.arguments import check_arguments, flag
from pallas_fa.attention.lengths import MAX_OFFSET, Lengths, as_array, is_int
from pallas_fa.attention.options import Options
from pallas_fa.attention.sparse import Places
from pallas_fa.indexer.problem import Keys, Queries, count_sequences

BACKENDS = {name: f"pallas_fa.indexer.{name}" for name in ("gpu", "xla")}
DTYPES = ("float16", "bfloat16", "float8_e4m3fn", "float32")
KERNEL_LIMITS = {"top_k": 4096, "heads": 128, "the head dim": 256, "the number of keys": 1 << 19}


class Spec(NamedTuple):
    top_k: int
    max_kv: int
    layout_q: str
    layout_kv: str


def lightning_indexer(
    q: ArrayLike,
    k: ArrayLike,
    weights: ArrayLike,
    top_k: int,
    *,
    causal: bool = True,
    ratio: int = 1,
    q_offset: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    layout: str = "BSND",
    layout_kv: str | None = None,
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_kv: ArrayLike | None = None,
    seqused_q: ArrayLike | None = None,
    seqused_kv: ArrayLike | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    block_table: ArrayLike | None = None,
    backend: str = "auto",
    interpret: bool = False,
) -> jax.Array:
    """Each query's best keys by sum_n weights[n] * relu(q[n] . k[j]): sparse attention's choice.

    Scores are float32, and exist for a chunk of queries at a time. Of keys with equal scores the
    earlier is chosen.

    Args:
      q: in `layout`. float16, bfloat16, float8_e4m3fn or (on "xla") float32.
      k: in `layout_kv`, with one head and q's dtype.
      weights: any float dtype, shaped like q without its last axis. They may be negative. An FP8
        q's scale belongs in them.
      top_k: how many keys to choose. It may be more than there are.
      causal: a query at position p sees key j where (j + 1) * ratio <= p + 1.
      ratio: the tokens that each key was compressed from. The keys' lengths count keys.
      q_offset: int or int32[B]; query i is at p = i + q_offset. The default is Lkv * ratio - Lq,
        which is right only if the last query ends a key's group.
      k_scale: for an FP8 k, real = stored * scale. float32: a scalar, or one for each key, shaped
        like k with a last axis of 1 or without it.
      backend: "gpu", "xla" or "auto".
      The rest are `flash_attention`'s.

    Returns:
      int32 (B, Sq, top_k), or (T, top_k) for TND, as `latent_attention` takes them: the positions
      of the chosen keys in their sequence, in any order, and then -1s. Padding rows are all -1.
    """
    q, k = backends.check_array("q", q), backends.check_array("k", k)
    weights, causal = as_array("weights", weights), flag("causal", causal)
    _check(q, k, weights, top_k, ratio)
    if isinstance(k_scale, jax.Array | np.ndarray) and k_scale.shape == k.shape[:-1]:
        k_scale = k_scale[..., None]
    options = Options(
        causal=causal and ratio == 1,  # for the check of the pages that a query sees
        q_offset=q_offset,
        k_scale=k_scale,
        layout=layout,
        layout_kv=layout_kv,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_kv=cu_seqlens_kv,
        seqused_q=seqused_q,
        seqused_kv=seqused_kv,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_kv=max_seqlen_kv,
        block_table=block_table,
    )
    wide_q = q if q.dtype.itemsize > 1 else jax.ShapeDtypeStruct(q.shape, jnp.bfloat16)
    shapes, aux = check_arguments(wide_q, k, k, options)
    scale, table = map(aux.arrays.get, ("k_scale", "block_table"))
    if shapes.heads_kv != 1:
        raise ValueError(f"k has {shapes.heads_kv} heads (shape {k.shape}); it must have one")
    if scale is not None and scale.ndim == 2 and scale.size > 1:
        raise ValueError("k_scale varies by channel; it must be a scalar, or one for each key")
    if shapes.max_kv * int(ratio) > MAX_OFFSET:
        raise ValueError(f"ratio={ratio} times {shapes.max_kv} keys must be at most {MAX_OFFSET}")
    with backends.own_settings(), backends.beside(q):
        rule = int(ratio) if causal else None, q_offset is None
        sequence, visible, starts = _rows(shapes, *rule, aux.lengths)
        q, k, weights, scale = lax.stop_gradient((q, k, weights, scale))
    arrays = Queries(q, weights, sequence, visible), Keys(k, scale, table, starts)
    spec = Spec(int(top_k), shapes.max_kv, shapes.layout_q, shapes.layout_kv)
    trivial = not (top_k and shapes.batch and shapes.max_q and shapes.max_kv)
    return INDEXER(spec, *arrays, backend=backend, interpret=interpret, trivial=trivial)


def _check(q: Any, k: Any, weights: Any, top_k: object, ratio: object) -> None:
    if q.dtype.name not in DTYPES:
        raise ValueError(f"q has dtype {q.dtype}; it must be one of {', '.join(DTYPES)}")
    if k.dtype != q.dtype:
        raise ValueError(f"k has dtype {k.dtype}; it must be {q.dtype}, like q")
    if weights.shape != q.shape[:-1] or not jnp.issubdtype(weights.dtype, jnp.floating):
        raise ValueError(
            f"weights is {weights.dtype}{list(weights.shape)}; it must be floats shaped like q "
            f"without its last axis, {q.shape[:-1]}"
        )
    for name, value, least in (("top_k", top_k, 0), ("ratio", ratio, 1)):
        if not is_int(value) or value < least:
            raise ValueError(
                f"{name}={value!r} must be a Python integer (static under jit), {least} or more"
            )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _rows(
    shapes: problem.Spec, ratio: int | None, aligned: bool, lengths: Lengths
) -> tuple[jax.Array | None, jax.Array, jax.Array | None]:
    """For each query its sequence, and the keys that it sees; and where ragged keys start.

    A `ratio` of None hides no key. If `aligned`, the last query is at the last key's last token.
    """
    sequences, ragged = lengths.sequences(shapes), shapes.layout_q == "TND"
    starts = jnp.asarray(sequences.kv_start) if shapes.layout_kv == "TND" else None
    if ragged and not shapes.batch:
        zeros = jnp.zeros(shapes.extent_q, jnp.int32)
        return zeros, zeros, starts
    sequence, token, own = places = Places.of(shapes, sequences)
    visible = own.kv_len
    if ratio is not None:
        position = token + (own.kv_len * ratio - own.q_len if aligned else own.offset)
        visible = jnp.clip((position + 1) // ratio, 0, visible)
    return sequence if ragged else None, jnp.where(places.real, visible, 0), starts


def _unsupported(
    backend: str, spec: Spec, queries: Queries[jax.Array], keys: Keys[jax.Array]
) -> str | None:
    if backend == "xla":
        return None
    if queries.q.dtype == jnp.float32:
        return "q has dtype float32, and the kernel takes 16-bit floats and float8_e4m3fn"
    page_size = layouts.logical_shape(spec.layout_kv, keys.k.shape)[1]
    if keys.block_table is not None and page_size % 16:
        return f"it has block size {page_size}, and the kernel takes multiples of 16"
    sizes = spec.top_k, *layouts.logical_shape(spec.layout_q, queries.q.shape)[2:], spec.max_kv
    for (name, limit), size in zip(KERNEL_LIMITS.items(), sizes, strict=True):
        if size > limit:
            return f"{name} is {size}, and the kernel takes at most {limit}"
    return None


def _labels(spec: Spec, _: object, keys: Keys[jax.Array]) -> tuple[tuple[object, ...], str]:
    """The batch and the queries may be sharded."""
    own = sharding.whole(keys)
    if spec.layout_q == "TND":
        return (Queries("q..", "q.", "q", "q"), own), "q."
    if keys.block_table is not None:
        own = own._replace(block_table="b.")
    else:
        by_key = keys.scale is not None and keys.scale.ndim > 2
        own = own._replace(k="b...", scale="b..." if by_key else own.scale)
    q = "bq.." if spec.layout_q == "BSND" else "b.q."
    return (Queries(q, q[:-1], None, "bq"), own), "bq."


def _forward(
    module: ModuleType,
    spec: Spec,
    queries: Queries[jax.Array],
    keys: Keys[jax.Array],
    interpret: bool,
) -> jax.Array:
    (q, weights, sequence, visible), (k, scale, *_) = queries, keys
    if not (spec.top_k and spec.max_kv and visible.size and count_sequences(keys)):
        return jnp.full((*visible.shape, spec.top_k), -1, jnp.int32)
    if spec.layout_q == "BNSD":
        q, weights = q.swapaxes(1, 2), weights.swapaxes(1, 2)
    if sequence is None:
        sequence = jnp.arange(visible.size) // visible.shape[1]
    if spec.layout_kv.startswith("PA_NZ"):
        k = layouts.nz_to_bnbd(spec.layout_kv, k)
    by_key = layouts.logical_shape(spec.layout_kv, keys.k.shape)[:2]
    if scale is not None and scale.ndim == 2:  # of a factor for all keys, only the sign matters
        q, scale = (q.astype(jnp.float32) * jnp.sign(scale[0, 0])).astype(q.dtype), None
    q = q.reshape(-1, *q.shape[-2:])
    queries = Queries(
        q, weights.astype(jnp.float32).reshape(q.shape[:2]), sequence, visible.ravel()
    )
    scale = None if scale is None else scale.reshape(by_key)
    keys = keys._replace(k=k.reshape(*by_key, -1), scale=scale)
    chosen = module.choose_keys(queries, keys, spec.top_k, spec.max_kv, interpret)
    return chosen.reshape(*visible.shape, spec.top_k)


INDEXER = _op.Op(
    "lightning_indexer", BACKENDS, _op.Pass(_op.by_axes(_labels), _unsupported, _forward)
)
