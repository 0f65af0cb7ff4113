"""Calls of every recorded op, run on the stand-ins under `npu_runner.record`."""

import json
import os
from pathlib import Path

import cann_ops_transformer as ops
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch_npu import npu_fused_infer_attention_score_v2 as infer
from torch_npu import npu_fusion_attention, npu_moe_gating_top_k

import npu_runner

torch.manual_seed(0)
store = Path(os.environ["RECORDED_STORE"])
template = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
q, k, v = (torch.randn(2, n, s, 128).bfloat16() for n, s in ((4, 6), (2, 9), (2, 9)))
flat = [x.transpose(1, 2).flatten(0, 1).contiguous() for x in (q, k, v)]
cache, hidden = torch.randn(50, 16, 256).bfloat16(), torch.rand(6, 9) < 0.3
paged = {
    "block_table": torch.tensor([[40, 3], [7, 0]], dtype=torch.int32),
    "block_size": 16,
    "actual_seq_kvlen": [20, 8],
    "num_query_heads": 4,
    "num_key_value_heads": 2,
    "softmax_scale": 0.1,
    "return_softmax_lse": True,
}
band = {"atten_mask": template, "sparse_mode": 4, "pre_tokens": 3, "next_tokens": 0}
flash = {"mask_mode": 4, "win_left": 2, "win_right": -1, "max_seqlen_q": 6, "max_seqlen_kv": 9}
flash |= {"layout_q": "BNSD", "layout_kv": "BNSD", "layout_out": "BSND"}
layer = torch.nn.MultiheadAttention(32, 4)

with npu_runner.record(store) as recorder:
    sdpa(q, k, v, is_causal=True, enable_gqa=True)
    sdpa(q[0, :2], k[0], v[0], torch.zeros(6, 9).masked_fill(hidden, -torch.inf), scale=0.2)
    layer(*[torch.randn(5, 2, 32)] * 3, need_weights=False)[0].sum().backward()
    npu_fusion_attention(q, k, v, 4, "BNSD", sparse_mode=3, scale=0.1)  # no mask, so no mode
    npu_fusion_attention(q, k, v, 4, "BNSD", None, None, hidden[None, None], 0.1)
    lengths = {"actual_seq_qlen": [5, 12], "actual_seq_kvlen": [8, 18]}
    npu_fusion_attention(*flat, 4, "TND", atten_mask=template, sparse_mode=3, **lengths)
    infer(flat[0], cache, cache, input_layout="TND", actual_seq_qlen=[5, 12], **paged, **band)
    infer(q[:, :, :1].contiguous(), cache, cache, input_layout="BNSD", **paged, **band)
    metadata = ops.flash_attn_metadata(4, 2, 128, batch_size=2, **flash)
    ops.flash_attn(q, k, v, metadata=metadata, attn_mask=template.char(), **flash)
    logits, groups = torch.randn(7, 32), {"group_count": 4, "k_group": 2}
    npu_moe_gating_top_k(logits, 3, routed_scaling_factor=2.0)
    npu_moe_gating_top_k(logits, 3, bias=torch.rand(32), norm_type=1, group_select_mode=1, **groups)

    buffers = {"out": [torch.empty_like(q), torch.empty(1)], "workspace": torch.empty(8)}
    infer.out(q, k, v, input_layout="BNSD", num_query_heads=4, num_key_value_heads=2, **buffers)

    npu_moe_gating_top_k(logits, 3, **groups)
    sdpa(k, k, v, dropout_p=0.5)
    sdpa(k, k, v, torch.randn(9, 9))
sdpa(k, k, v)
with npu_runner.record(store, limit=1) as second:
    sdpa(k, k, v), sdpa(k, k, v)
report = {"cases": recorder.cases, "skipped": recorder.skipped, "second": second.cases}
report["schemas"] = {
    op.__name__: [(a.name, a.default_value, a.kwarg_only) for a in op.default._schema.arguments]
    for op in (infer, npu_fusion_attention, npu_moe_gating_top_k)
}
(store / "report.json").write_text(json.dumps(report))
