"""CPU kernels behind `npu_sparse_flash_attention`, and vllm-ascend's op for DeepSeek-V4."""

import torch
from scores import HALVES, LAUNCHES, check, is_950, register, unwritten


def attend(q, keys, values, scale, sinks):
    """One query's heads: the output, and the softmax's maximum and sum."""
    scores = scale * q.double() @ keys.double().T
    scores = scores if sinks is None else torch.cat([scores, sinks.double()[:, None]], 1)
    top = scores.amax(1, keepdim=True).detach()
    weights = (scores - top).exp()
    return (
        weights[:, : len(keys)] @ values.double() / weights.sum(1, True),
        top[:, 0],
        weights.sum(1),
    )


def sparse_flash_attention(a):
    LAUNCHES.append("SparseFlashAttention")
    check(a.query.dtype == a.key.dtype in HALVES and a.attention_mode == 2, "the dtype and mode")
    check((a.key.shape[-2:], a.key_rope.shape[-1]) == ((1, 512), 64), "the dims are 512 and 64")
    check(a.layout_query == "TND" and a.sparse_mode in (0, 3), "the layout and the mask")
    check(a.sinks is None or is_950(), "sinks need a 950")
    ends, lengths = a.actual_seq_lengths_query, a.actual_seq_lengths_kv
    check(ends.dtype == lengths.dtype == a.sparse_indices.dtype == torch.int32, "int32")
    caches = torch.cat([a.key, a.key_rope, a.value], -1)
    if a.layout_kv == "PA_BSND":
        check(not a.return_softmax_lse and a.key.shape[1] % 16 == 0, "the paged form")
        rows = [caches[x].flatten(0, 2)[:n] for x, n in zip(a.block_table, lengths, strict=True)]
    else:
        rows = caches[:, 0].tensor_split(lengths[:-1].tolist())
    out, q = unwritten(a.query.shape, a.query.dtype), torch.cat([a.query, a.query_rope], -1)
    top, total = (unwritten((1, *q.shape[:2]), torch.float32) for _ in range(2))
    for token, runs in enumerate(a.sparse_indices[:, 0]):
        b = int((ends <= token).sum())
        check(((runs >= 0).int().diff() <= 0).all(), "the used entries come first")
        keys = (
            runs[runs >= 0, None] * a.sparse_block_size + torch.arange(a.sparse_block_size)
        ).ravel()
        keys = keys[keys <= len(rows[b]) - (ends[b] - token if a.sparse_mode else 1)]
        if len(keys):
            own = rows[b].double()[keys].split(576, 1)
            out[token], top[0, token], total[0, token] = attend(
                q[token], *own, a.scale_value, a.sinks
            )
    return out, *(x if a.return_softmax_lse else x.new_empty(0) for x in (top, total))


def shared_kv(a):
    def token(cache, table, b, j):
        return cache[table[b, j // cache.shape[1]], j % cache.shape[1], 0]

    out = unwritten(a.q.shape, a.q.dtype)
    for b, total in enumerate(a.seqused_kv.tolist()):
        ragged = a.layout_q == "TND"
        own = slice(*a.cu_seqlens_q[b : b + 2].tolist()) if ragged else b
        for i, q in enumerate(a.q[own]):
            p = total - len(a.q[own]) + i
            keys = [
                token(a.ori_kv, a.ori_block_table, b, j)
                for j in range(p + 1)
                if j >= p - a.ori_win_left
            ]
            chosen = range(0 if a.cmp_kv is None else (p + 1) // a.cmp_ratio)
            if a.cmp_sparse_indices is not None:
                chosen = [j for j in a.cmp_sparse_indices[own][i, 0].tolist() if j in chosen]
            keys = torch.stack(keys + [token(a.cmp_kv, a.cmp_block_table, b, j) for j in chosen])
            out[own][i] = attend(q, keys, keys, a.softmax_scale, a.sinks)[0]
    return out, a.q.new_empty(0)


LIBRARY, VENDOR = (
    torch.library.Library("npu", "IMPL"),
    torch.library.Library("_C_ascend", "FRAGMENT"),
)
register(LIBRARY, torch.ops.npu.npu_sparse_flash_attention, sparse_flash_attention, "AutogradCPU")
_TENSORS = "ori_kv cmp_kv ori_sparse_indices cmp_sparse_indices ori_block_table cmp_block_table"
_TENSORS += " cu_seqlens_q cu_seqlens_ori_kv cu_seqlens_cmp_kv seqused_q seqused_kv sinks metadata"
_OPTIONAL = ", ".join(f"Tensor? {name}=None" for name in _TENSORS.split())
VENDOR.define(
    f"npu_sparse_attn_sharedkv(Tensor q, *, {_OPTIONAL}, "
    "float softmax_scale=0, int cmp_ratio=0, int ori_mask_mode=4, int cmp_mask_mode=3, "
    "int ori_win_left=128, int ori_win_right=0, str layout_q='BSND', str layout_kv='PA_ND', "
    "bool return_softmax_lse=False) -> (Tensor, Tensor)"
)
register(VENDOR, torch.ops._C_ascend.npu_sparse_attn_sharedkv, shared_kv)
