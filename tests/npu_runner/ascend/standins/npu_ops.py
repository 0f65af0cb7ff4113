"""CPU kernels behind torch_npu's real schemas, with the limits and quirks that its docs give."""

import itertools
import math
import os

import torch
from scores import (
    HALVES,
    LAUNCHES,
    attend,
    band,
    check,
    check_template,
    is_950,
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


def _attend(a, layouts, heads, rows, ks, vs, scale, hidden, sinks, **terms):
    rope = getattr(a, "query_rope", None)
    qs = sequences(a.query if rope is None else torch.cat([a.query, rope], -1), layouts[0], *rows)
    check(len(qs) == len(ks) and len(qs[0]) == heads <= 256, "batch sizes or head count")
    check(heads % len(ks[0]) == 0 and qs[0].shape[2] == ks[0].shape[2], "key heads or head dim")
    sizes = dict(zip(layouts[0], a.query.shape, strict=True)) | {"D": vs[0].shape[2], "1": 1}
    out = unwritten([sizes[axis] for axis in layouts[1]], a.query.dtype)
    lse = unwritten([sizes[axis] for axis in ("TN1" if "T" in sizes else "BNS1")], torch.float32)
    attend(
        *(qs, ks, vs, scale, hidden, sinks),
        lambda b: sequences(out, layouts[1], *rows)[b],
        lambda b: sequences(lse, "TND" if "T" in sizes else "BNSD", *rows)[b],
        **terms,
    )
    return out, lse


def _infer_cache(a, x, layout, heads_kv, decode):
    """Each sequence's (heads, tokens, dim) of a key, value or key_rope."""
    size, lengths, latent = a.block_size, a.actual_seq_kvlen, a.key_rope is not None
    if a.block_table is None:
        keys = _ragged(lengths, len(x)) if layout == "TND" else _padded(x, layout, lengths)
        return sequences(x, layout, *keys)
    check(lengths is not None and a.key.shape == a.value.shape, "paging: lengths, one shape")
    check(size % (32 // x.element_size()) == 0 and size <= 1024, "block_size")
    check(decode or latent or layout == "TND" or size in (128, 256, 384, 512), "prefill block_size")
    check(len(x) >= sum(-(-n // size) for n in lengths), "too few blocks")
    if x.ndim == 3:
        check(x.shape[2] <= 65535, "cache rows")
        x = x.unflatten(2, (heads_kv, -1)).transpose(1, 2)
    elif x.ndim == 5:
        check(latent or x.dtype == torch.int8, "NZ is for latent and int8 caches")
        check(x.shape[4] * x.element_size() == 32, "an NZ tile is 32 bytes")
        x = x.transpose(2, 3).flatten(3)
    else:
        is_mha = heads_kv == a.num_query_heads and not latent
        check(layout == "BNSD" or (layout == "TND" and not is_mha), "this cache's layout")
    check(x.ndim == 4 and x.shape[2] == size, "the cache's shape")
    return paged_sequences(x, a.block_table, lengths)


def _dequantised(a, sequences, scale, mode, queries):
    """In q's dtype, from int8."""
    (heads, _, dim), batch, nz = sequences[0].shape, len(sequences), a.key.ndim == 5
    check(scale is not None and a.key_quant_mode == a.value_quant_mode, "both scales, in one mode")
    check(a.input_layout != "TND" and dim % 32 == 0 and a.pse_shift is None, "int8: layout and D")
    check(queries == 1 or (queries <= 16 and a.query.dtype == torch.bfloat16), "int8 prefill")
    check(queries == 1 or nz or a.block_table is None, "an int8 prefill is unpaged, or NZ")
    if nz:
        check(a.query.dtype == torch.bfloat16 and dim == 128 and a.block_size in (128, 512), "NZ")
        check(a.sparse_mode in ((0,) if queries == 1 else (3, 9)), "NZ: sparse_mode")
        documented = (a.num_query_heads, heads) in ((10, 1), (64, 8), (80, 8), (128, 16))
        check(documented or "STANDIN_OLD_CANN" not in os.environ, "NZ: head counts")
    check(scale.dtype == (a.query.dtype if mode == 0 else torch.float32), "the scale's dtype")
    if mode == 0:
        shapes = [(1, heads, dim), (1, heads, 1, dim), *[(heads, dim)] * (queries > 1)]
        if nz:
            shapes = [(heads, 1, dim) if a.input_layout == "BNSD" else (heads, dim)]
        check(scale.shape in shapes, "the shape of a scale for each channel")
        scales = [scale.view(heads, 1, dim)] * batch
    else:
        check(mode == 1 or (mode == 3 and queries == 1 and not nz), "quant mode")
        wanted = (
            (batch, heads) if mode == 3 else (1, batch) if queries == 1 and not nz else (batch,)
        )
        check(scale.shape[:-1] == wanted, "the shape of a scale for each token")
        scales = scale.view(batch, -1, scale.shape[-1], 1)
    return [
        (x.float() * each[:, : x.shape[1]].float()).to(a.query.dtype)
        for x, each in zip(sequences, scales, strict=True)
    ]


def _tree(a, b, lengths, keys):
    rows = lengths[b]
    check(rows <= keys, "a tree needs Sq <= Skv")
    if a.input_layout == "TND":
        check(a.atten_mask.shape == (sum(n * n for n in lengths),), "the squares, flat")
        square = a.atten_mask.split([n * n for n in lengths])[b].view(rows, rows)
    else:
        check(a.atten_mask.shape == (len(lengths), rows, rows), "the squares")
        square = a.atten_mask[b]
    later = torch.ones(rows, rows, dtype=torch.bool).triu(1)  # the op sets next_tokens to 0
    return torch.nn.functional.pad(square.bool() | later, (keys - rows, 0))


def infer(a):
    check(a.input_layout in ("BNSD", "BSND", "TND", "BNSD_BSND"), "input_layout")
    layout, layout_out = a.input_layout.split("_")[0], a.input_layout.split("_")[-1]
    tensors = (a.query, a.key, a.value, a.atten_mask, a.query_rope, a.key_rope, a.pse_shift)
    check(all(x is None or x.is_contiguous() for x in tensors), "tensors must be contiguous")
    check(a.query.dtype in HALVES and a.key.dtype == a.value.dtype, "dtypes")
    check(a.key.dtype in (a.query.dtype, torch.int8), "the cache's dtype")
    heads_kv, latent = a.num_key_value_heads or a.num_query_heads, a.key_rope is not None
    check(latent or a.num_query_heads <= 64 * heads_kv, "at most 64 query heads to a KV head")
    ragged, old = layout == "TND", "STANDIN_OLD_CANN" in os.environ
    if ragged:
        check(a.query.dtype == torch.bfloat16 or not old, "TND is bf16")
        rows, decode = _ragged(a.actual_seq_qlen, len(a.query)), False
    else:
        decode = a.query.shape[layout.index("S")] == 1
        rows = _padded(a.query, layout, None if decode else a.actual_seq_qlen)
        check(a.key.shape == a.value.shape and a.query.shape[-1] % 16 == 0, "k, v and head dim")
        check(not (decode or latent) or layout == layout_out, "BNSD_BSND needs Sq > 1, no rope")
    ks, vs = (_infer_cache(a, x, layout, heads_kv, decode) for x in (a.key, a.value))
    check(len(ks[0]) == heads_kv, "num_key_value_heads")
    dims = ks[0].shape[2], vs[0].shape[2]
    if latent:
        check(dims in ((512, 512), (128, 128)) and a.key.dtype == a.query.dtype, "rope: D, dtype")
        check(a.query_rope.shape == (*a.query.shape[:-1], 64) and a.pse_shift is None, "rope")
        heads = (a.num_query_heads.bit_count(), heads_kv)
        check(dims[0] == 128 or (heads == (1, 1) and a.num_query_heads <= 128), "MLA's heads")
        ropes = _infer_cache(a, a.key_rope, layout, heads_kv, decode)
        ks = [torch.cat(pair, -1) for pair in zip(ks, ropes, strict=True)]
    elif ragged:  # the documented head dims, and those that vllm-ascend also sends
        documented = dims in ((128, 128), (192, 128))
        check(documented or (dims in ((64, 64), (256, 256)) and not old), "TND D")
    if a.key.dtype == torch.int8:
        queries = 0 if ragged else a.query.shape[layout.index("S")]
        ks = _dequantised(a, ks, a.dequant_scale_key, a.key_quant_mode, queries)
        vs = _dequantised(a, vs, a.dequant_scale_value, a.value_quant_mode, queries)
    int8_nz = a.key.ndim == 5 and not latent
    precisions = (1,) if int8_nz else (0,) if ragged or decode else (0, 2)
    check(a.inner_precise in precisions, "inner_precise")
    if a.learnable_sink is not None:
        check(ragged and a.learnable_sink.dtype == torch.bfloat16, "sinks are bfloat16, in TND")
    check(a.sparse_mode in (0, 1, 3, 4) or (a.sparse_mode == 9 and (latent or int8_nz)), "mode")
    if a.sparse_mode in (3, 4):
        check_template(a.atten_mask, (torch.bool, torch.int8, torch.uint8))
    elif a.atten_mask is not None and a.sparse_mode < 2:
        check(not ragged and a.atten_mask.ndim == 4 and a.atten_mask.shape[1] == 1, "dense mask")

    def hidden(b, lq, keys):
        mask = None
        if a.sparse_mode < 2 and a.atten_mask is not None:
            mask = a.atten_mask[b % len(a.atten_mask), 0, :lq, :keys].bool()
        elif a.sparse_mode < 2:
            return None
        elif decode and not latent and (not is_950() or a.key.dtype == torch.int8):
            return None  # one query then ignores the window
        elif a.sparse_mode == 9:
            mask = _tree(a, b, rows[0], keys)
        else:
            sides = (2**31, 0) if a.sparse_mode == 3 else (a.pre_tokens, a.next_tokens)
            mask = band(lq, keys, *sides)
        if keys and mask.all(-1).any():
            check(a.inner_precise == 2, "a row is wholly hidden")
        return mask

    def added(b, lq, keys):  # after the scale
        pse = a.pse_shift
        check(not ragged and pse.dtype == a.query.dtype, "pse_shift has q's dtype, and no TND")
        check(len(pse) in (1, len(ks)) and pse.shape[1] == a.num_query_heads, "pse_shift's shape")
        check(pse.shape[2] >= lq and pse.shape[3] >= keys, "pse_shift covers the scores")
        return pse[b % len(pse), :, :lq, :keys].double()

    out, lse = _attend(
        *(a, (layout, layout_out), a.num_query_heads, rows, ks, vs),
        *(a.softmax_scale, hidden, a.learnable_sink),
        added=None if a.pse_shift is None else added,
    )
    return out, lse if a.return_softmax_lse else torch.zeros(0)


def infer_into(a):
    a.out[0].copy_(infer(a)[0])
    return tuple(a.out)


def _pse(a, kind):
    def added(b, rows, keys):
        if kind == 2:
            check(a.pse.dtype == torch.float32 and rows == keys, "ALiBi: float32 slopes, Sq = Skv")
            shift = (a.kv_start_idx or [0])[0] - (a.q_start_idx or [0])[0]
            distance = (torch.arange(keys) - torch.arange(rows)[:, None] + shift).abs()
            return -(a.pse if a.pse.ndim == 1 else a.pse[b]).double()[:, None, None] * distance
        check(kind in (0, 1) and a.pse.dtype == a.query.dtype, "pse has q's dtype")
        shapes = [(len(a.query), rows), (1, rows), (len(a.query), 1)]
        check(a.pse.shape in [(n, a.head_num, m, keys) for n, m in shapes], "pse's shape")
        return a.pse[b % len(a.pse)].double() * (a.scale if kind == 1 else 1)

    check(a.input_layout != "TND", "the stand-in has no pse in TND")
    return added


def _kept(a, shape):
    """Without a mask, and on a 950, the op draws one."""
    count = math.prod(shape)
    check(a.input_layout != "TND", "the stand-in has no dropout in TND")
    if a.dropout_mask is None or is_950():
        return (torch.rand(shape) < a.keep_prob).double()
    check(a.dropout_mask.dtype == torch.uint8 and a.dropout_mask.numel() % 16 == 0, "the bit mask")
    return (a.dropout_mask[:, None] >> torch.arange(8) & 1).flatten()[:count].view(shape).double()


def fusion(a):
    layout, ragged = a.input_layout, a.input_layout == "TND"
    check(layout in ("BNSD", "BSND", "TND"), "input_layout")
    is_v2 = hasattr(a, "pse_type")
    band_sides = (a.pre_tokens, a.next_tokens) if is_v2 else (a.pre_tockens, a.next_tockens)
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
        sides = (2**31, 0) if a.sparse_mode == 3 else band_sides
        dense = a.sparse_mode < 2
        mask = a.atten_mask[b % len(a.atten_mask)].bool() if dense else band(rows, keys, *sides)
        check(not mask.all(-1).any(), "a row is wholly hidden")
        return mask

    ks, vs = (sequences(x, layout, *keys) for x in (a.key, a.value))
    terms = {} if a.pse is None else {"added": _pse(a, a.pse_type if is_v2 else 1)}
    if a.keep_prob < 1:
        terms["dropout"] = _kept(a, (len(ks), a.head_num, rows[0][0], keys[0][0])) / a.keep_prob
    sink = None if is_950() and not is_v2 else a.sink  # torch_npu passes an empty tensor there
    out, lse = _attend(
        a, (layout, layout), a.head_num, rows, ks, vs, a.scale, hidden, sink, **terms
    )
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
register(LIBRARY, torch.ops.npu.npu_fusion_attention_v2, fusion, "AutogradCPU")
register(LIBRARY, torch.ops.npu.npu_moe_gating_top_k, gating)
