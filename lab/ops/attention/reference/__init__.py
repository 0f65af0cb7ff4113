"""The attention contract in float64: layouts and masks here, the arithmetic in `head`."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from lab.ops.attention.reference import layouts, nonfinite, rounding, sampling, width
from lab.ops.attention.reference.arithmetic import Constants, Keys, Rows
from lab.ops.attention.reference.head import Band, Head, Solver, solve
from lab.ops.attention.reference.rounding import Precision
from lab.ops.attention.reference.terms import BiasGradient, Terms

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
    bias: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    segment_ids_kv: ArrayLike | None = None,
    dropout_rate: float = 0.0,
    dropout_mask: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    tree_mask: ArrayLike | None = None,
    q_rope: ArrayLike | None = None,
    k_rope: ArrayLike | None = None,
    k_rope_scale: ArrayLike | None = None,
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
    sample_heads: int = 0,
    threads: int = 1,
    solver: Solver = solve,
    **ignored: object,
) -> dict[str, np.ndarray]:
    """What `pallas_fa.flash_attention` must return for the same arguments, in float64.

    The result holds `out` and `lse` and, given the cotangent `dout` or `dlse`, also `dq`, `dk`,
    `dv`, and `dsinks` and `dbias` if there are sinks or a bias. `allowance.NAME` is the error that
    honest rounding in q's dtype may cause on each row of NAME (each element of `dbias`).

    Dropout needs `dropout_mask`. `segment_ids_kv` is the second of a pair of `segment_ids`, and
    `q_rope`, `k_rope` and `k_rope_scale` are as in `latent_attention`.

    What a NaN or inf in the inputs reaches is NaN. `leaks.NAME` then flags the other elements
    that a kernel's 0 times NaN may reach. `wide.NAME`, if there are any, flags the rows whose
    allowance is so wide that any plausible value passes.

    `sample_rows` computes only that many query positions of each sequence, spread over its tiles.
    What is left out has an infinite allowance, and the result then holds `sampled`. That includes
    dk and dv, except on `sample_heads` KV heads of the batch: those get a whole forward pass, and
    dk and dv for `sample_rows` keys and at least one in each tile.
    """
    if ignored.pop("dropout_key", None) is not None or (dropout_rate and dropout_mask is None):
        raise ValueError("the reference draws no random numbers; give the dropout as dropout_mask")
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
        if k.itemsize == 1 or q_rope is not None:
            raise ValueError("8-bit and latent caches have no gradients; leave out dout")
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
    dbias = BiasGradient(np.shape(bias)) if wants_gradients and bias is not None else None

    def per_score(tensor: ArrayLike | None) -> np.ndarray | None:
        if tensor is None:
            return None
        n_keys = np.shape(tensor)[-1] if np.shape(tensor)[-1:] > (1,) else keys.lengths.max()
        return np.broadcast_to(np.asarray(tensor), (batch, q_heads, length, n_keys))

    terms_of = functools.partial(
        Terms,
        mask=per_score(None if mask is None else np.asarray(mask, bool)),
        mask_is_of_keys=mask is not None and np.shape(mask)[-2:-1] <= (1,),
        bias=per_score(bias),
        dropout_mask=per_score(dropout_mask if dropout_rate else None),
        dropout_rate=dropout_rate,
        slopes=_by_sequence(alibi_slopes, np.float32, batch, 1),
        segments=_segments(segment_ids, segment_ids_kv, batch),
        tree=_by_sequence(tree_mask, np.bool_, batch, 2),
    )
    precision = Precision.of(q.dtype)
    constants = Constants(
        dim**-0.5 if scale is None else float(scale),
        softcap and float(softcap),
        precision,
        k_rounding=precision.unit * (k_scale is not None or k_rope_scale is not None),
        v_rounding=precision.unit * (v_scale is not None),
    )
    leaks = {name: np.zeros(value.shape, bool) for name, value in result.items()}
    wide = {name: np.zeros(x.shape, bool) for name, x in allowances.items()}
    tasks = [(b, kv_head) for b in range(batch) for kv_head in range(kv_heads)]
    spread_out = np.linspace(0, len(tasks) - 1, min(sample_heads, len(tasks)) * wants_gradients)
    with_keys = {tasks[round(at)] for at in spread_out}
    sampled = sample_rows is not None and bool((queries.lengths > sample_rows).any())

    def fill(b: int, kv_head: int) -> None:
        heads = slice(kv_head * group, (kv_head + 1) * group)
        q_length, kv_length = int(queries.lengths[b]), int(keys.lengths[b])
        seed = b * kv_heads + kv_head
        chosen, sample = sampling.choose(q_length, sample_rows, seed), None
        if sample_rows is not None and sample_rows < q_length and (b, kv_head) in with_keys:
            some_keys = sampling.choose(
                kv_length, max(sample_rows, sampling.tiles(kv_length)), seed
            )
            some_rows = np.isin(np.arange(q_length), chosen).repeat(group)
            chosen, sample = np.arange(q_length), (some_rows, np.isin(range(kv_length), some_keys))
        position = np.repeat(chosen, group)
        member = np.tile(np.arange(group), len(chosen))
        offset = kv_length - q_length if q_offset is None else of_sequence(q_offset, b)
        band = Band(causal, (None, None) if window is None else window, of_sequence(prefix, b))

        def rows(array: np.ndarray, place: layouts.Sequences) -> np.ndarray:
            picked = place.head(array, b, heads)[chosen]
            picked = picked.reshape(-1, array.shape[-1]).astype(np.float64)
            return np.where(padding_rows[:, None], 0.0, picked)

        def keys_of(kv_head: int, n_keys: int = kv_length) -> Keys:
            place = replace(keys, lengths=np.full_like(keys.lengths, n_keys))

            def cache(array: ArrayLike, factor: ArrayLike | None) -> np.ndarray:
                stored = place.head(np.asarray(array), b, kv_head).astype(np.float64)
                if factor is not None:
                    factors = np.broadcast_to(np.asarray(factor, np.float32), np.shape(array))
                    stored *= place.head(factors, b, kv_head)
                stored[:kv_length][padding_keys] = 0.0
                return stored

            k_rows = cache(k, k_scale)
            if k_rope is not None:
                k_rows = np.hstack([k_rows, cache(k_rope, k_rope_scale)])
            return Keys.of(k_rows, cache(v, v_scale))

        head_of_row = heads.start + member
        terms = terms_of(b, head_of_row, position, position + offset, kv_length - q_length)
        padding_rows, padding_keys = terms.padding(kv_length)
        with np.errstate(all="ignore"):
            q_rows = rows(q, queries)
            if q_rope is not None:
                q_rows = np.hstack([q_rows, rows(np.asarray(q_rope), queries)])
            dout_rows, repeats = q_rows[:, :0], q_rows[:, :0]
            if wants_gradients:
                dout_rows = rows(np.asarray(dout), outs)
                repeats = rounding.repeats(q_rows, dout_rows)[:, None]
            ranges = band.key_ranges(position + offset, kv_length)
            own = Rows(
                q_rows,
                np.where(padding_rows, -np.inf, sink_values[head_of_row]),
                *ranges,
                dout_rows,
                rows(dlse, lses)[:, 0],
                repeats,
            )
            head = Head(
                constants,
                own,
                keys_of(kv_head),
                band,
                terms,
                next_keys=(lambda: keys_of((kv_head + 1) % kv_heads)) if kv_heads > 1 else None,
                stored_keys=functools.partial(keys_of, kv_head),
                n_stored=terms.covered(int(keys.padded_lengths[b])),
                unjudged=np.zeros(len(q_rows), bool),
                page_size=0 if keys.table is None else layouts.page_size(k, kv_layout),
                padded_offset=int(keys.padded_lengths[b] - queries.padded_lengths[b]),
                dbias=None if sampled else dbias,
                sample=sample,
            )
            solved = nonfinite.solve(head, solver)
            solved |= width.wide_rows(head, solved)
        for name, place in places.items():
            shape = (len(chosen), group, result[name].shape[-1])
            place.head(result[name], b, heads)[chosen] = solved[name].reshape(shape)
            allowance = place.head(allowances[name], b, heads)
            allowance[:] = np.inf
            allowance[chosen] = solved[f"allowance.{name}"].reshape(shape[:2])
            if f"wide.{name}" in solved:
                place.head(wide[name], b, heads)[chosen] = solved[f"wide.{name}"].reshape(shape[:2])
            if f"leaks.{name}" in solved:
                place.head(leaks[name], b, heads)[:] = solved[f"leaks.{name}"]
        if wants_gradients:
            complete = len(chosen) == q_length
            for name in ("dk", "dv"):
                keys.head(result[name], b, kv_head)[:] = solved[name]
                allowance = keys.head(allowances[name], b, kv_head)
                allowance[:] = solved[f"allowance.{name}"] if complete else np.inf
                keys.head(wide[name], b, kv_head)[:] = solved[f"wide.{name}"] & complete
                if f"leaks.{name}" in solved:
                    keys.head(leaks[name], b, kv_head)[:] = solved[f"leaks.{name}"]
            dsinks[b, heads] = solved["dsinks"].reshape(-1, group).sum(0)
            variance = (solved["allowance.dsinks"] ** 2).reshape(-1, group).sum(0)
            dsinks_variance[b, heads] = variance if complete else np.inf

    with one_blas_thread(), ThreadPoolExecutor(threads) as pool:
        list((pool.map if threads > 1 else map)(lambda task: fill(*task), tasks))

    result["lse"], leaks["lse"] = result["lse"][..., 0], leaks["lse"][..., 0]
    if ragged:
        result["lse"], allowances["lse"] = result["lse"].T.copy(), allowances["lse"].T.copy()
        leaks["lse"] = leaks["lse"].T.copy()
    if wants_gradients and sinks is not None:
        result["dsinks"], allowances["dsinks"] = dsinks.sum(0), np.sqrt(dsinks_variance.sum(0))
    if dbias is not None:
        result["dbias"], allowances["dbias"] = dbias.finish(complete=not sampled)
    for name in ("dsinks", "dbias"):  # sums over heads or sequences
        if name in result and leaks["dq"].any():
            result[name][...] = np.nan
        elif name in result and wide["dq"].any():
            size = np.abs(result[name])
            wide[name] = width.too_wide(size, allowances[name], float(size.mean()))
    result |= {f"wide.{name}": flags for name, flags in wide.items() if flags.any()}
    result |= {f"leaks.{name}": flags for name, flags in leaks.items() if flags.any()}
    if sampled:
        result["sampled"] = np.array([sample_rows], np.int32)
    return result | {f"allowance.{name}": value for name, value in allowances.items()}


def latent_attention(
    q: ArrayLike,
    q_rope: ArrayLike,
    kv: ArrayLike,
    k_rope: ArrayLike,
    *,
    scale: float,
    kv_scale: ArrayLike | None = None,
    **keywords: Any,
) -> dict[str, np.ndarray]:
    """What `pallas_fa.latent_attention` must return, in the form of `attention`'s result."""
    scales = {"scale": scale, "k_scale": kv_scale, "v_scale": kv_scale}
    return attention(q, kv, kv, q_rope=q_rope, k_rope=k_rope, **scales, **keywords)  # type: ignore[arg-type]


def _by_sequence(x: ArrayLike | None, dtype: type, batch: int, rank: int) -> np.ndarray | None:
    if x is None:
        return None
    return np.broadcast_to(np.asarray(x, dtype), (batch, *np.shape(x)[-rank:]))


def _segments(ids: Any, ids_kv: Any, batch: int) -> tuple[np.ndarray, np.ndarray] | None:
    if ids is None:
        return None
    if isinstance(ids, tuple | list) and np.ndim(ids[0]) == 2:
        ids, ids_kv = ids
    pair = (np.asarray(x) for x in (ids, ids if ids_kv is None else ids_kv))
    of_queries, of_keys = (np.broadcast_to(x, (batch, x.shape[-1])) for x in pair)
    return of_queries, of_keys


def of_sequence(value: ArrayLike | None, sequence: int) -> int:
    values = np.ravel(0 if value is None else value)
    return int(values[sequence if len(values) > 1 else 0])
