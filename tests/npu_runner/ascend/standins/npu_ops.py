"""CPU kernels behind torch_npu's real schemas, with the limits and quirks that its docs give."""

import itertools
import os

import torch
from scores import (
    HALVES,
    LAUNCHES,
    attend,
    band,
    check,
    check_template,
    paged_sequences,
    register,
    sequences,
    unwritten,
)


def _ragged(totals, tokens):
    check(totals and totals[-1] == tokens, "running totals must end at T")
    lengths = [b - a for a, b in itertools.pairwise([0, *totals])]
    check(min(lengths) >= 0, "running totals must not fall")
    return lengths, [0, *totals]


def _padded(x, layout, lengths):
    extent = x.shape[layout.index("S")]
    check(lengths is None or (len(lengths) == len(x) and max(lengths) <= extent), "bad lengths")
    return lengths or [extent] * len(x), None


def _attend(a, layouts, heads, rows, ks, vs, scale, hidden, sinks):
    qs = sequences(a.query, layouts[0], *rows)
    check(len(qs) == len(ks) and len(qs[0]) == heads <= 256, "batch sizes or head count")
    check(heads % len(ks[0]) == 0 and qs[0].shape[2] == ks[0].shape[2], "key heads or head dim")
    sizes = dict(zip(layouts[0], a.query.shape, strict=True)) | {"D": vs[0].shape[2], "1": 1}
    out = unwritten([sizes[axis] for axis in layouts[1]], a.query.dtype)
    lse = unwritten([sizes[axis] for axis in ("TN1" if "T" in sizes else "BNS1")], torch.float32)
    attend(
        *(qs, ks, vs, scale, hidden, sinks),
        lambda b: sequences(out, layouts[1], *rows)[b],
        lambda b: sequences(lse, "TND" if "T" in sizes else "BNSD", *rows)[b],
    )
    return out, lse


