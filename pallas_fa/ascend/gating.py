"""Ascend's router calls, as `torch_npu` has them."""

import math

import jax
import jax.numpy as jnp

from pallas_fa.ascend import arguments
from pallas_fa.attention.arguments import renamed
from pallas_fa.attention.lengths import as_array
from pallas_fa.router import stages
from pallas_fa.router.api import route

SCORINGS = ("softmax", "sigmoid")  # by norm_type


def npu_moe_gating_top_k(
    x: jax.Array,
    k: int,
    *,
    bias: jax.Array | None = None,
    input_ids: jax.Array | None = None,
    tid2eid: jax.Array | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
    backend: str = "auto",
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Chooses the k experts with the largest gate + bias, among those of the best groups.

    `norm_type` 0 gates by softmax, and 1 by sigmoid. The chosen gates are divided by their sum plus
    `eps`: always for a sigmoid, and with `renorm=1` for a softmax. A group scores its best expert
    (`group_select_mode` 0) or its best two (1).

    Returns:
      y [T, k] in x's dtype, expert_idx int32[T, k], and norm_out float32[T, N], which holds every
      gate with `out_flag` and zeros without.
    """
    arguments.refuse("routing by hash", input_ids=input_ids, tid2eid=tid2eid)
    arguments.check_choice("renorm", renorm, (0, 1))
    arguments.check_tensors(x=x, **({} if bias is None else {"bias": bias}))
    scoring = SCORINGS[arguments.check_choice("norm_type", norm_type, (0, 1))]
    by_best_two = arguments.check_choice("group_select_mode", group_select_mode, (0, 1))
    logits = x.astype(jnp.float32)
    bias = None if bias is None else bias.astype(jnp.float32)
    with renamed(logits="x", n_groups="group_count", top_groups="k_group"):
        gates, experts, _ = route(
            logits,
            bias,
            k,
            scoring=scoring,
            renormalize=False,
            n_groups=group_count,
            top_groups=k_group,
            group_score="top2" if by_best_two else "max",
            backend=backend,
            interpret=interpret,
        )
    if renorm or scoring == "sigmoid":
        gates /= gates.sum(-1, keepdims=True) + eps
    norm_out = stages.score(logits, scoring=scoring) if out_flag else jnp.zeros_like(logits)
    return (gates * routed_scaling_factor).astype(x.dtype), experts, norm_out


def npu_moe_gating_top_k_softmax(
    x: jax.Array,
    finished: jax.Array | None = None,
    k: int = 1,
    *,
    backend: str = "auto",
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The k largest of a softmax over the experts, not renormalised. x has two or three axes.

    Returns:
      y in x's dtype, and int32 expert_idx and row_idx, each [..., k]. A row that is `finished` gets
      the expert N, which does not exist. row_idx[t, j] = j * T + t, with the tokens flattened.
    """
    arguments.check_tensors(x=x)
    if x.ndim not in (2, 3):
        raise ValueError(f"x has shape {x.shape}; it must be (T, N) or (B, S, N)")
    *outer, experts = x.shape
    tokens = math.prod(outer)
    with renamed(logits="x"):
        y, chosen, _ = route(
            x.reshape(tokens, experts),
            None,
            k,
            scoring="softmax",
            renormalize=False,
            backend=backend,
            interpret=interpret,
        )
    if finished is not None:
        done = as_array("finished", finished)
        if done.dtype != bool or done.shape != x.shape[:-1]:
            raise ValueError(
                f"finished is {done.dtype}{list(done.shape)}; it must be bool{outer}, one for each "
                "row of x"
            )
        chosen = jnp.where(done.reshape(tokens, 1), jnp.int32(experts), chosen)
    rows = jnp.arange(tokens * k, dtype=jnp.int32).reshape(k, tokens).T
    return y.reshape(*outer, k), chosen.reshape(*outer, k), rows.reshape(*outer, k)
