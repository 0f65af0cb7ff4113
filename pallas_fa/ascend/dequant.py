"""The dequantisation scales of Ascend's 8-bit caches, as the library's k_scale and v_scale."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_fa.ascend import arguments
from pallas_fa.attention.layouts import logical_shape

CHANNEL, TOKEN, HEAD, TOKEN_AND_HEAD, PAGED_TOKEN, PAGED_TOKEN_AND_HEAD = MODES = range(6)


def check_cache(name: str, x: jax.Array, scale: jax.Array | None) -> None:
    if getattr(x, "dtype", None) not in (np.int8, jnp.float8_e4m3fn):
        arguments.check_tensors(**{name: x})
    elif scale is None:
        raise ValueError(f"{name} has dtype {x.dtype}; it needs dequant_scale_{name}")


def scale(name: str, x: jax.Array, given: jax.Array, mode: int, call: dict[str, Any]) -> jax.Array:
    """The scale of the key or value `x`, to broadcast against it. `call` has the other keywords."""
    argument, layout = f"dequant_scale_{name}", call.get("layout_kv", call["layout"])
    arguments.check_choice(f"{name}_quant_mode", mode, MODES)
    arguments.check_tensors(**{argument: given})
    outer, tokens, heads, dim = logical_shape(layout, x.shape)
    table, shape = call.get("block_table"), given.shape
    by_sequence = mode in (TOKEN, TOKEN_AND_HEAD)
    if (by_sequence and layout == "TND") or (mode >= PAGED_TOKEN and table is None):
        needs = "a padded layout or " * by_sequence
        raise ValueError(f"{name}_quant_mode={mode} needs {needs}a block_table")

    # The shape, in the order (sequence or page, head, token, channel).
    scale_heads = 1 if mode in (TOKEN, PAGED_TOKEN) else heads
    if mode == CHANNEL:
        wanted, full = f"(1,) or (Nkv, D) = {heads, dim}", (1, heads, 1, dim)
        full = (1, 1, 1, 1) if given.size == 1 else full
    elif mode == HEAD:
        wanted, full = f"(Nkv,) = ({heads},)", (1, heads, 1, 1)
    else:
        count, length = outer, tokens
        if by_sequence and table is not None:
            count, length = len(table), shape[-1] if shape else 0
        elif by_sequence and shape:
            length = max(tokens, shape[-1])  # Ascend lets it be padded
        full = count, scale_heads, length, 1
        wanted = str(
            full[:3] if mode in (TOKEN_AND_HEAD, PAGED_TOKEN_AND_HEAD) else (count, length)
        )
    sizes, expected = ([n for n in each if n != 1] for each in (shape, full))
    if sizes != expected and not (mode == CHANNEL and sizes == [heads * dim]):
        raise ValueError(f"{argument} has shape {shape}; in mode {mode} it must be {wanted}")
    result = jnp.asarray(given, jnp.float32).reshape(full)
    if by_sequence and table is not None:
        result = _into_pages(result, table, call.get("seqused_kv"), outer, tokens)
    elif by_sequence:
        result = result[:, :, :tokens]

    if layout == "PA_NZ":  # (page, head, D / width, token, width)
        if result.shape[3] == 1:
            return result[:, :, None]
        return result.reshape(1, heads, -1, 1, x.shape[-1])
    if layout == "TND":
        return result[:, :, 0]
    return result if layout in ("BNSD", "PA_BNBD") else result.swapaxes(1, 2)


def _into_pages(
    scale: jax.Array, table: jax.Array, lengths: jax.Array | None, pages: int, page_size: int
) -> jax.Array:
    """Scales of (B, heads, S, 1) as (pages, heads, page_size, 1), each where its token lies."""
    if lengths is None:
        raise ValueError("actual_seq_kvlen=None, but a block_table needs it")
    position = np.arange(min(scale.shape[2], np.shape(table)[1] * page_size))[None]
    page = jnp.asarray(table)[:, position[0] // page_size]
    page = jnp.where((position < lengths[:, None]) & (page >= 0), page, pages)
    paged = jnp.zeros((pages, scale.shape[1], page_size, 1), jnp.float32)
    by_token = scale[:, :, : position.size].swapaxes(1, 2)
    return paged.at[page, :, position % page_size].set(by_token, mode="drop")
