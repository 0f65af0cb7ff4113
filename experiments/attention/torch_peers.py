"""Attention's PyTorch peers. They run in the runner's Python."""

import functools
import itertools
import math
from types import SimpleNamespace

import torch

from experiments.bench.case import Entry
from experiments.bench.on_torch import DEVICE, Tensors


def flash_attention_3(case: SimpleNamespace, t: Tensors) -> Entry:
    import fa3_fwd_interface as fa3

    q, k, v = t["q"], t["k"], t["v"]
    options = {"causal": case.causal, "softcap": case.softcap or 0.0}
    options["num_splits"] = 0 if max(case.q_lengths) == 1 else 1  # 0: its own choice of split-KV
    if case.latent:
        options |= {"qv": q, "softmax_scale": case.scale}
        return Entry(lambda: fa3.flash_attn_func(t["q_rope"], v, k, **options))
    if "cu_seqlens_q" in t:
        sizes = t["cu_seqlens_q"], t["cu_seqlens_kv"], max(case.q_lengths), max(case.kv_lengths)
        return Entry(lambda: fa3.flash_attn_varlen_func(q, k, v, *sizes, **options))
    return Entry(lambda: fa3.flash_attn_func(q, k, v, **options))


def flex_attention(case: SimpleNamespace, t: Tensors) -> Entry:
    from torch.nn.attention import flex_attention as flex

    q, k, v = (t[n].transpose(1, 2).contiguous().requires_grad_(case.grad) for n in "qkv")
    slopes, documents = t.get("alibi_slopes"), t.get("documents")

    def visible(b: torch.Tensor, h: torch.Tensor, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        keep = j <= i if case.causal else j >= 0
        return keep if documents is None else keep & (documents[i] == documents[j])

    score_mod = None if slopes is None else lambda s, b, h, i, j: s - slopes[h] * (i - j).abs()
    blocks = flex.create_block_mask(visible, None, None, q.shape[2], k.shape[2], device=DEVICE)
    torch._dynamo.config.recompile_limit = 64
    attend = torch.compile(flex.flex_attention, dynamic=False)
    if case.head_dim > 256:  # its own tiles do not fit in shared memory
        tiles = {"BLOCK_M": 64, "BLOCK_N": 64, "num_stages": 1, "num_warps": 8}
        attend = functools.partial(attend, kernel_options=tiles)
    dout = t["dout"].transpose(1, 2).contiguous() if case.grad else None

    def call() -> list[torch.Tensor]:
        out = attend(q, k, v, score_mod, blocks, enable_gqa=case.heads_q != case.heads_kv)
        gradients = torch.autograd.grad(out, (q, k, v), dout) if case.grad else ()
        return [x.transpose(1, 2) for x in (out, *gradients)]

    return Entry(call)


def flashinfer(case: SimpleNamespace, t: Tensors) -> Entry:
    import flashinfer as peer

    def ints(values: object) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    page_size = case.page_size or case.kv_lengths[0]
    if not case.page_size:  # each sequence is a page
        t = t | {"block_table": ints(range(case.batch))[:, None]}
    pages = [math.ceil(length / page_size) for length in case.kv_lengths]
    rows, starts = (ints([0, *itertools.accumulate(x)]) for x in (case.q_lengths, pages))
    table = torch.cat([row[:count] for row, count in zip(t["block_table"], pages, strict=True)])
    workspace = torch.zeros(2**28, dtype=torch.uint8, device=DEVICE)
    q, k, v = t["q"].flatten(0, -3), t["k"], t["v"]
    options = {"causal": case.causal and max(case.q_lengths) > 1, "sm_scale": case.scale}
    options |= {"q_data_type": q.dtype, "kv_data_type": k.dtype}
    if case.latent:
        q_rope = t["q_rope"].flatten(0, -3)
        mla = peer.mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
        dims = case.heads_q, q.shape[-1], q_rope.shape[-1], page_size
        mla.plan(rows, starts, table, t["seqused_kv"], *dims, **options)
        return Entry(lambda: mla.run(q, q_rope, k[:, :, 0], v[:, :, 0]).view(t["q"].shape))
    last = ints([(length - 1) % page_size + 1 for length in case.kv_lengths])
    paged = peer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2")
    dims = case.heads_q, case.heads_kv, case.head_dim, page_size
    paged.plan(rows, starts, table, last, *dims, **options)
    scales = {name: t[name].item() for name in ("k_scale", "v_scale") if name in t}
    return Entry(lambda: paged.run(q, (k, v), **scales).view(t["q"].shape))


def memory_efficient(case: SimpleNamespace, t: Tensors) -> Entry:
    """That backend of `scaled_dot_product_attention`. It has no grouped heads."""
    group, (q, k, v) = case.heads_q // case.heads_kv, (t[name].transpose(1, 2) for name in "qkv")
    if case.causal:
        k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))
    else:  # a group's heads can be queries
        q = q.reshape(case.batch, case.heads_kv, -1, case.head_dim)

    def call() -> torch.Tensor:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=case.causal)

    shape = case.batch, case.heads_q, -1, case.head_dim
    return Entry(call, restore=lambda out: out.reshape(shape).transpose(1, 2))
