"""The attention contract in float64: layouts and masks here, the arithmetic in `head`."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from lab.ops.attention.reference import layouts
from lab.ops.attention.reference.head import Head, solve
from lab.ops.attention.reference.rounding import Precision

# Library keywords that choose how a result is computed, never what it is.
IGNORED_KEYWORDS = frozenset(
    {"max_seqlen_q", "max_seqlen_kv", "plan", "return_lse", "deterministic", "backend", "interpret"}
)
_blas = functools.cache(ThreadpoolController)


def one_blas_thread() -> AbstractContextManager[object]:
    """Each head has a thread. BLAS's own spin while they wait, which slows a busy machine."""
    return _blas().limit(limits=1, user_api="blas")


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int | None] | None = None,
    q_offset: ArrayLike | None = None,
    prefix: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    softcap: float | None = None,
    layout: str = "BSND",
    layout_kv: str | None = None,
    layout_out: str | None = None,
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_kv: ArrayLike | None = None,
    seqused_q: ArrayLike | None = None,
    seqused_kv: ArrayLike | None = None,
    block_table: ArrayLike | None = None,
    dout: ArrayLike | None = None,
    dlse: ArrayLike | None = None,
    sample_rows: int | None = None,
    threads: int = 1,
    **ignored: object,
) -> dict[str, np.ndarray]:
    """What `pallas_fa.flash_attention` must return for the same arguments, in float64.

    The result holds `out` and `lse` and, given the cotangent `dout` or `dlse`, also `dq`, `dk`,
    `dv` and (with sinks) `dsinks`. `allowance.NAME` is the error that honest rounding in q's
    dtype may cause on each row of NAME.

    `sample_rows` computes only that many query positions of each sequence. What is left out
    (dk, dv and dsinks too) has an infinite allowance, and the result then holds `sampled`.
    """
    if unknown := sorted(set(ignored) - IGNORED_KEYWORDS):
        raise TypeError(f"attention() got unexpected keywords: {', '.join(unknown)}")
    q, k, v = np.asarray(q), np.asarray(k), np.asarray(v)
    dim = q.shape[-1]
    queries = layouts.locate("q", q, layout.upper(), cu_seqlens_q, seqused_q)
    kv_layout = layouts.resolve_kv_layout((layout_kv or layout).upper(), k, v, dim)
    keys = layouts.locate("kv", k, kv_layout, cu_seqlens_kv, seqused_kv, block_table)
    outs = replace(queries, layout=(layout_out or layout).upper())
    ragged = queries.layout == "TND"
    # With a last axis of one added, the LSE is a BNSD array (or, transposed, a TND one).
    lses = replace(queries, layout="TND" if ragged else "BNSD")
    batch, length = len(queries.lengths), layouts.padded_length(q, queries.layout)
    q_heads, kv_heads = layouts.head_count(q, queries.layout), layouts.head_count(k, kv_layout)
    if q_heads % kv_heads:
        raise ValueError(f"q has {q_heads} heads, which is not a multiple of k's {kv_heads}")
    group = q_heads // kv_heads
    row_shapes = {
        "BSND": (batch, length, q_heads),
        "BNSD": (batch, q_heads, length),
        "TND": (length, q_heads),
    }
    result = {
        "out": np.zeros((*row_shapes[outs.layout], layouts.head_dim(v, kv_layout))),
        "lse": np.full((*row_shapes[lses.layout], 1), -np.inf),
    }
    places = {"out": outs, "lse": lses}
    wants_gradients = dout is not None or dlse is not None
    if wants_gradients:
        if kv_layout in layouts.PAGED_LAYOUTS:
            raise ValueError(f"layout_kv={kv_layout!r} has no gradients; use an unpaged layout")
        dout = np.zeros(result["out"].shape) if dout is None else np.asarray(dout)
        result |= {"dq": np.zeros(q.shape), "dk": np.zeros(k.shape), "dv": np.zeros(v.shape)}
        places["dq"] = queries
    if dlse is None:
        dlse = np.zeros(result["lse"].shape)
    else:
        dlse = (np.asarray(dlse).T if ragged else np.asarray(dlse))[..., None]
    allowances = {name: np.zeros(value.shape[:-1]) for name, value in result.items()}
    sink_values = np.full(q_heads, -np.inf) if sinks is None else np.asarray(sinks, np.float64)
    dsinks, dsinks_variance = np.zeros((2, batch, q_heads))
    if mask is not None:
        mask = np.asarray(mask, bool)
        width = mask.shape[-1] if mask.ndim and mask.shape[-1] > 1 else keys.lengths.max()
        mask = np.broadcast_to(mask, (batch, q_heads, length, width))
    sampled = sample_rows is not None and bool((queries.lengths > sample_rows).any())

    def fill(b: int, kv_head: int) -> None:
        heads = slice(kv_head * group, (kv_head + 1) * group)
        q_length, kv_length = int(queries.lengths[b]), int(keys.lengths[b])
        chosen = _choose_rows(q_length, sample_rows, seed=b * kv_heads + kv_head)
        position = np.repeat(chosen, group)
        member = np.tile(np.arange(group), len(chosen))
        offset = kv_length - q_length if q_offset is None else of_sequence(q_offset, b)
        first_key, end_key = key_ranges(
            position + offset, kv_length, causal, window, of_sequence(prefix, b)
        )

        def rows(array: np.ndarray, place: layouts.Sequences) -> np.ndarray:
            picked = place.head(array, b, heads)[chosen]
            return picked.reshape(-1, array.shape[-1]).astype(np.float64)

        with np.errstate(all="ignore"):
            head = Head(
                q=rows(q, queries),
                k=keys.head(k, b, kv_head).astype(np.float64),
                v=keys.head(v, b, kv_head).astype(np.float64),
                first_key=first_key,
                end_key=end_key,
                sinks=sink_values[heads][member],
                mask=None if mask is None else mask[b, heads],
                mask_rows=(member, position),
                scale=dim**-0.5 if scale is None else float(scale),
                softcap=softcap,
                precision=Precision.of(q.dtype),
                dout=rows(np.asarray(dout), outs) if wants_gradients else None,
                dlse=rows(dlse, lses)[:, 0],
            )
            solved = solve(head)
        for name, place in places.items():
            shape = (len(chosen), group, result[name].shape[-1])
            place.head(result[name], b, heads)[chosen] = solved[name].reshape(shape)
            allowance = place.head(allowances[name], b, heads)
            allowance[:] = np.inf
            allowance[chosen] = solved[f"allowance.{name}"].reshape(shape[:2])
        if wants_gradients:
            complete = len(chosen) == q_length
            for name in ("dk", "dv"):
                keys.head(result[name], b, kv_head)[:] = solved[name]
                allowance = keys.head(allowances[name], b, kv_head)
                allowance[:] = solved[f"allowance.{name}"] if complete else np.inf
            dsinks[b, heads] = solved["dsinks"].reshape(-1, group).sum(0)
            variance = (solved["allowance.dsinks"] ** 2).reshape(-1, group).sum(0)
            dsinks_variance[b, heads] = variance if complete else np.inf

    tasks = [(b, kv_head) for b in range(batch) for kv_head in range(kv_heads)]
    with one_blas_thread(), ThreadPoolExecutor(threads) as pool:
        list((pool.map if threads > 1 else map)(lambda task: fill(*task), tasks))

    result["lse"] = result["lse"][..., 0]
    if ragged:
        result["lse"], allowances["lse"] = result["lse"].T.copy(), allowances["lse"].T.copy()
    if wants_gradients and sinks is not None:
        result["dsinks"], allowances["dsinks"] = dsinks.sum(0), np.sqrt(dsinks_variance.sum(0))
    if sampled:
        result["sampled"] = np.array([sample_rows], np.int32)
    return result | {f"allowance.{name}": value for name, value in allowances.items()}


def of_sequence(value: ArrayLike | None, sequence: int) -> int:
    values = np.ravel(0 if value is None else value)
    return int(values[sequence if len(values) > 1 else 0])


def key_ranges(
    diagonal: np.ndarray,
    kv_length: int,
    causal: bool,
    window: Sequence[int | None] | None,
    prefix: int,
) -> tuple[np.ndarray, np.ndarray]:
    first, end = np.zeros_like(diagonal), np.full_like(diagonal, kv_length)
    left, right = (None, None) if window is None else window
    if causal:
        end = np.minimum(end, np.maximum(diagonal + 1, prefix))
    if left is not None:
        first = np.maximum(first, diagonal - left)
    if right is not None:
        end = np.minimum(end, diagonal + right + 1)
    return first, end


def _choose_rows(length: int, count: int | None, seed: int) -> np.ndarray:
    """Every row, or both ends and a random choice that differs from head to head."""
    if count is None or count >= length:
        return np.arange(length)
    inner = 1 + np.random.default_rng(seed).permutation(length - 2)
    return np.sort(np.concatenate([[length - 1, 0], inner])[:count])
