"""Every argument of every op, one row each. Flags, cases, shrinking and backends read these tables.

A backend lists the rows that it implements, so it refuses a new row until it is taught that one.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Arguments = Mapping[str, Any]  # a case's parameters and tensors, by the library's names


@dataclass(frozen=True)
class Option:
    """`kind` is a parameter's type, or a tensor's dtype, where "input" is the first input's
    (or 8 bits, for a cache), and a "float" tensor has that or float32.

    `axes` is None for a parameter. For a tensor it names the axes, or else the layout that gives
    them. A tensor with fewer axes is aligned right, and an axis of size 1 is broadcast.
    """

    name: str
    kind: Literal["bool", "int", "float", "str", "window", "int32", "float32", "input"]
    axes: str | None = None
    default: bool | float | str | None = None
    differentiable: bool = False
    # "layout" says where the tokens lie. A "hint" never changes a result, so any backend takes it.
    role: Literal["input", "cotangent", "option", "layout", "hint"] = "option"
    needs: str = ""  # the option without which this one means nothing
    help: str = ""  # of its flag; a row without help has no flag
    scalar: bool = False  # a tensor that may also be one number, which is stored as a parameter
    alias: str = ""  # a second name for its flag
    second_of: str = ""  # the option that the function takes as a pair, with this as its second
    since: int = 1  # the format version of a case that uses it, which older releases then refuse


class Signature:
    """How an op's function is called, and what it returns."""

    def __init__(self, positional: tuple[str, ...], results: dict[str, str], *rows: Option) -> None:
        self.positional = positional
        self.results = results  # in order, each with the tensor that holds its cotangent, if any
        self.options = {row.name: row for row in rows}

    def names(self, *roles: str) -> tuple[str, ...]:
        return tuple(row.name for row in self.options.values() if row.role in roles)

    @property
    def tensors(self) -> tuple[str, ...]:
        return tuple(row.name for row in self.options.values() if row.axes is not None)

    @property
    def differentiable(self) -> tuple[str, ...]:
        return tuple(row.name for row in self.options.values() if row.differentiable)

    @property
    def defaults(self) -> dict[str, Any]:
        return {row.name: row.default for row in self.options.values() if row.default is not None}

    def keywords(self, arguments: Arguments) -> dict[str, Any]:
        """Stored arguments as a function takes them: a window, or two tensors, as a pair."""
        given = dict(arguments)
        for row in self.options.values():
            if row.kind == "window" and given.get(row.name):
                given[row.name] = tuple(given[row.name])
            elif row.second_of and given.get(row.name) is not None:
                given[row.second_of] = given.get(row.second_of), given.pop(row.name)
        return given

    def unpaired(self, arguments: Arguments) -> dict[str, Any]:
        """The inverse of `keywords` for a pair of tensors."""
        given = dict(arguments)
        for row in self.options.values():
            pair = given.get(row.second_of)
            if isinstance(pair, (tuple, list)) and len(pair) == 2 and np.ndim(pair[0]) == 2:
                given[row.second_of], given[row.name] = pair
        return given

    def in_use(self, arguments: Arguments) -> list[str]:
        """The arguments that can change the result. One that is not in the table always can."""
        defaults, hints = self.defaults, self.names("hint")
        return [
            name
            for name, value in arguments.items()
            if value is not None and name not in hints
            if not (isinstance(value, (int, float, str)) and value == defaults.get(name))
        ]


def _scale(cache: str) -> Option:
    text = f"Multiplies an 8-bit {cache}."
    return Option(f"{cache}_scale", "float32", "layout_kv", help=text, scalar=True, since=2)


