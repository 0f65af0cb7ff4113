"""`jax.nn.dot_product_attention` and Flax's `attention_fn`, on `flash_attention`."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from pallas_fa import backends
from pallas_fa.attention import arguments, dropout, operands
from pallas_fa.attention.api import run_attention
from pallas_fa.attention.lengths import as_array, as_ints, is_int
from pallas_fa.attention.problem import MAX_WINDOW_SIDE, Array
from pallas_fa.attention.transforms import BACKENDS

_DTYPES = (*arguments.DTYPES, "float64")
# JAX gives a masked key this score instead of -inf, which shows in the rows that see no key.
_MASKED_SCORE = np.float32(-0.7 * np.finfo(np.float32).max)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
    backend: str = "auto",
    interpret: bool = False,
    deterministic: bool | None = None,
    dtype: DTypeLike | None = None,
    precision: object = None,
    dropout_rate: float = 0.0,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = True,
    module: Any = None,
    qk_attn_weights_einsum: object = None,
    attn_weights_value_einsum: object = None,
) -> Any:
    """The arguments and results of `jax.nn.dot_product_attention`; also a Flax `attention_fn`.

    JAX's conventions hold where they differ from `flash_attention`'s: masks align top-left, a row
    that sees no key is the mean of all the values, and lengths beyond the arrays are accepted.

    Args:
      query: (..., T, N, H), with any number of batch axes.
      key, value: (..., S, K, H), where K divides N. value's H may differ.
      bias: added to the scaled scores, broadcast to (..., N, T, S). It has a gradient.
      mask: bool, True = attend, broadcast to (..., N, T, S).
      scale: None is 1/sqrt(H). A traced one multiplies the query, which rounds it once more.
      is_causal: query i sees the keys j <= i.
      query_seq_lengths, key_value_seq_lengths: int32, one for each sequence.
      local_window_size: (left, right) keeps i - left <= j <= i + right; an int is both sides.
      implementation: None, or "xla" for `backend="xla"`.
      return_residual: also return the LSE, (..., T, N) in the output's dtype, with no gradient.
      backend, interpret: as for `flash_attention`.
      deterministic: Flax's switch for dropout. Flax always passes it, and so gets its own rules:
        query, key and value are promoted to one dtype, and a mask may be 0/1 in any dtype.
      dtype: casts query, key and value.
      precision: unused, since multiplications are exact and sums are float32.
      dropout_rate, dropout_rng, broadcast_dropout: as in Flax, though other weights are dropped.
      module: a Flax module, in which the weights are sown. That, like float64, runs on "xla" and
        holds the whole (T, S) matrix.
      qk_attn_weights_einsum, attn_weights_value_einsum: refused unless None.

    Raises:
      ValueError: for a bad argument, or one that the kernels cannot honour.
    """
    for name, einsum in (
        ("qk_attn_weights_einsum", qk_attn_weights_einsum),
        ("attn_weights_value_einsum", attn_weights_value_einsum),
    ):
        if einsum is not None:
            raise ValueError(
                f"{name} is not supported: the kernels do their own matmuls; leave it as None, or "
                "use Flax's function"
            )
    rate = 0.0 if deterministic else arguments.check_dropout(dropout_rate, True, None)
    if rate and dropout_rng is None:
        raise ValueError(f"dropout_rate={rate} needs dropout_rng, or deterministic=True")
    from_flax = deterministic is not None
    query, key, value = map(as_array, ("query", "key", "value"), (query, key, value))
    if dtype is not None or from_flax:
        dtype = jnp.result_type(query, key, value) if dtype is None else dtype
        query, key, value = (x.astype(dtype) for x in (query, key, value))
    batch = _check_tensors(query, key, value)
    if mask is not None:
        mask = as_array("mask", mask)
        mask = mask.astype(bool) if from_flax else mask
    if bias is not None:
        bias = as_array("bias", bias)
        if bias.dtype == np.bool_ or not jnp.issubdtype(bias.dtype, jnp.number):
            raise ValueError(f"bias has dtype {bias.dtype}; it must be a float. Give bools as mask")
    lengths = (
        _lengths("query_seq_lengths", query_seq_lengths, batch),
        _lengths("key_value_seq_lengths", key_value_seq_lengths, batch),
    )
    if isinstance(scale, jax.core.Tracer) and not scale.shape:
        query, scale = (query.astype(_accumulator(query)) * scale).astype(query.dtype), 1.0
    backend, attend = _backend(implementation, backend), _attend
    if module is not None or _accumulator(query) == np.float64:
        need = "module (sown weights) needs" if module is not None else "float64 needs"
        reason = f"{need} the whole matrix of scores, which the kernels never hold"
        refusals = dict.fromkeys(BACKENDS.keys() - {"xla"}, reason)
        backends.choose("dot_product_attention", BACKENDS, backend, interpret, refusals.get)
        attend = _attend_dense
    options = _Options(
        scale=None if scale is None else arguments.finite("scale", scale),
        causal=arguments.flag("is_causal", is_causal),
        window=_window(local_window_size),
        return_lse=arguments.flag("return_residual", return_residual),
        dropout_rate=rate,
        broadcast_dropout=arguments.flag("broadcast_dropout", broadcast_dropout),
        backend=backend,
        interpret=interpret,
    )
    arrays = _Arrays(query, key, value, bias, mask, *lengths, dropout_rng if rate else None)
    with arguments.renamed(dropout_key="dropout_rng"):
        out, residual, weights = _on_flat_batch(attend, options, arrays)
    if module is not None:
        module.sow("intermediates", "attention_weights", weights)
    return (out, residual) if return_residual else out


class _Options(NamedTuple):
    """The static arguments, by `flash_attention`'s names."""

    scale: float | None
    causal: bool
    window: tuple[int, int] | None
    return_lse: bool
    dropout_rate: float
    broadcast_dropout: bool
    backend: str
    interpret: bool


