"""The front door of attention."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

from pallas_fa import backends, sharding
from pallas_fa._memo import Memo
from pallas_fa.attention.arguments import check_arguments, describe
from pallas_fa.attention.lengths import Lengths, is_int, known
from pallas_fa.attention.options import Options, Window
from pallas_fa.attention.problem import Sequences, Spec
from pallas_fa.attention.transforms import BACKENDS, attention
from pallas_fa.sharding.splits import mesh_of

if TYPE_CHECKING:
    from pallas_fa.attention.gpu.scheduler.plan import Plan

_planned = Memo[None]()


def flash_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: ArrayLike | None = None,
    prefix: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    softcap: float | None = None,
    bias: ArrayLike | None = None,
    alibi_slopes: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    dropout_mask: ArrayLike | None = None,
    k_scale: ArrayLike | None = None,
    v_scale: ArrayLike | None = None,
    tree_mask: ArrayLike | None = None,
    layout: str = "BSND",
    layout_kv: str | None = None,
    layout_out: str | None = None,
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_kv: ArrayLike | None = None,
    seqused_q: ArrayLike | None = None,
    seqused_kv: ArrayLike | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    block_table: ArrayLike | None = None,
    plan: Plan | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    backend: str = "auto",
    interpret: bool = False,
) -> Any:
    """softmax(scale * q k^T) v, accumulated in float32, in memory linear in the lengths.

    Query head h uses KV head h // (Nq // Nkv). Query i of a sequence with Lq queries and Lkv
    keys sits at key p = i + Lkv - Lq, so masks align bottom-right. All given masks apply together.
    A score is softcap(scale * q.k) + bias - slope * |p - j|, and the masks come after that.
    A row with no key, and a padding row, gives output 0 and gradient 0. What lies past a length
    or in an unused page, NaN included, never reaches a result.

    Args:
      q, k, v: float16, bfloat16 or (on "xla") float32. Head dims go up to 256, forward on "gpu"
        to 512, and on "xla" beyond; v's may differ. k and v may instead be int8 or float8_e4m3fn.
      scale: any finite number; None is 1/sqrt(D).
      causal: keep keys j <= p.
      window: (left, right) keeps p - left <= j <= p + right; a side of None is unbounded. A side
        may be traced. It is then unbounded if negative, or no shorter than the sequence.
      q_offset: int or int32[B]; makes p = i + q_offset, so 0 aligns masks top-left.
      prefix: int or int32[B]; the causal mask lets every query see the keys j < prefix.
      mask: bool, True = attend, broadcast to (B, Nq, Sq, Skv). Not for TND.
      sinks: float32[Nq]; adds exp(sinks[h]) to the softmax denominator.
      softcap: scores become softcap * tanh(scores / softcap).
      bias: float32 or q's dtype, broadcast like `mask`; -inf hides a key. It has a gradient.
      alibi_slopes: float32[Nq] or [B, Nq]. No gradient.
      segment_ids: int32[B, S], or a pair for queries and keys. A query sees the keys of its own
        id, and a negative id is padding. Not for TND.
      dropout_rate: the share of the normalised weights that is dropped; the rest are divided by
        1 - rate. The LSE is from before the drop. It needs one of the next two.
      dropout_key: a JAX key. It drops the same weights on every backend and mesh.
      dropout_mask: bool, True = keep, broadcast like `mask`.
      k_scale, v_scale: for 8-bit k and v, real = stored * scale. float32, broadcast to the stored
        shape: a scalar, or one a head, a head and channel, or a token and head. No gradients.
      tree_mask: bool[B, M, M], with M >= Lq. Among a sequence's last Lq keys, query i sees key j
        only where tree_mask[b, i, j]. Their positions then count depths in place of i and j: a
        draft's depth is the number of others that its row shows.
      layout: q's: "BSND", "BNSD" or "TND", in any case.
      layout_kv: k's and v's, by default q's. Also paged: "PA_ND" = "PA_BBND", "PA_BNBD", "PA_NZ"
        and "PA_NZ_TOKENS", which need `block_table` and `seqused_kv`.
      layout_out: the output's, by default q's.
      cu_seqlens_q, cu_seqlens_kv: int32[B + 1], running totals from 0, for a TND side.
      seqused_q, seqused_kv: int32[B], the real lengths, in any layout.
      max_seqlen_q, max_seqlen_kv: static upper bounds on the lengths, which only help speed.
      block_table: int32[B, max_blocks]; entries that no query sees may hold anything.
      plan: from `plan_attention`, for the same shapes, masks and lengths.
      return_lse: also return the natural log of the softmax denominator, float32 (B, Nq, Sq), or
        (Nq, T) for TND. It is -inf for padding, and for a row with neither key nor sink.
      deterministic: gradients have the same bits every time, as the forward pass always does, and
        a sequence's result does not depend on the rest of the batch.
      backend: "gpu", "tpu", "cudnn", "xla" or "auto". A named backend never falls back.
      interpret: run the Pallas kernel in JAX's CPU interpreter.

    Returns:
      out, in q's dtype; or (out, lse).

    Raises:
      ValueError: for a bad argument. Concrete lengths and tables are checked; traced ones are
        clamped, so that nothing is read or written out of bounds.
    """
    return run_attention("flash_attention", **locals())  # so that no argument can be left out


def run_attention(
    op: str, plan: Plan | None, backend: str, interpret: bool, q: Any, k: Any, v: Any, **given: Any
) -> Any:
    spec, aux = check_arguments(q, k, v, Options(**given))
    for name, array in ({"q": q, "k": k, "v": v} | given | aux.arrays).items():
        if type(array) is jax.ShapeDtypeStruct:
            raise ValueError(f"{name}={array} must be an array with values; or use jax.eval_shape")
    if plan is not None:
        _refuse_traced_window(spec)
        if not hasattr(plan, "check"):
            raise ValueError(f"plan is a {type(plan).__name__}; it must come from plan_attention")
        plan.check(spec)
        check = functools.partial(_check_planned_lengths, plan, spec, aux.lengths)
        lengths, tree = jax.tree.flatten(aux.lengths)
        _planned(check, (spec, tree), shapes=(), values=(plan.work_tiles, *lengths))
    empty = not (spec.batch and spec.max_q and spec.max_kv)
    arrays = (q, k, v), aux, None if backend in ("xla", "cudnn") else plan
    out, lse, _ = attention(op)(spec, *arrays, backend=backend, interpret=interpret, trivial=empty)
    return (out, lse) if spec.return_lse else out


def _refuse_traced_window(spec: Spec) -> None:
    if spec.traced_window:  # a layer would silently get the window that the plan was made for
        raise ValueError("window is traced, so the call plans itself; leave the plan out")


def _check_planned_lengths(plan: Plan, spec: Spec, lengths: Lengths) -> None:
    """A kernel takes its lengths from the plan, so last step's plan would give wrong results."""
    from pallas_fa.attention.gpu.scheduler.tile_scheduler import WorkTile

    if any(known(x) is None for x in jax.tree.leaves((lengths, plan.work_tiles))):
        return
    table = np.asarray(plan.work_tiles)
    busy = WorkTile(*table[WorkTile(*table.T).q_span > 0].T)  # the others are idle
    for name, values in lengths.sequences(spec, np)._asdict().items():
        planned, given = getattr(busy, name), values[busy.sequence]
        if planned is not None and (wrong := np.flatnonzero(planned != given)).size:
            row = wrong[0]
            raise ValueError(
                f"plan was made for {name}={planned[row]} in sequence {busy.sequence[row]}, but "
                f"this call has {given[row]}; make a new plan whenever a length changes"
            )


