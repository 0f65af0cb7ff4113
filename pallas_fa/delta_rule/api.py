"""The front door of `gated_delta_rule`."""

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from pallas_fa import backends
from pallas_fa.attention.arguments import DTYPES, finite, flag
from pallas_fa.attention.lengths import as_ints, check_side, known
from pallas_fa.delta_rule.problem import Lengths, Spec, Tokens
from pallas_fa.delta_rule.transforms import LAYOUTS, OP, Options, describe


def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    beta: ArrayLike,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: ArrayLike | None = None,
    return_state: bool = False,
    state_indices: ArrayLike | None = None,
    layout: str = "BSND",
    cu_seqlens_q: ArrayLike | None = None,
    seqused_q: ArrayLike | None = None,
    backend: str = "auto",
    interpret: bool = False,
) -> Any:
    """The linear attention of Gated DeltaNet, and of KDA.

    Each value head has a state S of (Dk, Dv). For each token in turn:

        S ← exp(g)·S;   S ← S + beta · k (v - Sᵀk)ᵀ;   out = Sᵀ(scale · q)

    Args:
      q, k: (B, S, Nk, Dk), in bfloat16, float16 or float32.
      v: (B, S, Nv, Dv), in q's dtype. Value head h uses key head h // (Nv // Nk).
      g: the log of the decay, at most 0 and possibly -inf. (B, S, Nv), or for KDA (B, S, Nv, Dk).
      beta: (B, S, Nv).
      scale: a Python number; 1/√Dk by default.
      normalize_qk: first multiplies q and k by (Σx² + 1e-6)^-½.
      initial_state: float32 (B, Nv, Dk, Dv); zeros by default.
      return_state: also returns each sequence's last state.
      state_indices: int32 (B,). `initial_state` is then a pool of any number of states, of which
        each sequence has its own. The pool is always returned, and is updated in place if it is
        donated. A sequence with a negative index is padding.
      layout: "BSND"; "BNSD", with heads before tokens in every array; or "TND", with the
        sequences end to end and no B axis.
      cu_seqlens_q: for "TND", int32 (B + 1,): where each sequence starts, and the last one ends.
      seqused_q: int32 (B,): each sequence's length. The rest is padding, which may hold anything.
      backend: "gpu", "xla" or "auto". A named backend never falls back.
      interpret: runs the Pallas kernels in JAX's CPU interpreter.

    Returns:
      out, shaped like v and zero at padding; or (out, state). Both are differentiable in q, k, v,
      g, beta and `initial_state`.

    Raises:
      ValueError: an argument has the wrong type, shape, dtype or value.
    """
    if not isinstance(layout, str) or layout not in LAYOUTS:
        raise ValueError(f"layout={layout!r} must be one of {', '.join(map(repr, LAYOUTS))}")
    tokens = Tokens(*map(_floats, Tokens._fields, (q, k, v, g, beta)))
    _check_tokens(tokens, layout)
    initial = (
        None if initial_state is None else _floats("initial_state", initial_state, ("float32",))
    )
    given = {"cu_seqlens_q": cu_seqlens_q, "seqused_q": seqused_q, "state_indices": state_indices}
    lengths = Lengths(*map(as_ints, given, given.values()))
    if (layout == "TND") != (cu_seqlens_q is not None):
        raise ValueError("cu_seqlens_q and layout='TND' go together; pass both or neither")
    if lengths.cu_seqlens is not None and (
        lengths.cu_seqlens.ndim != 1 or not lengths.cu_seqlens.size
    ):
        raise ValueError(f"cu_seqlens_q has shape {lengths.cu_seqlens.shape}; it must be (B + 1,)")
    if state_indices is not None and (initial is None or initial.ndim != 4 or not len(initial)):
        raise ValueError("state_indices needs initial_state, a pool of one or more (Nv, Dk, Dv)")
    returns = flag("return_state", return_state) or state_indices is not None
    scale = tokens.q.shape[-1] ** -0.5 if scale is None else finite("scale", scale)
    options = Options(layout, scale, flag("normalize_qk", normalize_qk), returns)
    spec = describe(options, tokens, lengths, initial)
    _check_sequences(spec, lengths, initial)
    check_side("q", spec.extent, spec.extent, cu_seqlens_q, seqused_q)
    empty = not (tokens.v.size and spec.sequences)
    out, state, _ = OP(
        options, tokens, lengths, initial, backend=backend, interpret=interpret, trivial=empty
    )
    return (out, state) if returns else out


def _floats(name: str, x: object, dtypes: tuple[str, ...] = DTYPES) -> Any:
    backends.refuse_symbolic(name, backends.check_array(name, x, dtypes).shape)
    return x


def _check_tokens(tokens: Tokens[Any], layout: str) -> None:
    q, k, v, g, beta = tokens
    for name, x in (("q", q), ("v", v)):
        if x.ndim != len(layout):
            raise ValueError(
                f"{name} has shape {x.shape}; layout={layout!r} has {len(layout)} axes"
            )
    if len({jax.dtypes.canonicalize_dtype(x.dtype) for x in (q, k, v)}) > 1:
        raise ValueError(
            f"q, k and v have dtypes {q.dtype}, {k.dtype} and {v.dtype}; they must have one"
        )
    head = layout.index("N")
    if not (q.shape[head] and q.shape[-1] and v.shape[head]) or v.shape[head] % q.shape[head]:
        raise ValueError(
            f"q has shape {q.shape} and v {v.shape}; q needs heads and channels, and v's heads "
            "must be a positive multiple of q's"
        )
    rows = (*q.shape[:head], v.shape[head], *q.shape[head + 1 : -1])
    allowed = [q.shape], [(*rows, v.shape[-1])], [rows, (*rows, q.shape[-1])], [rows]
    for name, x, shapes in zip(Tokens._fields[1:], (k, v, g, beta), allowed, strict=True):
        if x.shape not in shapes:
            raise ValueError(
                f"{name} has shape {x.shape}; it must be {' or '.join(map(str, shapes))}"
            )


def _check_sequences(spec: Spec, lengths: Lengths[Any], initial: Any) -> None:
    for name, x in (("seqused_q", lengths.seqused), ("state_indices", lengths.slots)):
        if x is not None and x.shape != (spec.sequences,):
            raise ValueError(f"{name} has shape {x.shape}; it must be ({spec.sequences},)")
    shape = (spec.sequences if spec.pool is None else spec.pool, *spec.state_shape[1:])
    if initial is not None and initial.shape != shape:
        raise ValueError(f"initial_state has shape {initial.shape}; it must be {shape}")
    if (slots := known(lengths.slots)) is not None:
        used, counts = np.unique(slots[slots >= 0], return_counts=True)
        if (used >= shape[0]).any():
            raise ValueError(
                f"state_indices has {used[-1]}, but initial_state holds {shape[0]} states"
            )
        if (counts > 1).any():
            raise ValueError(
                f"state_indices has {used[counts.argmax()]} twice; each sequence needs its own"
            )
