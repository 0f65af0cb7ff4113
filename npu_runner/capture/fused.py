"""Attention and routers that are one op: PyTorch's, torch_npu's and vllm-ascend's."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from npu_runner.ascend import device
from npu_runner.ascend.backend import attention_call
from npu_runner.ascend.repack import Repacking, require
from npu_runner.capture import ascend_calls, dense
from npu_runner.capture.calls import Recorded, Values
from npu_runner.capture.dataflow import Argument
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.pytorch.convert import to_numpy

Reader = Callable[[Values, list[np.ndarray]], Recorded]
SDPA = "scaled_dot_product_attention"
READERS: dict[str, Reader] = {
    SDPA: dense.sdpa,
    "flash_attn": ascend_calls.flash_attn,
    **{f"npu_fusion_attention{v}": ascend_calls.fusion for v in ("", "_v3")},
    "npu_fusion_attention_v2": ascend_calls.fusion_v2,
    "npu_fused_infer_attention_score": ascend_calls.infer_v1,
    "npu_fused_infer_attention_score_v2": ascend_calls.infer,
    "_npu_paged_attention": ascend_calls.paged_attention,
    **{f"{owner}moe_gating_top_k": ascend_calls.gating for owner in ("npu_", "")},
    **{f"npu_moe_gating_top_k_softmax{v}": ascend_calls.gating_softmax for v in ("", "_v2")},
}
_KINDS = {
    "attention": re.compile(r"attention|flash_attn|ring_mla|lightning_indexer"),
    "router": re.compile(r"moe_gating|topk_softmax|grouped_topk"),
}
_HELPERS = re.compile(r"metadata|workspace|_grad|backward")
_SDPA_ORDER = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_LENGTHS = re.compile(r"actual_seq_\w+|context_lens|prefix")  # lists, which may come as tensors
_CACHES = ("k", "v", "key", "value", "key_cache", "value_cache", "key_rope")


def kind_of(op: str) -> str | None:
    """ "attention" or "router" for an op that computes one, whether or not it has a reader."""
    kind = next((kind for kind, pattern in _KINDS.items() if pattern.search(op)), None)
    return None if kind is None or _HELPERS.search(op) else kind


def read(
    op: str, func: Argument, args: Sequence[object], kwargs: Values, result: Argument
) -> tuple[Recorded, torch.device]:
    require(op in READERS, "the recorder has no reader for this op")
    if op == SDPA:
        given, results = {**dict(zip(_SDPA_ORDER, args)), **kwargs}, [result]
        # Under autocast, it casts its inputs first.
        given.update({name: given[name].to(result.dtype) for name in _SDPA_ORDER[:3]})
    else:
        schema = (func.default if hasattr(func, "default") else func)._schema
        given = {**{argument.name: x for argument, x in zip(schema.arguments, args)}, **kwargs}
        out, _ = given.pop("out", None), given.pop("workspace", None)
        results = [out] if isinstance(out, Tensor) else list(result)
    given = {name: x for name, x in given.items() if x is not None}
    if given.get("keep_prob", 1) < 1 and "dropout_mask" not in given:
        given |= _dropout_mask(given, results)
    on_host = [_on_host("", x) for x in results]

    def reader(arguments: Values) -> Recorded:
        call = READERS[op]({name: _on_host(name, x) for name, x in arguments.items()}, on_host)
        return call._replace(arguments=_present(call.arguments), outputs=_present(call.outputs))

    call = reader(_with_used_pages(reader, given) if "block_table" in given else given)
    return _checked(call, op != SDPA) if call.op == "attention" else call, results[0].device


def _present(values: Values) -> Values:
    return {name: value for name, value in values.items() if value is not None}


def _on_host(name: str, value: Argument) -> Argument:
    if not isinstance(value, Tensor):
        return value
    return value.tolist() if _LENGTHS.fullmatch(name) else to_numpy(value)


def _dropout_mask(given: Values, results: Sequence[Argument]) -> Values:
    """The training op returns the seed, offset and size from which its mask can be made again."""
    if device.current_family() == "950":
        return {}
    require(len(results) == 7, "it uses dropout, and does not return its mask's size")
    seed, offset, count = results[4:]
    rate = 1 - given["keep_prob"]
    make = torch.ops.npu._npu_dropout_gen_mask
    return {"dropout_mask": make(given["query"], [count], rate, seed, offset, parallel=False)}


def _with_used_pages(reader: Callable[[Values], Recorded], given: Values) -> Values:
    """A cache fills the card, so only the pages that the lengths reach leave it."""
    paged = [name for name in _CACHES if name in given]
    for side in ("key", "value"):
        for scale, mode in (("dequant_scale_{}", "quant"), ("{}_antiquant_scale", "antiquant")):
            if given.get(f"{side}_{mode}_mode") in (4, 5):  # one scale for each token of a page
                paged.append(scale.format(side))
    keys = AttentionCall(reader(given | {name: given[name][:1] for name in paged}).arguments).keys
    held = keys.used_entries & (keys.table >= 0) & (keys.table < len(given[paged[0]]))
    used = np.unique(keys.table[held]) if held.any() else np.zeros(1, np.int64)
    # An entry that names no page, as one that a window has passed may, still names none.
    table = np.where(held, np.searchsorted(used, keys.table), -keys.used_entries.astype(int))
    index = torch.from_numpy(used).to(given[paged[0]].device)
    pages = {name: given[name].index_select(0, index) for name in paged}
    return given | pages | {"block_table": table.astype(np.int32)}


def _checked(recorded: Recorded, is_ascend: bool) -> Recorded:
    """Checks the case, and gives Ascend's outputs our conventions."""
    call = AttentionCall(recorded.arguments | {"return_lse": "lse" in recorded.outputs})
    require(call.heads % call.kv_heads == 0, "it broadcasts the query over the heads")
    k = call["k"]
    require(k.dtype == call["q"].dtype or "k_scale" in call, f"its keys are {k.dtype}")
    call, outputs = call.checked(), recorded.outputs
    if is_ascend:
        outputs = Repacking(attention_call(call.arguments)).restore(outputs)
    op = "latent_attention" if call.rope_dim else "attention"
    return recorded._replace(arguments=dict(call.stored()), outputs=outputs, op=op)
