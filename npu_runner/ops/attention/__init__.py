"""`flash_attention` and `latent_attention`. `call.AttentionCall` gives these rows their meaning.

A backend lists the rows that it implements, so it refuses a new row until it is taught that one.
"""

import dataclasses

from npu_runner.core.signature import Option, Signature, parameter, tensor


def _scale(cache: str) -> Option:
    text = f"Multiplies an 8-bit {cache}."
    return tensor(f"{cache}_scale", "layout_kv", "float32", help=text, scalar=True, since=2)


_SCORES = "B Nq Sq Skv"
_PREFIX_HELP = "With --causal: all see this many keys."
_LAYOUT_KV_HELP = "Default: --layout. Or paged: PA_BBND, PA_BNBD, PA_NZ."
ATTENTION = Signature(
    "attention",
    inputs=[
        tensor("q", "layout", differentiable=True),
        tensor("k", "layout_kv", differentiable=True),
        tensor("v", "layout_kv", differentiable=True),
    ],
    options=[
        parameter("causal", "bool", False, help="A causal mask, aligned bottom-right."),
        tensor("mask", _SCORES, "bool", broadcasts=True),
        parameter("window", "window", help="-1 is unbounded."),
        tensor("prefix", "B", "int32", needs="causal", help=_PREFIX_HELP, scalar=True),
        tensor("q_offset", "B", "int32", help="Query i sits at key i + this.", scalar=True),
        tensor("sinks", "Nq", "float32", differentiable=True),
        tensor("bias", _SCORES, "float", broadcasts=True, differentiable=True, since=2),
        tensor("alibi_slopes", "B Nq", "float32", broadcasts=True, since=2),
        tensor("segment_ids", "B Sq", "int32", since=2),
        tensor(
            "segment_ids_kv",
            "B Skv",
            "int32",
            needs="segment_ids",
            second_of="segment_ids",
            since=2,
        ),
        parameter("dropout_rate", "float", 0.0, help="The share of weights dropped.", since=2),
        tensor("dropout_mask", _SCORES, "bool", broadcasts=True, needs="dropout_rate", since=2),
        tensor("tree_mask", "B M M", "bool", broadcasts=True, since=2),
        _scale("k"),
        _scale("v"),
        parameter("softcap", "float", help="Scores become softcap * tanh(scores / softcap)."),
        parameter("scale", "float", help="Default: 1/sqrt(D)."),
        tensor("seqused_q", "B", "int32", help="Each sequence's queries."),
        tensor("seqused_kv", "B", "int32", help="Each sequence's keys."),
        parameter("layout", "str", role="layout", help="BSND (default), BNSD or TND."),
        parameter("layout_kv", "str", role="layout", help=_LAYOUT_KV_HELP),
        parameter("layout_out", "str", role="layout", help="Default: --layout."),
        tensor("cu_seqlens_q", "B+1", "int32", role="layout", help="For TND: running totals."),
        tensor("cu_seqlens_kv", "B+1", "int32", role="layout", help="For TND: running totals."),
        tensor("block_table", "B max_pages", "int32", role="layout"),
        parameter("max_seqlen_q", "int", role="hint"),
        parameter("max_seqlen_kv", "int", role="hint"),
        parameter("return_lse", "bool", False, role="hint"),
        parameter("deterministic", "bool", False, role="hint", help="Repeat bit for bit."),
    ],
    results=[
        tensor("out", "layout_out", cotangent="dout"),
        tensor("lse", "layout_lse", "float32", cotangent="dlse", needs="return_lse"),
    ],
    axes={"B": "sequence", "Nq": "head", "Nkv": "KV head", "Sq": "query", "Skv": "key"},
)
_SHARED_WITH_LATENT = (
    *("causal", "tree_mask", "scale", "seqused_q", "seqused_kv"),
    *ATTENTION.names("layout", "hint"),
)
LATENT_ATTENTION = Signature(
    "latent_attention",
    inputs=[
        tensor("q", "layout", differentiable=True),
        tensor("kv", "layout_kv", differentiable=True),
    ],
    options=[
        tensor("q_rope", "layout", differentiable=True, needs="k_rope"),
        tensor("k_rope", "layout_kv", differentiable=True, needs="q_rope"),
        tensor("indices", "B Sq K", "int32", since=3),  # (T, K) in TND
        *(dataclasses.replace(ATTENTION.options[name], since=3) for name in ("window", "sinks")),
        _scale("kv"),
        _scale("k_rope"),
        *(ATTENTION.options[name] for name in _SHARED_WITH_LATENT),
    ],
    results=[*ATTENTION.results.values()],
    axes=ATTENTION.axes,
    positional=("q", "q_rope", "kv", "k_rope"),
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
    *("q_rope", "kv", "k_rope", "kv_scale", "k_rope_scale", "indices"),
)