class _Arrays(NamedTuple):
    """The others, likewise. Any but q, k and v may be None."""

    q: Any
    k: Any
    v: Any
    bias: Any
    mask: Any
    seqused_q: Any
    seqused_kv: Any
    dropout_key: Any


def _accumulator(x: Array) -> np.dtype:
    return np.dtype(
        np.float64 if jax.dtypes.canonicalize_dtype(x.dtype) == np.float64 else np.float32
    )


def _backend(implementation: object, backend: str) -> str:
    if implementation is None:
        return backend
    if implementation != "xla":
        raise ValueError(
            f"implementation={implementation!r} is not supported; it must be None or 'xla'. "
            "Choose a Pallas kernel with backend='gpu' or 'tpu'"
        )
    if backend not in ("auto", "xla"):
        raise ValueError(f"implementation='xla' contradicts backend={backend!r}; give only one")
    return "xla"


def _split_batch(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The batch axes, of which there is at least one, and the last three."""
    shape = (1,) * (4 - len(shape)) + shape
    return shape[:-3], shape[-3:]


def _check_tensors(query: Array, key: Array, value: Array) -> tuple[int, ...]:
    """The batch axes, once the three are known to fit together."""
    dtypes = [jax.dtypes.canonicalize_dtype(x.dtype).name for x in (query, key, value)]
    if len(set(dtypes)) > 1 or dtypes[0] not in _DTYPES:
        raise ValueError(
            f"query, key and value have dtypes {', '.join(dtypes)}; they must share one of "
            f"{', '.join(_DTYPES)}"
        )
    batch, (_, heads, head_dim) = _split_batch(query.shape)
    key_batch, (_, key_heads, key_dim) = _split_batch(key.shape)
    if (key_batch, key_dim) != (batch, head_dim) or not key_heads or heads % key_heads:
        raise ValueError(
            f"query has shape {query.shape} and key has shape {key.shape}; they must be "
            "(..., T, N, H) and (..., S, K, H), with N a multiple of K"
        )
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(
            f"value has shape {value.shape}; it must match key's, {key.shape}, on every axis but "
            "the last"
        )
    for name, x in (("query", query), ("value", value)):
        if not x.ndim or not x.shape[-1]:
            raise ValueError(f"{name} has shape {x.shape}; its last axis must be 1 or more")
    return batch


def _lengths(argument: str, lengths: object, batch: tuple[int, ...]) -> Array | None:
    array = as_ints(argument, lengths)
    if array is not None and array.shape != batch:
        raise ValueError(
            f"{argument} has shape {array.shape}; it must be {batch}, one for each sequence"
        )
    return array


def _window(size: object) -> tuple[int, int] | None:
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(is_int(side) and side >= 0 for side in sides):
        raise ValueError(
            f"local_window_size={size!r} must be an int or (left, right), each 0 or more and "
            "fixed at compile time"
        )
    return int(sides[0]), int(sides[1])


def _one_batch_axis(x: jax.Array) -> jax.Array:
    batch, rest = _split_batch(x.shape)
    return x.reshape(math.prod(batch), *rest)


def _flat_like_scores(name: str, x: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    own, rest = _split_batch(x.shape)
    if len(batch) == 1 and len(own) == 1:
        return x
    own = (1,) * (len(batch) - len(own)) + own
    if len(own) > len(batch) or any(n not in (1, m) for n, m in zip(own, batch, strict=True)):
        raise ValueError(f"{name} has shape {x.shape}; its batch axes must broadcast to {batch}")
    return _one_batch_axis(x if math.prod(own) == 1 else jnp.broadcast_to(x, batch + rest))


type _Results = tuple[jax.Array, jax.Array | None, jax.Array | None]  # out, LSE, weights


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_flat_batch(
    attend: Callable[[_Options, _Arrays], _Results], options: _Options, given: _Arrays
) -> _Results:
    shape, batch = given.q.shape[:-1], _split_batch(given.q.shape)[0]
    q, k, v = map(_one_batch_axis, given[:3])
    bias, mask = (
        None if x is None else _flat_like_scores(name, x, batch)
        for name, x in (("bias", given.bias), ("mask", given.mask))
    )
    if bias is not None and bias.dtype != q.dtype:
        bias = bias.astype(_accumulator(q))
    lengths = [None if x is None else x.ravel() for x in (given.seqused_q, given.seqused_kv)]
    out, lse, weights = attend(options, _Arrays._make((q, k, v, bias, mask, *lengths, given[-1])))
    if lse is not None:
        lse = jax.lax.stop_gradient(lse).swapaxes(1, 2)
        lse = jnp.maximum(lse, _MASKED_SCORE.astype(lse.dtype)).astype(out.dtype).reshape(shape)
    if weights is not None:
        weights = weights.reshape(*shape[:-2], *weights.shape[1:])
    return out.reshape(*shape, out.shape[-1]), lse, weights


def _attend(options: _Options, x: _Arrays) -> _Results:
    past_window = options.window is not None and x.q.shape[1] > x.k.shape[1] + options.window[0]
    # A row that only a bias of -inf hides is NaN in JAX, so that case is spared the extra passes.
    may_be_empty = past_window or x.mask is not None or x.seqused_kv is not None
    keywords: dict[str, Any] = options._asdict() | {
        "return_lse": may_be_empty or options.return_lse
    }
    results = run_attention("dot_product_attention", None, q_offset=0, **x._asdict(), **keywords)
    out, lse = results if keywords["return_lse"] else (results, None)
    if may_be_empty and lse is not None and x.v.shape[1]:
        out = _fill_empty_rows(out, lse.swapaxes(1, 2), x.v, x.seqused_q)
    return out, lse if options.return_lse else None, None


def _attend_dense(options: _Options, x: _Arrays) -> _Results:
    """The same in quadratic memory, for the calls that need the weights or float64."""
    batch, queries, heads, dim = x.q.shape
    full, wide = (batch, heads, queries, x.k.shape[1]), _accumulator(x.q)
    for name, array in (("bias", x.bias), ("mask", x.mask)):
        if array is not None:
            operands.broadcastable(name, array, full, "(B, N, T, S)")
    if x.mask is not None and x.mask.dtype != np.bool_:
        raise ValueError(f"mask has dtype {x.mask.dtype}; it must be bool, with True = attend")
    k, v = (jnp.repeat(each, heads // each.shape[2], 2).astype(wide) for each in (x.k, x.v))
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        scale = dim**-0.5 if options.scale is None else options.scale
        scores = jnp.einsum("btnh,bsnh->bnts", x.q.astype(wide), k) * scale
        scores += 0 if x.bias is None else x.bias.astype(wide)
        query, key = jnp.ogrid[: full[2], : full[3]]
        real = True if x.seqused_q is None else query < x.seqused_q[:, None, None, None]
        visible = real & (True if x.mask is None else x.mask)
        visible &= True if x.seqused_kv is None else key < x.seqused_kv[:, None, None, None]
        visible &= key <= query if options.causal else True
        if options.window is not None:
            left, right = (min(side, MAX_WINDOW_SIDE) for side in options.window)
            visible &= (key >= query - left) & (key <= query + right)
        scores = jnp.where(visible & (scores != -jnp.inf), scores, float(_MASKED_SCORE))
        weights = kept = jax.nn.softmax(scores)
        if rate := options.dropout_rate:
            drawn = (1, 1) if options.broadcast_dropout else (batch, heads)
            seeds = jnp.asarray(operands.dropout_seeds(drawn, x.dropout_key))[:, :, None, None]
            keep = dropout.keep(seeds[..., 0], seeds[..., 1], query, key, rate)
            kept = jnp.where(keep, weights / (1 - rate), 0)
        out = jnp.einsum("bnts,bsnh->btnh", jnp.where(real, kept, 0), v).astype(x.q.dtype)
    lse = jax.nn.logsumexp(scores, -1) if options.return_lse else None
    return out, lse, weights.astype(x.q.dtype)


def _fill_empty_rows(
    out: jax.Array, lse: jax.Array, v: jax.Array, q_lengths: jax.Array | None
) -> jax.Array:
    """JAX weighs all keys alike for a row that sees none, unless the row is padding."""
    empty = lse == -jnp.inf
    if q_lengths is not None:
        empty &= jnp.arange(out.shape[1])[None, :, None] < q_lengths[:, None, None]
    mean = v.mean(1, jnp.float32, keepdims=True).astype(out.dtype)
    mean = jnp.repeat(mean, out.shape[2] // v.shape[2], axis=2)
    return jnp.where(empty[..., None], mean, out)
