"""`jax.nn.dot_product_attention` and Flax's `attention_fn`, on `flash_attention`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from pallas_fa.attention import arguments
from pallas_fa.attention.api import flash_attention
from pallas_fa.attention.lengths import as_array, as_ints, is_int
from pallas_fa.attention.problem import Array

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
    module: object = None,
    qk_attn_weights_einsum: object = None,
    attn_weights_value_einsum: object = None,
) -> Any:
    """The arguments and results of `jax.nn.dot_product_attention`; also a Flax `attention_fn`.

    JAX's conventions hold where they differ from `flash_attention`'s: masks align top-left, a row
    that sees no key is the mean of all the values, and lengths beyond the arrays are accepted.

    Args:
      query: (..., T, N, H), with any number of batch axes.
      key, value: (..., S, K, H), where K divides N. value's H may differ.
      bias: refused unless None.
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
      dropout_rate, dropout_rng, broadcast_dropout: dropout is refused unless it is switched off.
      module, qk_attn_weights_einsum, attn_weights_value_einsum: refused unless None.

    Raises:
      ValueError: for a bad argument, or one that the kernels cannot honour.
    """
    _refuse_weights(
        bias=bias,
        module=module,
        qk_attn_weights_einsum=qk_attn_weights_einsum,
        attn_weights_value_einsum=attn_weights_value_einsum,
    )
    if dropout_rate and not deterministic:
        raise ValueError(
            f"dropout_rate={dropout_rate} is not supported: the kernels have no dropout; "
            "use dropout_rate=0, or deterministic=True"
        )
    from_flax = deterministic is not None
    query, key, value = map(as_array, ("query", "key", "value"), (query, key, value))
    if dtype is not None or from_flax:
        dtype = jnp.result_type(query, key, value) if dtype is None else dtype
        query, key, value = (x.astype(dtype) for x in (query, key, value))
    batch = _check_tensors(query, key, value)
    if mask is not None:
        mask = as_array("mask", mask)
        mask = mask.astype(bool) if from_flax else mask
    lengths = (
        _lengths("query_seq_lengths", query_seq_lengths, batch),
        _lengths("key_value_seq_lengths", key_value_seq_lengths, batch),
    )
    if isinstance(scale, jax.core.Tracer) and not scale.shape:
        query, scale = (query.astype(jnp.float32) * scale).astype(query.dtype), 1.0
    out, residual = _attend(
        query,
        key,
        value,
        mask,
        *lengths,
        scale=None if scale is None else arguments.finite("scale", scale),
        causal=arguments.flag("is_causal", is_causal),
        window=_window(local_window_size),
        return_residual=arguments.flag("return_residual", return_residual),
        backend=_backend(implementation, backend),
        interpret=interpret,
    )
    return (out, residual) if return_residual else out


def _refuse_weights(**given: object) -> None:
    advice = {
        "bias": "give a 0/-inf bias as a bool `mask`",
        "module": "call the layer with sow_weights=False",
    }
    for name, value in given.items():
        if value is not None:
            raise ValueError(
                f"{name} is not supported: the kernels never hold the (T, S) matrix of scores; "
                f"{advice.get(name, 'leave it as None')}, or use the function of JAX or Flax"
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
    if len(set(dtypes)) > 1 or dtypes[0] not in arguments.DTYPES:
        raise ValueError(
            f"query, key and value have dtypes {', '.join(dtypes)}; they must share one of "
            f"{', '.join(arguments.DTYPES)}"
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
        if not x.ndim or not 1 <= x.shape[-1] <= arguments.MAX_HEAD_DIM:
            raise ValueError(
                f"{name} has shape {x.shape}; its last axis must be from 1 to "
                f"{arguments.MAX_HEAD_DIM}"
            )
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


def _flat_mask(mask: jax.Array, batch: tuple[int, ...]) -> jax.Array:
    own, rest = _split_batch(mask.shape)
    if len(batch) == 1 and len(own) == 1:
        return mask
    own = (1,) * (len(batch) - len(own)) + own
    if len(own) > len(batch) or any(n not in (1, m) for n, m in zip(own, batch, strict=True)):
        raise ValueError(f"mask has shape {mask.shape}; its batch axes must broadcast to {batch}")
    return _one_batch_axis(mask if math.prod(own) == 1 else jnp.broadcast_to(mask, batch + rest))


@functools.partial(
    jax.jit,
    static_argnames=("scale", "causal", "window", "return_residual", "backend", "interpret"),
)
def _attend(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    mask: jax.Array | None,
    q_lengths: jax.Array | None,
    kv_lengths: jax.Array | None,
    *,
    window: tuple[int, int] | None,
    return_residual: bool,
    **keywords: Any,
) -> tuple[jax.Array, jax.Array | None]:
    q, k, v = map(_one_batch_axis, (query, key, value))
    q_lengths, kv_lengths = (None if x is None else x.ravel() for x in (q_lengths, kv_lengths))
    past_window = window is not None and q.shape[1] > k.shape[1] + window[0]
    may_be_empty = mask is not None or kv_lengths is not None or past_window
    need_lse = may_be_empty or return_residual
    results = flash_attention(
        q,
        k,
        v,
        q_offset=0,
        window=window,
        mask=None if mask is None else _flat_mask(mask, _split_batch(query.shape)[0]),
        seqused_q=q_lengths,
        seqused_kv=kv_lengths,
        return_lse=need_lse,
        **keywords,
    )
    out, residual = results, None
    if need_lse:
        out, lse = results[0], jax.lax.stop_gradient(results[1]).swapaxes(1, 2)
        if may_be_empty and v.shape[1]:
            out = _fill_empty_rows(out, lse, v, q_lengths)
        if return_residual:
            residual = jnp.maximum(lse, _MASKED_SCORE).astype(out.dtype).reshape(query.shape[:-1])
    return out.reshape(*query.shape[:-1], out.shape[-1]), residual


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
