"""A script for card.py: DeepSeek-V4's three kinds of layer, as vllm-ascend calls them."""

import os

import torch

import npu_runner

torch.manual_seed(0)
raw, compressed = torch.randn(2, 12, 8, 1, 32).bfloat16()
tables = torch.randperm(12).int().view(2, 6)
raw[tables[0, 0]] = torch.nan  # the window has passed it
shared = {"ori_kv": raw, "ori_block_table": tables, "seqused_kv": torch.tensor([45, 6]).int()}
shared |= {"sinks": torch.randn(4), "softmax_scale": 0.2, "ori_win_left": 7}
both = shared | {"cmp_kv": compressed, "cmp_block_table": tables.flip(1)}
ragged = {"layout_q": "TND", "cu_seqlens_q": torch.tensor([0, 4, 10]).int()}
chosen = torch.randint(-1, 11, (10, 1, 5)).int()
q, op = torch.randn(10, 4, 32).bfloat16(), torch.ops._C_ascend.npu_sparse_attn_sharedkv
with npu_runner.record(os.environ["RECORDED_FOLDER"]) as recorder:
    op(q, **shared, **ragged)
    op(q, **both, **ragged, cmp_ratio=4, cmp_sparse_indices=chosen)
    op(q.view(2, 5, 4, 32), **both, cmp_ratio=16)
assert not recorder.skipped, recorder.skipped
