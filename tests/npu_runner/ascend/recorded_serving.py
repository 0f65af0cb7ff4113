"""The calls that vllm-ascend makes, and the runner's own, on the stand-ins under `record`."""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch_npu
from scores import register
from torch.nn.functional import scaled_dot_product_attention as sdpa

import npu_runner
from npu_runner import cli
from npu_runner.pytorch import convert

torch.manual_seed(0)
folder = Path(os.environ["RECORDED_FOLDER"])
vendor, atb = torch.library.Library("_C_ascend", "DEF"), torch.library.Library("atb", "FRAGMENT")
npu = torch.library.Library("npu", "IMPL")


def paged_attention(query, key_cache, value_cache, kv_heads, heads, scale, table, lengths, out):
    for b, length in enumerate(lengths):
        k, v = (
            x[table[b]].flatten(0, 1)[:length].transpose(0, 1) for x in (key_cache, value_cache)
        )
        out[b] = sdpa(query[b, :, None], k, v, scale=scale, enable_gqa=True)[:, 0]


def infer_v1(a):
    renamed = {"num_query_heads": a.num_heads, "softmax_scale": a.scale}
    renamed |= {"actual_seq_kvlen": a.actual_seq_lengths_kv}
    renamed |= {f"dequant_scale_{x}": getattr(a, f"{x}_antiquant_scale") for x in ("key", "value")}
    same = ("block_table", "block_size", "input_layout", "num_key_value_heads", "inner_precise")
    renamed |= {name: getattr(a, name) for name in same}
    return torch_npu.npu_fused_infer_attention_score_v2(a.query, a.key, a.value, **renamed)


def gating(x, k, k_group, groups, select_mode, renorm, norm_type, flag, scale, eps, bias_opt):
    gates = x.softmax(-1)
    indices = (gates + bias_opt).topk(k).indices
    weights = gates.gather(1, indices)
    return scale * weights / weights.sum(-1, keepdim=True), indices.int(), gates


def gating_softmax(x, finished=None, k=1):
    weights, indices = x.softmax(-1).topk(k)
    return weights, indices.int(), indices.int()


def rms_norm(x, gamma, epsilon=1e-6):
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(x.dtype), rstd


atb.define(
    "_npu_paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, int num_kv_heads, "
    "int num_heads, float scale_value, Tensor block_table, Tensor context_lens, "
    "Tensor(a!) out) -> ()"
)
atb.impl("_npu_paged_attention", paged_attention, "CPU")
atb.define("npu_ring_mla(Tensor query) -> Tensor")
atb.impl("npu_ring_mla", torch.clone, "CPU")
vendor.define(
    "moe_gating_top_k(Tensor x, int k, int k_group, int group_count, int group_select_mode, "
    "int renorm, int norm_type, bool out_flag, float routed_scaling_factor, float eps, "
    "Tensor? bias_opt) -> (Tensor, Tensor, Tensor)"
)
vendor.impl("moe_gating_top_k", gating, "CPU")
npu.impl("npu_moe_gating_top_k_softmax", gating_softmax, "CPU")
register(npu, torch.ops.npu.npu_fused_infer_attention_score, infer_v1)
npu.impl("npu_rms_norm", rms_norm, "AutogradCPU")

q, logits = torch.randn(2, 4, 128).bfloat16(), torch.randn(7, 32)
cache = torch.randn(2, 500, 16, 2, 128).bfloat16()
table, lengths = torch.tensor([[400, 3], [7, 9]], dtype=torch.int32), torch.tensor([20, 8])
to_host = mock.patch("npu_runner.ops.attention.recording.to_numpy", side_effect=convert.to_numpy)
with to_host as copied, npu_runner.record(folder / "serving", ops=["npu_rms_norm"]):
    torch.ops.atb._npu_paged_attention(q, *cache, 2, 4, 0.1, table, lengths, torch.empty_like(q))
    torch_npu.npu_fused_infer_attention_score_v2(
        *(q, *cache.flatten(3)),
        **{"block_table": table, "block_size": 16, "input_layout": "TND", "softmax_scale": 0.1},
        **{"actual_seq_qlen": [1, 2], "actual_seq_kvlen": list(lengths)},
        **{"num_query_heads": 4, "num_key_value_heads": 2},
    )
    torch.ops._C_ascend.moe_gating_top_k(logits, 3, 1, 1, 1, 1, 0, False, 2.0, 1e-20, logits[0] / 9)
    torch_npu.npu_moe_gating_top_k_softmax(logits[None], k=2)
    torch_npu.npu_rms_norm(q, q[0, 0])
    torch.ops.atb.npu_ring_mla(q)
    with mock.patch.object(torch_npu.npu, "get_soc_version", lambda: 260):
        torch_npu.npu_fusion_attention(*[q[None]] * 3, 2, "BNSD", sink=torch.ones(2))
