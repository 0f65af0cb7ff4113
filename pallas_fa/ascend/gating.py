"""Ascend's router calls, as `torch_npu` has them."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_fa.ascend import arguments
from pallas_fa.attention.lengths import as_array, is_int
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
    groups = {"n_groups": group_count, "top_groups": k_group}

    def choose(logits: jax.Array, bias: jax.Array | None, k: int, **keywords: Any) -> Any:
        with arguments.renamed(logits="x", n_groups="group_count", top_groups="k_group"):
            return route(logits, bias, k, scoring=scoring, renormalize=False, **keywords)[:2]

    if by_best_two or (is_int(k_group) and k_group == group_count):
        gates, experts = choose(logits, bias, k, backend=backend, interpret=interpret, **groups)
    elif backend in ("auto", "xla"):
        jax.eval_shape(lambda: choose(logits, bias, k, backend="xla", **groups))  # the checks
        experts = _choose_by_best(stages.score(logits, bias, scoring=scoring), k, **groups)
        gates = stages.finalize(logits, experts, scoring=scoring, renormalize=False)[0]
    else:
        raise arguments.UnsupportedArgument(
            f"group_select_mode=0 with groups has no kernel on backend={backend!r}; "
            "use group_select_mode=1, or backend='xla'"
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
    with arguments.renamed(logits="x"):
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


def _choose_by_best(scores: jax.Array, k: int, n_groups: int, top_groups: int) -> jax.Array:
    size = scores.shape[1] // n_groups
    best = scores.reshape(len(scores), n_groups, size).max(-1)
    groups = jnp.sort(stages.select(best, top_groups))  # in order, so ties go to the lower index
    open_experts = (groups[..., None] * size + jnp.arange(size)[None, None]).reshape(
        len(scores), top_groups * size
    )
    chosen = stages.select(jnp.take_along_axis(scores, open_experts, 1), k)
    return jnp.take_along_axis(open_experts, chosen, 1).astype(jnp.int32)