def _infer_cache(a, layout, heads_kv, lengths, decode):
    size, is_mha = a.block_size, heads_kv == a.num_query_heads
    check(lengths is not None and a.key.shape == a.value.shape, "paging: lengths, one shape")
    check(size % 16 == 0 and size <= 1024, "block_size")
    check(decode or layout == "TND" or size in (128, 256, 384, 512), "prefill block_size")
    check(len(a.key) >= sum(-(-n // size) for n in lengths), "too few blocks")
    caches = [a.key, a.value]
    if a.key.ndim == 3:
        check(a.key.shape[2] <= 65535, "cache rows")
        caches = [x.unflatten(2, (heads_kv, -1)).transpose(1, 2) for x in caches]
    else:
        check(layout == "BNSD" or (layout == "TND" and not is_mha), "this cache's layout")
    check(caches[0].ndim == 4 and caches[0].shape[2] == size, "the cache's shape")
    return [paged_sequences(x, a.block_table, lengths) for x in caches]


def infer(a):
    check(a.input_layout in ("BNSD", "BSND", "TND", "BNSD_BSND"), "input_layout")
    layout, layout_out = a.input_layout.split("_")[0], a.input_layout.split("_")[-1]
    tensors = [x for x in (a.query, a.key, a.value, a.atten_mask) if x is not None]
    check(all(x.is_contiguous() for x in tensors), "tensors must be contiguous")
    check(a.query.dtype in HALVES and a.query.dtype == a.key.dtype == a.value.dtype, "dtypes")
    heads_kv = a.num_key_value_heads or a.num_query_heads
    check(a.num_query_heads <= 64 * heads_kv, "at most 64 query heads to a key head")
    ragged = layout == "TND"
    if ragged:
        check(
            a.query.dtype == torch.bfloat16 or "STANDIN_OLD_CANN" not in os.environ, "TND is bf16"
        )
        rows = _ragged(a.actual_seq_qlen, len(a.query))
        decode = max(rows[0]) == 1
    else:
        decode = a.query.shape[layout.index("S")] == 1
        rows = _padded(a.query, layout, None if decode else a.actual_seq_qlen)
        check(a.key.shape == a.value.shape and a.query.shape[-1] % 16 == 0, "k, v and head dim")
        check(not decode or layout == layout_out, "BNSD_BSND needs Sq > 1")
    if a.block_table is not None:
        ks, vs = _infer_cache(a, layout, heads_kv, a.actual_seq_kvlen, decode)
    else:
        given = a.actual_seq_kvlen
        keys = _ragged(given, len(a.key)) if ragged else _padded(a.key, layout, given)
        ks, vs = (sequences(x, layout, *keys) for x in (a.key, a.value))
    check(len(ks[0]) == heads_kv, "num_key_value_heads")
    dims = ks[0].shape[2], vs[0].shape[2]
    is_mha = heads_kv == a.num_query_heads
    check(not ragged or dims in ((128, 128), (192, 128)) or (is_mha and dims == (64, 64)), "TND D")
    check(a.inner_precise in ((0,) if ragged or decode else (0, 2)), "inner_precise")
    if a.learnable_sink is not None:
        check(ragged and a.learnable_sink.dtype == torch.bfloat16, "sinks are bfloat16, in TND")
    check(a.sparse_mode in (0, 1, 3, 4), "sparse_mode")
    if a.sparse_mode > 1:
        check_template(a.atten_mask, (torch.bool, torch.int8, torch.uint8))
    elif a.atten_mask is not None:
        check(not ragged and a.atten_mask.ndim == 4 and a.atten_mask.shape[1] == 1, "dense mask")

    def hidden(b, rows, keys):
        mask = None
        if a.sparse_mode < 2 and a.atten_mask is not None:
            mask = a.atten_mask[b % len(a.atten_mask), 0, :rows, :keys].bool()
        elif a.sparse_mode > 1 and not decode:  # one query ignores the mode and the window
            sides = (2**31, 0) if a.sparse_mode == 3 else (a.pre_tokens, a.next_tokens)
            mask = band(rows, keys, *sides)
        if mask is not None and keys and mask.all(-1).any():
            check(a.inner_precise == 2, "a row is wholly hidden")
        return mask

    layouts, scale = (layout, layout_out), a.softmax_scale
    out, lse = _attend(a, layouts, a.num_query_heads, rows, ks, vs, scale, hidden, a.learnable_sink)
    return out, lse if a.return_softmax_lse else torch.zeros(0)


def infer_into(a):
    a.out[0].copy_(infer(a)[0])
    return tuple(a.out)


def fusion(a):
    layout, ragged = a.input_layout, a.input_layout == "TND"
    check(layout in ("BNSD", "BSND", "TND") and a.keep_prob == 1, "input_layout")
    check(a.query.dtype == a.key.dtype == a.value.dtype, "dtypes")
    check(a.value.shape[-1] <= a.key.shape[-1] <= 768, "Dv <= D <= 768")
    check(a.sink is None or a.sink.dtype == torch.float32, "sink is float32")
    check(a.softmax_layout in ("", "TND" * ragged), "softmax_layout")
    if ragged:
        rows, keys = (
            _ragged(a.actual_seq_qlen, len(a.query)),
            _ragged(a.actual_seq_kvlen, len(a.key)),
        )
        check(len(rows[0]) <= 1024, "at most 1K sequences")
    else:
        check(a.actual_seq_qlen is None and a.actual_seq_kvlen is None, "lengths are for TND")
        rows, keys = _padded(a.query, layout, None), _padded(a.key, layout, None)
    check(a.sparse_mode in (0, 1, 3, 4), "sparse_mode")
    if a.atten_mask is not None and a.sparse_mode > 1:
        check_template(a.atten_mask, (torch.bool, torch.uint8))
    elif a.atten_mask is not None:
        shapes = [(len(a.query), a.head_num), (len(a.query), 1), (1, 1)]
        check(not ragged and a.atten_mask.shape[:2] in shapes, "the dense mask's first axes")
        check(a.atten_mask.shape[2:] == (rows[0][0], keys[0][0]), "the dense mask's last axes")

    def hidden(b, rows, keys):
        check(keys or not rows, "a sequence has no key")
        if a.atten_mask is None:
            return None  # whatever the mode says
        sides = (2**31, 0) if a.sparse_mode == 3 else (a.pre_tockens, a.next_tockens)
        dense = a.sparse_mode < 2
        mask = a.atten_mask[b % len(a.atten_mask)].bool() if dense else band(rows, keys, *sides)
        check(not mask.all(-1).any(), "a row is wholly hidden")
        return mask

    ks, vs = (sequences(x, layout, *keys) for x in (a.key, a.value))
    out, lse = _attend(a, (layout, layout), a.head_num, rows, ks, vs, a.scale, hidden, a.sink)
    lse = lse.detach()
    if ragged and not a.softmax_layout:  # each sequence head first, despite the shape
        lse = torch.cat([x.flatten() for x in sequences(lse, "TND", *rows)]).view(lse.shape)
    most, total = (x.repeat_interleave(8, -1) for x in (lse - 1, torch.full_like(lse, torch.e)))
    return out, most, total, torch.zeros(0), 0, 0, 0


def gating(a):
    LAUNCHES.append("MoeGatingTopK")
    check(a.x.ndim == 2 and a.x.numel(), "x is (T, N), not empty")
    size, rest = divmod(a.x.shape[1], a.group_count)
    check(not rest and size > 2 and -(-size // 32) * 32 * a.group_count <= 2048, "group_count")
    check(1 <= a.k_group <= a.group_count and 1 <= a.k <= size * a.k_group, "k and k_group")
    check(a.bias is None or (a.bias.dtype, len(a.bias)) == (a.x.dtype, a.x.shape[1]), "bias")
    check(a.renorm == 0 and a.norm_type in (0, 1), "renorm and norm_type")
    gates = a.x.float().sigmoid() if a.norm_type else a.x.float().softmax(-1)
    scores = (gates if a.bias is None else gates + a.bias).unflatten(1, (a.group_count, size))
    groups = scores.topk(1 + a.group_select_mode).values.sum(-1)
    ranks = groups.argsort(dim=1, descending=True, stable=True).argsort(1)
    scores = scores.masked_fill(ranks[..., None] >= a.k_group, -torch.inf).flatten(1)
    experts = scores.argsort(dim=1, descending=True, stable=True)[:, : a.k]
    y = gates.gather(1, experts)
    if a.norm_type:
        y = y / (y.sum(1, keepdim=True) + a.eps)
    norm_out = gates if a.out_flag else unwritten(gates.shape, gates.dtype)
    return (y * a.routed_scaling_factor).to(a.x.dtype), experts.int(), norm_out


LIBRARY = torch.library.Library("npu", "IMPL")
register(LIBRARY, torch.ops.npu.npu_fused_infer_attention_score_v2, infer)
register(LIBRARY, torch.ops.npu.npu_fused_infer_attention_score_v2.out, infer_into)
register(LIBRARY, torch.ops.npu.npu_fusion_attention, fusion, "AutogradCPU")
register(LIBRARY, torch.ops.npu.npu_moe_gating_top_k, gating)