assert max(call.args[0].numel() for call in copied.call_args_list) <= cache[0, :3].numel()

nz = torch.randint(-127, 128, (2, 10, 2, 4, 128, 32), dtype=torch.int8)
scales = (torch.rand(2, 2, 1, 128) / 64).bfloat16()
with npu_runner.record(folder / "v1", ops="silu"):
    torch_npu.npu_fused_infer_attention_score(
        *(q[:, :, None], *nz),
        **{"block_table": table % 10, "block_size": 128, "input_layout": "BNSD", "scale": 0.1},
        **{"key_antiquant_scale": scales[0], "value_antiquant_scale": scales[1]},
        **{"num_heads": 4, "num_key_value_heads": 2, "inner_precise": 1},
        actual_seq_lengths_kv=lengths * 10,
    )
    torch.nn.functional.silu(q)
cli.main(["--store", str(folder / "v1"), "--backend", "ascend", "--repeats", "0"])

window = {"sparse_mode": 4, "pre_tokens": 3, "next_tokens": 0}
window |= {"atten_mask": torch.ones(2048, 2048, dtype=torch.bool).triu(1)}
for chip, soc in (("910B", 223), ("950", 260)):
    with (
        mock.patch.object(torch_npu.npu, "get_soc_version", lambda soc=soc: soc),
        mock.patch.dict(os.environ, STANDIN_SOC=str(soc)),
        npu_runner.record(folder / f"decode-{chip}"),
    ):
        heads = {"num_query_heads": 4, "num_key_value_heads": 2, "input_layout": "BSND"}
        decode = q[:, None], cache[0, :2], cache[1, :2]
        torch_npu.npu_fused_infer_attention_score_v2(*decode, softmax_scale=0.1, **heads, **window)


def drawn_mask(like, size, p, seed, offset, **_):
    bits = torch.rand(size[0], generator=torch.Generator().manual_seed(seed + offset)) >= p
    return torch.from_numpy(np.packbits(bits.numpy(), bitorder="little"))


def fusion_v3(a):
    count = [a.query.shape[:3].numel() * a.key.shape[2]]
    given = {"dropout_mask": drawn_mask(a.query, count, 1 - a.keep_prob, 5, 7)}
    given |= {"keep_prob": a.keep_prob, "scale": a.scale}
    results = torch_npu.npu_fusion_attention(a.query, a.key, a.value, a.head_num, "BNSD", **given)
    return *results[:4], torch.tensor([5]), torch.tensor([7])


npu.impl("_npu_dropout_gen_mask.Tensor", drawn_mask, "CPU")
register(npu, torch.ops.npu.npu_fusion_attention_v3, fusion_v3, "AutogradCPU")
unread = [
    "npu_kv_quant_sparse_attn_sharedkv",
    "chunk_gated_delta_rule_fwd_h",
]
for name in (*unread, "swish"):
    vendor.define(f"{name}(Tensor x) -> Tensor")
    vendor.impl(name, lambda x: x * x.sigmoid(), "CPU")
with npu_runner.record(folder / "newer", ops=["torch.ops._C_ascend.swish", "_C_later.norm"]):
    torch_npu.npu_fusion_attention_v3(
        *torch.randn(3, 1, 2, 16, 64).bfloat16(), 2, "BNSD", scale=0.1, keep_prob=0.75
    )
    for name in (*unread, "swish"):
        getattr(torch.ops._C_ascend, name)(q)

with npu_runner.record(folder / "options"):
    cli.main(["--store", str(folder / "given"), "--backend", "ascend", "--repeats", "0"])