_SCORES = "B Nq Sq Skv"
ATTENTION = Signature(
    ("q", "k", "v"),
    {"out": "dout", "lse": "dlse"},
    Option("q", "input", "layout", differentiable=True, role="input"),
    Option("k", "input", "layout_kv", differentiable=True, role="input"),
    Option("v", "input", "layout_kv", differentiable=True, role="input"),
    Option("dout", "input", "layout_out", role="cotangent"),
    Option("causal", "bool", default=False, help="A causal mask, aligned bottom-right."),
    Option("dlse", "float32", "layout_lse", role="cotangent", needs="dout"),
    Option("mask", "bool", _SCORES),
    Option("window", "window", help="-1 is unbounded."),
    Option(
        "prefix",
        "int32",
        "B",
        needs="causal",
        help="With --causal: all see this many keys.",
        scalar=True,
    ),
    Option("q_offset", "int32", "B", help="Query i sits at key i + this.", scalar=True),
    Option("sinks", "float32", "Nq", differentiable=True),
    Option("bias", "float", _SCORES, differentiable=True, since=2),
    Option("alibi_slopes", "float32", "B Nq", since=2),
    Option("segment_ids", "int32", "B Sq", since=2),
    Option(
        "segment_ids_kv", "int32", "B Skv", needs="segment_ids", second_of="segment_ids", since=2
    ),
    Option("dropout_rate", "float", default=0.0, help="The share of weights dropped.", since=2),
    Option("dropout_mask", "bool", _SCORES, needs="dropout_rate", since=2),
    Option("tree_mask", "bool", "B M M", since=2),
    _scale("k"),
    _scale("v"),
    Option("softcap", "float", help="Scores become softcap * tanh(scores / softcap)."),
    Option("scale", "float", help="Default: 1/sqrt(D)."),
    Option("seqused_q", "int32", "B", help="Each sequence's queries."),
    Option("seqused_kv", "int32", "B", help="Each sequence's keys."),
    Option("layout", "str", role="layout", help="BSND (default), BNSD or TND."),
    Option(
        "layout_kv",
        "str",
        role="layout",
        help="Default: --layout. Or paged: PA_BBND, PA_BNBD, PA_NZ.",
    ),
    Option("layout_out", "str", role="layout", help="Default: --layout."),
    Option("cu_seqlens_q", "int32", "B+1", role="layout", help="For TND: running totals."),
    Option("cu_seqlens_kv", "int32", "B+1", role="layout", help="For TND: running totals."),
    Option("block_table", "int32", "B max_pages", role="layout"),
    Option("max_seqlen_q", "int", role="hint"),
    Option("max_seqlen_kv", "int", role="hint"),
    Option("return_lse", "bool", default=False, role="hint"),
    Option("deterministic", "bool", default=False, role="hint", help="Repeat bit for bit."),
)
_SHARED_WITH_LATENT = (
    *("causal", "tree_mask", "scale", "seqused_q", "seqused_kv"),
    *ATTENTION.names("layout", "hint"),
)
LATENT_ATTENTION = Signature(
    ("q", "q_rope", "kv", "k_rope"),
    {"out": "", "lse": ""},
    *(Option(name, "input", "layout", role="input") for name in ("q", "q_rope")),
    *(Option(name, "input", "layout_kv", role="input") for name in ("kv", "k_rope")),
    _scale("kv"),
    _scale("k_rope"),
    *(ATTENTION.options[name] for name in _SHARED_WITH_LATENT),
)
ROUTER = Signature(
    ("logits", "bias", "k"),
    {"routed_weights": "dout", "indices": "", "shared_weights": "dshared"},
    Option("logits", "input", "T E+shared", differentiable=True, role="input"),
    Option("k", "int", role="input", help="Router and top_k: how many to keep.", alias="--top-k"),
    Option("bias", "float32", "E"),
    Option("dout", "input", "T k", role="cotangent"),
    Option("dshared", "input", "T shared", role="cotangent", needs="dout"),
    Option("n_shared", "int", default=0, help="Router: the last columns.", alias="--shared"),
    Option("route_scale", "float", default=1.0, help="Router: multiplies the weights."),
    Option("global_scale", "float", default=1.0, help="Router: and so does this."),
    Option("scoring", "str", default="sigmoid", help="Router: sigmoid (default) or softmax."),
    Option(
        "renormalize",
        "bool",
        default=True,
        help="Router: divide the weights by their sum (default).",
    ),
    Option("n_groups", "int", default=1, help="Router: groups of experts."),
    Option("top_groups", "int", default=1, help="Router: groups to choose from."),
)
TOP_K = Signature(
    ("x", "k"),
    {"values": "", "indices": ""},
    Option("x", "input", "... N", role="input"),
    Option("k", "int", role="input"),
)
MATMUL = Signature(
    ("a", "b"),
    {"out": ""},
    Option("a", "input", "... M K", role="input"),
    Option("b", "input", "... K N", role="input"),
)
# What every built-in backend takes. Spelled out, so that a new row joins neither.
BASIC_ATTENTION = (
    *("q", "k", "v", "dout", "scale", "causal", "window", "prefix", "q_offset", "mask"),
    *("layout", "layout_kv", "layout_out", "seqused_q", "seqused_kv"),
)
# What the runner's two backends take besides.
RUNNER_ATTENTION = (
    *BASIC_ATTENTION,
    *("dlse", "sinks", "block_table", "cu_seqlens_q", "cu_seqlens_kv", "bias", "alibi_slopes"),
    *("segment_ids", "dropout_rate", "dropout_mask", "tree_mask", "k_scale", "v_scale"),
    *("q_rope", "kv", "k_rope", "kv_scale", "k_rope_scale"),
)
BASIC_ROUTER = (
    *("logits", "k", "bias", "dout", "dshared", "n_shared", "route_scale", "global_scale"),
    *("scoring", "renormalize", "n_groups", "top_groups"),
)
PLAIN_OPS = {"top_k": ("x", "k"), "matmul": ("a", "b")}  # one call in any framework
CUSTOM_OP = "custom"  # each case names its own arguments and results; see `core.custom`
ATEN_OP = "op.aten"  # the parameter that names the op of a recorded custom case
# The ops that a store may hold.
OPS = {
    "attention": ATTENTION,
    "latent_attention": LATENT_ATTENTION,
    "router": ROUTER,
    "top_k": TOP_K,
    "matmul": MATMUL,
    CUSTOM_OP: Signature((), {}),
}
