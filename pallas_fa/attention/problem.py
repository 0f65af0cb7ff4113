"""The description of an attention call. It is all that a backend sees.

A backend is a module with two functions and a set::

    OPTIONS  # the options of `Spec` and `Operands` that it honours; any other is refused
    forward(spec, qkv, operands, plan, interpret) -> out, lse
    backward(spec, saved, operands, interpret) -> dq, dk, dv[, dbias]

`plan` is the caller's, or None. `lse` may come back None unless `spec.return_lse`; with
`spec.split_lse` it comes back as its two terms, (row_max, log(row_sum)). `dbias` is returned if
`spec.bias_grad`, in the bias's shape and any float dtype. A rotary part's two gradients come in its
place. A backend may also have `unsupported(spec, lengths)`: why it cannot run a call, or None.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

# NumPy where the values are known at trace time, so that work on them is folded away.
type Ints = np.ndarray | jax.Array
type Int = int | Ints
type Array = np.ndarray | jax.Array
type Qkv = tuple[jax.Array, ...]
type Lse = Any  # one array, or with `Spec.split_lse` a pair
type Shaped = Array | jax.ShapeDtypeStruct

MAX_HEAD_DIM = 256  # for which the Pallas kernels take every option
MAX_WINDOW_SIDE = 2**30  # which hides no key
PADDED_LAYOUTS = ("BSND", "BNSD")
PAGED_LAYOUTS = ("PA_BBND", "PA_BNBD", "PA_NZ", "PA_NZ_TOKENS")
# Fields of `Spec` that describe an operand, and count as the same option.
_PART_OF = dict.fromkeys(("bias_shape", "bias_dtype", "split_lse"), "bias")
_PART_OF |= {"rope_dim": "q_rope", "by_depth": "tree_mask"}
# What "gpu", "tpu" and "xla" all take. A new option is refused until a backend adds it to its own.
COMMON_OPTIONS = frozenset(
    {"scale", "causal", "left", "right", "traced_window", "softcap", "return_lse", "deterministic"}
    | {"block_table", "mask", "sinks", "bias", "bias_grad", "alibi_slopes", "tree_mask"}
    | {"q_segment_ids", "kv_segment_ids", "dropout_rate", "dropout_seeds", "dropout_mask"}
    | {"kv_dtype", "k_scale", "v_scale", "q_rope", "k_rope", "k_rope_scale"}
)


@dataclasses.dataclass(frozen=True)
class Shapes:
    """What every call has. Layouts have their canonical names."""

    batch: int
    heads_q: int
    heads_kv: int
    head_dim: int
    head_dim_v: int
    dtype: np.dtype
    layout_q: str
    layout_kv: str
    layout_out: str
    extent_q: int  # q's token axis: S, or T for TND
    extent_kv: int  # k's token axis; with pages, max_blocks * page_size
    max_q: int  # no sequence has more queries
    max_kv: int  # no sequence has more keys
    page_size: int | None

    @property
    def group(self) -> int:
        """Query heads that share one KV head."""
        return self.heads_q // self.heads_kv

    @property
    def paged(self) -> bool:
        return self.page_size is not None


_SHAPE_FIELDS = len(dataclasses.fields(Shapes))


@dataclasses.dataclass(frozen=True)
class Spec(Shapes):
    """The static part of a call. Each field here is an option, in use unless it has its default."""

    scale: float
    causal: bool = False
    left: int | None = None  # the window's sides
    right: int | None = None
    traced_window: bool = False  # a side of MAX_WINDOW_SIDE then stands for that in `Sequences`
    softcap: float | None = None
    return_lse: bool = False
    deterministic: bool = False
    bias_shape: tuple[int, ...] | None = None
    bias_dtype: np.dtype | None = None
    bias_grad: bool = False  # only ever in a backward pass
    # Beside a bias such as -1e9, float32 cannot hold row_max + log(row_sum) in one number.
    split_lse: bool = False
    by_depth: bool = False  # a mask or ALiBi uses positions, and in a tree those are depths
    dropout_rate: float = 0.0
    kv_dtype: np.dtype | None = None  # int8 or float8_e4m3fn, if k and v do not have q's
    rope_dim: int | None = None  # in latent attention, where v is k; 0 with no rotary part
    scale_blocks: int = 1  # of channels, in a latent cache's scale by token

    @property
    def latent(self) -> bool:
        return self.rope_dim is not None

    @property
    def options(self) -> list[str]:
        """Those in use."""
        fields = dataclasses.fields(self)[_SHAPE_FIELDS:]
        used = (field for field in fields if getattr(self, field.name) != field.default)
        return [_PART_OF.get(field.name, field.name) for field in used]


class Sequences(NamedTuple):
    """Where each sequence lies: int32[B] each, already clamped to the arrays' extents.

    Starts are 0 outside TND. Query i sits at key i + offset. `prefix` is 0 when none was given.
    `offset` lies within +-2**29 and window sides are at most 2**30, so no sum overflows.
    """

    q_start: Ints
    q_len: Ints
    kv_start: Ints
    kv_len: Ints
    offset: Ints
    prefix: Ints
    left: Ints  # the window's sides if they are traced, and else MAX_WINDOW_SIDE
    right: Ints

    @property
    def static(self) -> bool:
        return all(isinstance(field, np.ndarray) for field in self)

    @property
    def alike(self) -> bool:
        """Whether all sequences are known to have the same lengths and offsets."""
        return self.static and all((field == field[:1]).all() for field in self)


class Saved[T](NamedTuple):
    """What a backward pass reads: arrays outside a kernel, and Refs inside."""

    q: T
    k: T
    v: T
    dout: T
    lse: T
    delta: T  # float32, like the LSE: the row sums of out * dout, less the LSE's cotangent


class Operands(NamedTuple):
    """The array arguments besides q, k and v. Each that may be None is an option."""

    sequences: Sequences
    lengths: Any  # the `Lengths` that they come from, for a kernel that clamps them itself
    block_table: jax.Array | None = None  # int32 (B, max_blocks), as given: backends clamp it
    mask: jax.Array | None = None  # bool (B or 1, Nq or 1, Sq or 1, Skv or 1)
    sinks: jax.Array | None = None  # float32 (Nq,)
    bias: jax.Array | None = None  # float32 or q's dtype, shaped like a mask
    alibi_slopes: jax.Array | None = None  # float32 (B or 1, Nq)
    q_segment_ids: jax.Array | None = None  # int32 (B, Sq); given together with the keys'
    kv_segment_ids: jax.Array | None = None  # int32 (B, Skv)
    # With a `dropout_rate`, one of these two is given.
    dropout_seeds: jax.Array | None = None  # uint32 (B or 1, Nq or 1, 2), for `dropout.keep`
    dropout_mask: jax.Array | None = None  # bool, shaped like a mask
    tree_mask: jax.Array | None = None  # bool (B or 1, M, M), with M >= spec.max_q
    q_rope: jax.Array | None = None  # like q, with rope_dim as its last axis
    k_rope: jax.Array | None = None  # likewise like k; in q's dtype, or 8-bit
    # A scale is float32, and None stands for 1. With two axes it is (Nkv or 1, D or 1). With more
    # it is by token: in `layouts.scale_layout`, with Nkv or 1 heads and `scale_blocks` columns.
    k_scale: jax.Array | None = None
    v_scale: jax.Array | None = None  # in latent attention, the same as k_scale
    k_rope_scale: jax.Array | None = None
    indices: jax.Array | None = None  # int32 (B, Sq, K) or (T, K), as given, with K >= 1

    @property
    def options(self) -> set[str]:
        """Those in use."""
        return {name for name in self._fields[2:] if getattr(self, name) is not None}
