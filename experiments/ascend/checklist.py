"""One small case for each thing that only a card can settle. docs/ascend/card.md says which."""

from typing import Any

import numpy as np

from lab import cases
from lab.ops.delta_rule.op import OP as DELTA_RULE
from lab.ops.indexer.op import OP as INDEXER
from lab.ops.moe.op import OP as MOE
from lab.ops.recipe import drawn

_RAGGED = (None, 8, 2, [70, 1, 130], [200, 90, 130], 128)
_PREFILL = (2, 8, 2, 130, 200, 128)
_TND_CAUSAL = {"layout": "TND", "causal": True}
_LATENT = {"rope_dim": 64, "layout_kv": "PA_BNBD"}
_LISTS = {"indices": 64, **_TND_CAUSAL}
_INT8 = {"kv_dtype": "int8", "dtype": "bfloat16", "layout": "BNSD"}

# Name -> (B, Nq, Nkv, Sq, Skv, D), and the other arguments.
_ATTENTION: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {
    "plain": (_PREFILL, {}),
    "causal": (_PREFILL, {"causal": True}),
    "window": (_PREFILL, {"window": (40, None)}),
    "decode-window": ((2, 8, 2, 1, [300, 77], 128), {"window": (50, 0), "layout_kv": "PA_NZ"}),
    "no-key": ((2, 8, 2, 200, 130, 128), {"causal": True}),
    "no-key-sinks": ((2, 8, 2, 200, 130, 128), {"causal": True, "sinks": True}),
    "padded": ((None, 8, 2, [70, 30], [90, 60], 128), {"seqused_q": np.array([50, 30], np.int32)}),
    "sinks": (_PREFILL, {"sinks": True}),
    "ragged": (_RAGGED, _TND_CAUSAL | {"dtype": "float16"}),
    "ragged-paged": (_RAGGED, _TND_CAUSAL | {"layout_kv": "PA_BBND", "dtype": "bfloat16"}),
    "ragged-sinks": (_RAGGED, _TND_CAUSAL | {"sinks": True}),
    "ragged-grad": (_RAGGED, _TND_CAUSAL | {"grad": True, "sinks": True}),
    "dense-mask": (_PREFILL, {"dense_mask": 0.5}),
    "dims-192-128": ((2, 8, 2, 130, 200, 192), {"head_dim_v": 128, "grad": True}),
    "dense-mask-grad": (_PREFILL, {"dense_mask": 0.5, "grad": True}),
    "ragged-decode-window": ((2, 8, 2, 1, [300, 77], 64), {"window": (50, 0), "layout": "TND"}),
    "ragged-256": ((*_RAGGED[:-1], 256), _TND_CAUSAL),
    "bias": (_PREFILL, {"bias": "NQK"}),
    "alibi": ((2, 8, 2, 130, 130, 128), {"alibi_slopes": True, "q_offset": 5, "grad": True}),
    "dropout": (_PREFILL, {"dropout_rate": 0.25, "bias": "BNQK"}),
    "latent": ((2, 16, 1, 1, [300, 77], 512), _LATENT | {"layout": "BNSD"}),
    "latent-tree": (
        (2, 16, 1, [4, 3], [300, 77], 512),
        _LATENT | {"layout": "TND", "tree_mask": True},
    ),
    "sparse": ((2, 16, 1, 3, [300, 77], 512), _LATENT | _LISTS | {"return_lse": False}),
    "sparse-grad": ((2, 16, 1, 3, [300, 77], 512), _LISTS | {"rope_dim": 64, "grad": True}),
    "int8-nz": ((2, 8, 2, 1, [300, 77], 128), _INT8 | {"layout_kv": "PA_NZ"}),
    "int8-tokens": (
        (2, 8, 2, 1, [300, 77], 128),
        _INT8 | {"layout_kv": "PA_BNBD", "kv_scales": "token"},
    ),
}


def recipes() -> list[cases.Recipe]:
    attention = [
        cases.attention(f"check-{name}", *sizes, sharp=True, **options)
        for name, (sizes, options) in _ATTENTION.items()
    ]
    tied = {"logits": np.zeros((8, 64), np.float16)}
    dims = {"Dk": 128, "Dv": 128}
    return [
        *attention,
        cases.router("check-router-groups", 64, 256, 8, n_groups=8, top_groups=4, sharp=True),
        cases.from_tensors("check-router-ties", "router", tied, {"k": 8}, {}),
        *(
            drawn(MOE, f"check-moe-{name}", **MOE.samples[name])
            for name in ("gpt-oss", "int8", "w8a8")
        ),
        *(
            drawn(DELTA_RULE, f"check-delta-{name}", **{**DELTA_RULE.samples[name], **dims})
            for name in ("default", "decode")
        ),
        drawn(INDEXER, "check-indexer", **{**INDEXER.samples["default"], "N": 64, "top_k": 160}),
    ]