def plan_attention(
    q: ArrayLike | jax.ShapeDtypeStruct,
    k: ArrayLike | jax.ShapeDtypeStruct,
    v: ArrayLike | jax.ShapeDtypeStruct,
    *,
    cores: int | None = None,
    backend: str = "auto",
    interpret: bool = False,
    **keywords: Any,
) -> Plan:
    """Splits a call's work over the GPU's SMs. Make it once a step and pass it to every layer.

    Takes the arguments of `flash_attention`; q, k and v may be ShapeDtypeStructs, and lengths may
    be traced. `cores` defaults to the device's count. A plan is the same for every backend.
    """
    for name in keywords.keys() - Options.__annotations__.keys():
        raise TypeError(f"plan_attention() got an unexpected keyword argument {name!r}")
    backends.check_choice("plan_attention", BACKENDS, backend, interpret)
    if cores is not None and (not is_int(cores) or cores < 1):
        raise ValueError(f"cores={cores!r} must be an int, 1 or more, or None for the device's")
    spec, operands = describe(q, k, v, **keywords)
    _refuse_traced_window(spec)
    with backends.own_settings(), backends.beside(q):
        return _plan_on_every_device(spec, operands.sequences, cores or backends.num_sms(interpret))


def _plan_on_every_device(spec: Spec, sequences: Sequences, num_sms: int) -> Plan:
    from pallas_fa.attention.gpu.scheduler.plan import make_plan

    if sequences.static or not mesh_of(sequences).explicit_axes:
        return make_plan(spec, sequences, num_sms)
    op = sharding.Op(
        lambda _, local: make_plan(spec, local, num_sms), (sharding.whole(sequences),), ""
    )
    return jax.jit(functools.partial(sharding.over_explicit_axes, op))(sequences)
