"""How a recording finds attention: as PyTorch's op, as one of Ascend's, or written out."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from npu_runner.ascend import device
from npu_runner.capture.calls import Argument, Call, Recorded, Values, tensors_in
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.ops.attention.cann.repack import Repacking, checked
from npu_runner.ops.attention.recording import ascend_calls, dense, latent, sparse_calls
from npu_runner.pytorch.convert import to_numpy
from npu_runner.worker import require

Reader = Callable[[Values, list[np.ndarray]], Recorded]
_SDPA_ORDER = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_LENGTHS = re.compile(r"actual_seq_\w+|context_lens|prefix")  # lists, which may come as tensors
_CACHES = ("k", "v", "key", "value", "key_cache", "value_cache", "key_rope")


def _sdpa(call: Call) -> Recorded:
    given, out = call.named(*_SDPA_ORDER), call.result
    probe = torch.zeros(1, 1, dtype=torch.float32, device=out.device)
    if (probe @ probe).dtype != probe.dtype:  # autocast, which casts the bias too
        floats = [n for n, x in given.items() if isinstance(x, Tensor) and x.is_floating_point()]
        given.update({name: given[name].to(out.dtype) for name in floats})
    recorded = dense.sdpa({name: _on_host(name, x) for name, x in given.items()}, [to_numpy(out)])
    return _checked(recorded, is_ascend=False)


def _ascend(reader: Reader, call: Call) -> Recorded:
    given = call.named()
    out, _ = given.pop("out", None), given.pop("workspace", None)
    returned = [call.result] if isinstance(call.result, Tensor) else call.result
    results = list(call.written or [out]) if isinstance(out, Tensor) else list(returned)
    if given.get("keep_prob", 1) < 1 and "dropout_mask" not in given:
        given |= _dropout_mask(given, results)
    on_host = [_on_host("", x) for x in results]

    def read(arguments: Values) -> Recorded:
        found = reader({name: _on_host(name, x) for name, x in arguments.items()}, on_host)
        return found._replace(arguments=_present(found.arguments), outputs=_present(found.outputs))

    recorded = read(_with_used_pages(read, given) if "block_table" in given else given)
    return _checked(recorded, is_ascend=True)


def _shared_kv(call: Call) -> Recorded:
    out = next(tensors_in([call.result]))
    return _checked(sparse_calls.shared_kv(call.named(), out), is_ascend=True)


def _present(values: Values) -> Values:
    return {name: value for name, value in values.items() if value is not None}


def _on_host(name: str, value: Argument) -> Argument:
    if not isinstance(value, Tensor):
        return value
    return value.tolist() if _LENGTHS.fullmatch(name) else to_numpy(value)


def _dropout_mask(given: Values, results: Sequence[Argument]) -> Values:
    """The training op returns the seed and offset from which its mask can be made again."""
    layout = given["input_layout"].upper()
    if device.current_family() == "950" or "S" not in layout:
        return {}
    row_max, seed, offset = results[1], int(results[4]), int(results[5])
    count = row_max[..., 0].numel() * given["key"].shape[layout.index("S")]
    make, rate = torch.ops.npu._npu_dropout_gen_mask, 1 - given["keep_prob"]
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
    call = AttentionCall(_present(recorded.arguments) | {"return_lse": "lse" in recorded.outputs})
    require(call.heads % call.kv_heads == 0, "it broadcasts the query over the heads")
    k = call["k"]
    require(k.dtype == call["q"].dtype or "k_scale" in call, f"its keys are {k.dtype}")
    call, outputs = call.checked(), recorded.outputs
    if is_ascend:
        work = Repacking(checked(call.arguments))
        if "indices" in call:
            work.fill_keyless_rows()
        outputs = work.restore(outputs)
    op = "latent_attention" if call["latent"] else "attention"
    return recorded._replace(arguments=dict(call.stored()), outputs=outputs, op=op)


def _tidy(call: Recorded) -> Recorded:
    """In BSND, the library's default layout, with no repeated KV head and a band as a window."""
    if call.arguments.get("layout") != "BNSD" or call.op != "attention":
        return call
    call = dense.simplified(call)
    moved = {name: call.arguments[name].swapaxes(1, 2) for name in "qkv"}
    arguments = call.arguments | moved | {"layout": "BSND"}
    arguments.pop("return_lse", None)
    sizes = dict(zip(("tokens", "heads", "head_dim"), moved["q"].shape[1:]))
    return call._replace(
        arguments=arguments,
        outputs={"out": call.outputs["out"].swapaxes(1, 2)},
        summary=sizes | {"kv_heads": moved["k"].shape[2]},
    )


_ASCEND_READERS: dict[str, Reader] = {
    "flash_attn": ascend_calls.flash_attn,
    **{f"npu_fusion_attention{v}": ascend_calls.fusion for v in ("", "_v3")},
    "npu_fusion_attention_v2": ascend_calls.fusion_v2,
    "npu_fused_infer_attention_score": ascend_calls.infer_v1,
    "npu_fused_infer_attention_score_v2": ascend_calls.infer,
    "_npu_paged_attention": ascend_calls.paged_attention,
    "npu_sparse_flash_attention": sparse_calls.sparse_flash_attention,
}
READERS = {
    "scaled_dot_product_attention": _sdpa,
    "npu_sparse_attn_sharedkv": _shared_kv,
    **{name: functools.partial(_ascend, reader) for name, reader in _ASCEND_READERS.items()},
}
UNREAD = r"attention|flash_attn|sparse_attn|ring_mla"
FOLLOWER, IS_LAYER, TIDY = latent.SparseFollower, True, _tidy
