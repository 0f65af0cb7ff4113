"""The Ascend 950's calls, as `cann_ops_transformer` has them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_fa import backends
from pallas_fa.ascend import arguments
from pallas_fa.attention import layouts
from pallas_fa.attention.api import flash_attention, plan_attention
from pallas_fa.attention.arguments import check_arguments, renamed
from pallas_fa.attention.gpu.scheduler.plan import Plan
from pallas_fa.attention.lengths import as_ints, is_int, known
from pallas_fa.attention.options import Options
from pallas_fa.attention.problem import Spec

NO_MASK, CAUSAL, UPPER_TRIANGLE, PREFIX_CAUSAL, WINDOW = MASK_MODES = range(5)
_NAMES = {"layout": "layout_q", "scale": "softmax_scale", "mask": "attn_mask"}


@functools.partial(
    jax.tree_util.register_dataclass, data_fields=["lengths"], meta_fields=["settings"]
)
@dataclasses.dataclass(frozen=True)
class Metadata:
    """What `flash_attn_metadata` was told.

    Our plan also depends on the arrays' extents and the block size, which that call is not given.
    So the first `flash_attn` outside `jit` makes the plan, and later ones reuse it.
    """

    lengths: dict[str, Any]
    settings: tuple[tuple[str, Any], ...]  # those that were stated

    @functools.cached_property
    def _plans(self) -> dict[tuple[Spec, bool], Plan]:
        return {}

    def check(self, spec: Spec, keywords: dict[str, Any], **mask_settings: int) -> None:
        """Raises if the call is not the one described. Ascend computes rubbish in that case."""
        call: dict[str, Any] = {
            **mask_settings,
            "num_heads_q": spec.heads_q,
            "num_heads_kv": spec.heads_kv,
            "head_dim": spec.head_dim,
            "head_dim_v": spec.head_dim_v,
            "batch_size": spec.batch,
            "dropout_p": spec.dropout_rate,
            "layout_q": spec.layout_q,
            "layout_kv": spec.layout_kv.removesuffix("_TOKENS"),
            "layout_out": spec.layout_out,
        }
        pairs = [(name, stated, call[name]) for name, stated in self.settings]
        for name, stated in self.lengths.items():
            given = as_ints(name, keywords[name])
            if given is None or (known(stated) is not None and known(given) is not None):
                pairs.append((name, stated, given))
        for name, stated, given in pairs:
            if given is None or not np.array_equal(stated, given):
                raise ValueError(
                    f"metadata was made for {name}={stated}, but this call has {name}={given}; "
                    "give flash_attn_metadata and flash_attn the same arguments"
                )

    def plan(
        self, spec: Spec, qkv: tuple[Any, ...], keywords: dict[str, Any], interpret: bool
    ) -> Plan | None:
        """The kept plan. None where the call must plan for itself."""
        sides = ("cu_seqlens_q", "cu_seqlens_kv", "seqused_q", "seqused_kv", "prefix")
        if {name for name in sides if keywords[name] is not None} != set(self.lengths):
            return None
        if _traced((qkv, keywords, self.lengths)):
            return None
        if (spec, interpret) not in self._plans:
            plan = plan_attention(*qkv, backend="gpu", interpret=interpret, **keywords)
            if _traced(plan):
                return plan
            self._plans[spec, interpret] = plan
        return self._plans[spec, interpret]


def flash_attn_metadata(
    num_heads_q: int,
    num_heads_kv: int,
    head_dim: int,
    *,
    head_dim_v: int | None = None,
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_kv: ArrayLike | None = None,
    seqused_q: ArrayLike | None = None,
    seqused_kv: ArrayLike | None = None,
    batch_size: int | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_kv: int | None = None,
    mask_mode: int | None = None,
    win_left: int | None = None,
    win_right: int | None = None,
    layout_q: str | None = None,
    layout_kv: str | None = None,
    layout_out: str | None = None,
    is_grad_enabled: bool = False,
    dropout_p: float = 0.0,
) -> Metadata:
    """Describes a `flash_attn` call, which is then checked against every argument stated here.

    The result is a pytree, and the lengths may be traced. Gradients need no `is_grad_enabled`.
    """
    counts = {"num_heads_q": num_heads_q, "num_heads_kv": num_heads_kv, "head_dim": head_dim}
    for name, count in counts.items():
        if not is_int(count) or count < 1:
            raise ValueError(f"{name}={count!r} must be an int, 1 or more")
    if num_heads_q % num_heads_kv:
        raise ValueError(
            f"num_heads_q={num_heads_q} must be a multiple of num_heads_kv={num_heads_kv}"
        )
    _bound("max_seqlen_q", max_seqlen_q)
    _bound("max_seqlen_kv", max_seqlen_kv)
    _mask_keywords(WINDOW if mask_mode is None else mask_mode, win_left, win_right)
    settings: dict[str, Any] = counts | {
        "head_dim_v": _bound("head_dim_v", head_dim_v),
        "batch_size": _bound("batch_size", batch_size),
        "mask_mode": mask_mode,
        "win_left": win_left,
        "win_right": win_right,
        "dropout_p": dropout_p or None,
    }
    for name, layout, allowed in (
        ("layout_q", layout_q, layouts.QUERY_LAYOUTS),
        ("layout_kv", layout_kv, layouts.KEY_LAYOUTS),
        ("layout_out", layout_out, layouts.QUERY_LAYOUTS),
    ):
        if layout is not None:
            settings[name] = layouts.canonical_layout(name, layout, allowed).removesuffix("_TOKENS")
    lengths = {
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_kv": cu_seqlens_kv,
        "seqused_q": seqused_q,
        "seqused_kv": seqused_kv,
    }
    return Metadata(
        {name: _snapshot(name, value) for name, value in lengths.items() if value is not None},
        tuple((name, value) for name, value in settings.items() if value is not None),
    )


def flash_attn(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    block_table: ArrayLike | None = None,
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_kv: ArrayLike | None = None,
    seqused_q: ArrayLike | None = None,
    seqused_kv: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    attn_mask: ArrayLike | None = None,
    metadata: Metadata | Plan | None = None,
    softmax_scale: float = 1.0,
    mask_mode: int = 0,
    win_left: int = -1,
    win_right: int = -1,
    max_seqlen_q: int = -1,
    max_seqlen_kv: int = -1,
    layout_q: str = "BSND",
    layout_kv: str = "BSND",
    layout_out: str = "BSND",
    return_softmax_lse: bool = False,
    dropout_p: float = 0.0,
    seed: object = None,
    offset: object = None,
    *,
    prefix: ArrayLike | None = None,
    backend: str = "auto",
    interpret: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """aclnnFlashAttn. Arguments that are not listed here are those of `flash_attention`.

    Args:
      attn_mask: int8, 1 = hidden, applied together with the mode. In modes 3 and 4 a mask of
        shape (2048, 2048) is Ascend's fixed template, and is not applied.
      metadata: from `flash_attn_metadata`, a plan from `plan_attention`, or None.
      softmax_scale: 0 means 1/sqrt(D). The default, 1.0, is Ascend's.
      mask_mode: 0 none; 1 and 3 causal; 2 upper triangle; 4 window. All align bottom-right.
      win_left, win_right: the window of mode 4; -1 is unbounded.
      dropout_p, seed, offset: the same seed and offset drop the same weights, but not the card's.
      prefix: in mode 3, every query also sees the keys j < prefix. Ascend has no such argument.

    Returns:
      (out, lse). The LSE of a row with no key is +inf. Without `return_softmax_lse` it is empty.
    """
    arguments.check_tensors(q=q, k=k, v=v)
    keywords = _mask_keywords(mask_mode, win_left, win_right)
    if prefix is not None and mask_mode != PREFIX_CAUSAL:
        raise ValueError(f"prefix={prefix!r} needs mask_mode=3, not mask_mode={mask_mode}")
    is_template = mask_mode >= PREFIX_CAUSAL and np.shape(attn_mask) == arguments.TEMPLATE_SHAPE  # type: ignore[arg-type]
    if attn_mask is not None and not is_template:
        keywords["mask"] = arguments.keep_mask("attn_mask", attn_mask)
    is_default_scale = known(softmax_scale) is not None and np.all(known(softmax_scale) == 0)
    keywords |= {
        "scale": None if is_default_scale else softmax_scale,
        "prefix": prefix,
        "sinks": sinks,
        "layout": layout_q,
        "layout_kv": layout_kv,
        "layout_out": layout_out,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_kv": cu_seqlens_kv,
        "seqused_q": seqused_q,
        "seqused_kv": seqused_kv,
        "max_seqlen_q": _bound("max_seqlen_q", max_seqlen_q),
        "max_seqlen_kv": _bound("max_seqlen_kv", max_seqlen_kv),
        "block_table": block_table,
        "return_lse": return_softmax_lse,
        **arguments.dropout_keywords(dropout_p, seed, offset),
    }
    with renamed(**_NAMES, plan="metadata", dropout_rate="dropout_p"):
        plan = None
        if isinstance(metadata, Metadata):
            spec, _ = check_arguments(q, k, v, Options(**keywords))
            metadata.check(
                spec, keywords, mask_mode=mask_mode, win_left=win_left, win_right=win_right
            )
            # Only the GPU's kernels run from a plan.
            if backend == "gpu" or (backend == "auto" and backends.available("gpu")):
                plan = metadata.plan(spec, (q, k, v), keywords, interpret)
        elif metadata is None or isinstance(metadata, Plan):
            plan = metadata
        else:
            raise ValueError(
                f"metadata is a {type(metadata).__name__}; it must come from "
                "pallas_fa.ascend.flash_attn_metadata or plan_attention, or be None"
            )
        result = flash_attention(
            q, k, v, plan=plan, backend=backend, interpret=interpret, **keywords
        )
    out, lse = result if return_softmax_lse else (result, None)
    return out, arguments.ascend_lse(lse)


def flash_attn_grad(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    dout: ArrayLike,
    attn_out: ArrayLike,
    softmax_lse: ArrayLike,
    cu_seqlens_q: ArrayLike | None = None,
    cu_seqlens_kv: ArrayLike | None = None,
    seqused_q: ArrayLike | None = None,
    seqused_kv: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    attn_mask: ArrayLike | None = None,
    metadata: Metadata | Plan | None = None,
    softmax_scale: float = 0.0,
    *settings: Any,
    **keywords: Any,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """(dq, dk, dv, dsink). The other arguments are `flash_attn`'s. dsink is empty without sinks.

    This runs the forward pass again in place of reading `attn_out` and `softmax_lse`. `jax.grad`
    of `flash_attn` does not, so prefer that.
    """
    lengths = (cu_seqlens_q, cu_seqlens_kv, seqused_q, seqused_kv)

    def forward(qkv: tuple[Any, Any, Any], sinks: Any) -> jax.Array:
        rest: tuple[Any, ...] = (sinks, attn_mask, metadata, softmax_scale, *settings)
        return flash_attn(*qkv, None, *lengths, *rest, **keywords)[0]

    arguments.check_tensors(q=q, k=k, v=v, dout=dout)
    out, vjp = jax.vjp(forward, (q, k, v), sinks)
    if np.shape(dout) != out.shape:
        raise ValueError(f"dout has shape {np.shape(dout)}; it must be the output's, {out.shape}")
    (dq, dk, dv), dsink = vjp(jnp.asarray(dout, out.dtype))
    return dq, dk, dv, jnp.zeros(0, jnp.float32) if sinks is None else dsink


def _traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _snapshot(name: str, lengths: object) -> Any:
    """A serving loop may update its NumPy lengths in place, which must not revive an old plan."""
    array = as_ints(name, lengths)
    return array.copy() if isinstance(array, np.ndarray) else array


def _bound(name: str, value: object) -> int | None:
    """An int for which Ascend writes -1 to mean "none"."""
    if value is not None and (not is_int(value) or value < -1):
        raise ValueError(f"{name}={value!r} must be an int, 0 or more, or -1 for none")
    return None if value is None or value == -1 else int(value)


def _mask_keywords(mask_mode: object, win_left: object, win_right: object) -> dict[str, Any]:
    mode = arguments.check_choice("mask_mode", mask_mode, MASK_MODES)
    window = _bound("win_left", win_left), _bound("win_right", win_right)
    if mode == WINDOW:
        return {"window": window}
    if window != (None, None):
        raise ValueError(
            f"win_left={win_left} and win_right={win_right} must be -1 with mask_mode={mode}; "
            "a window needs mask_mode=4"
        )
    return {"window": (0, None)} if mode == UPPER_TRIANGLE else {"causal": mode != NO_MASK}
