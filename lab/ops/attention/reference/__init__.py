"""The attention contract in float64: `problem` cuts a call into heads, and `head` solves one."""

import functools
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from lab.ops.attention.reference import nonfinite, sampling, width
from lab.ops.attention.reference.head import Solver, solve
from lab.ops.attention.reference.problem import Problem
from lab.ops.attention.reference.results import Results

_blas = functools.cache(ThreadpoolController)


def one_blas_thread() -> AbstractContextManager[object]:
    """Each head has a thread. BLAS's own spin while they wait, which slows a busy machine."""
    return _blas().limit(limits=1, user_api="blas")


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    sample_rows: int | None = None,
    sample_heads: int = 0,
    threads: int = 1,
    solver: Solver = solve,
    **keywords: Any,
) -> dict[str, np.ndarray]:
    """What `pallas_fa.flash_attention` must return for the same arguments, in float64.

    The result holds `out` and `lse` and, given the cotangent `dout` or `dlse`, also `dq`, `dk`,
    `dv`, and `dsinks` and `dbias` if there are sinks or a bias. `allowance.NAME` is the error that
    honest rounding in q's dtype may cause on each row of NAME (each element of `dbias`).

    Dropout needs `dropout_mask`. `segment_ids_kv` is the second of a pair of `segment_ids`, and
    with `latent=True` it takes the arguments that only `latent_attention` has.

    What a NaN or inf in the inputs reaches is NaN. `leaks.NAME` then flags the other elements
    that a kernel's 0 times NaN may reach. `wide.NAME`, if there are any, flags the rows whose
    allowance is so wide that any plausible value passes.

    `sample_rows` computes only that many query positions of each sequence, spread over its tiles.
    What is left out has an infinite allowance, and the result then holds `sampled`. That includes
    dk and dv, except on `sample_heads` KV heads of the batch: those get a whole forward pass, and
    dk and dv for `sample_rows` keys and at least one in each tile.
    """
    problem = Problem.of(q, k, v, **keywords)
    results, n_heads = Results(problem), problem.batch * problem.kv_heads
    sampled = sample_rows is not None and bool((problem.queries.lengths > sample_rows).any())
    spread_out = np.linspace(0, n_heads - 1, min(sample_heads, n_heads) * problem.wants_gradients)
    with_keys = set(map(round, spread_out))

    def fill(index: int) -> None:
        sequence, kv_head = divmod(index, problem.kv_heads)
        heads = slice(kv_head * problem.group, (kv_head + 1) * problem.group)
        n_queries, n_keys = (int(x.lengths[sequence]) for x in (problem.queries, problem.keys))
        chosen, sample = sampling.choose(n_queries, sample_rows, index), None
        if sample_rows is not None and sample_rows < n_queries and index in with_keys:
            some_keys = sampling.choose(n_keys, max(sample_rows, sampling.tiles(n_keys)), index)
            some_rows = np.isin(np.arange(n_queries), chosen).repeat(problem.group)
            chosen, sample = np.arange(n_queries), (some_rows, np.isin(range(n_keys), some_keys))
        head = problem.head(sequence, heads, chosen)
        head = replace(head, dbias=None if sampled else results.dbias, sample=sample)
        with np.errstate(all="ignore"):
            solved = nonfinite.solve(head, solver)
            results.add(sequence, heads, chosen, solved | width.wide_rows(head, solved))

    with one_blas_thread(), ThreadPoolExecutor(threads) as pool:
        list((pool.map if threads > 1 else map)(fill, range(n_heads)))
    marks = {"sampled": np.array([sample_rows], np.int32)} if sampled else {}
    return results.finish(sampled) | marks


def latent_attention(
    q: ArrayLike,
    q_rope: ArrayLike | None,
    kv: ArrayLike,
    k_rope: ArrayLike | None,
    *,
    scale: float,
    kv_scale: ArrayLike | None = None,
    **keywords: Any,
) -> dict[str, np.ndarray]:
    """What `pallas_fa.latent_attention` must return, in the form of `attention`'s result.

    Its gradients are `dq`, `dkv`, and any of `dq_rope`, `dk_rope` and `dsinks`.
    """
    scales = {"latent": True, "scale": scale, "k_scale": kv_scale, "v_scale": kv_scale}
    return attention(q, kv, kv, q_rope=q_rope, k_rope=k_rope, **scales, **keywords)  # type: ignore[arg-type]
