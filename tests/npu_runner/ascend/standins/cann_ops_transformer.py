"""The Ascend 950's Python entry on the CPU, with the schemas and limits that its docs give.

STANDIN_BUILD=first is a build with no `head_dim_v`, no head dim 72 and no gradient.
"""

import itertools
import os
import zlib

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

IS_FIRST_BUILD = os.environ.get("STANDIN_BUILD") == "first"
LENGTHS = ("cu_seqlens_q", "cu_seqlens_kv", "seqused_q", "seqused_kv")
NUMBERS = ("mask_mode", "win_left", "win_right", "max_seqlen_q", "max_seqlen_kv")
LAYOUTS = ("layout_q", "layout_kv", "layout_out")


def _fingerprint(a, *sizes):
    """The real ops cannot tell that their arguments differ. These can."""
    lengths = [None if getattr(a, name) is None else getattr(a, name).tolist() for name in LENGTHS]
    settings = [getattr(a, name) for name in (*NUMBERS, *LAYOUTS)]
    return zlib.crc32(repr([sizes, lengths, settings]).encode()) >> 1


def _metadata(a):
    LAUNCHES.append("FlashAttnMetadata")
    check(a.mask_mode is not None and a.batch_size, "pass mask_mode and batch_size")
    if "STANDIN_OLD_CANN" in os.environ or (IS_FIRST_BUILD and a.head_dim == 72):
        raise RuntimeError("call aclnnFlashAttnMetadata failed, detail:EZ9999: headDim")
    dim_v = getattr(a, "head_dim_v", None) or a.head_dim
    words = 16 * (1 + 108 * a.batch_size * a.num_heads_kv)
    metadata = torch.zeros(-(-words // 4096) * 4096, dtype=torch.int32)
    metadata[-1] = _fingerprint(a, a.batch_size, a.num_heads_q, a.num_heads_kv, a.head_dim, dim_v)
    metadata[-2] = getattr(a, "is_grad_enabled", False)
    return metadata


def _side(a, name, x):
    layout, totals, used, longest = (
        getattr(a, f"{field}_{name}") for field in ("layout", "cu_seqlens", "seqused", "max_seqlen")
    )
    check(all(t is None or t.dtype == torch.int32 for t in (totals, used)), "lengths are int32")
    check((totals is not None) == (layout == "TND"), "cu_seqlens goes with TND")
    starts = room = None
    if layout == "TND":
        starts = totals.tolist()
        check(starts[0] == 0 and starts[-1] == len(x), "cu_seqlens runs from 0 to T")
        room = [b - a for a, b in itertools.pairwise(starts)]
    elif layout.startswith("PA_"):
        check(used is not None, "paging needs seqused_kv")
    else:
        check(used is not None or longest >= 0, "pass seqused or max_seqlen")
        room = [x.shape[layout.index("S")]] * len(x)
    lengths = room if used is None else used.tolist()
    check(longest in (-1, max(lengths)), "max_seqlen must be the true maximum")
    check(longest == -1 or room is None or longest == max(room), "and the stored one, for grad")
    return lengths, starts


def _forward(a, q, k, v, sinks, table):
    check(q.dtype in HALVES and q.dtype == k.dtype == v.dtype, "dtypes")
    check(q.numel() and k.numel() and k.is_contiguous() and v.is_contiguous(), "q, k and v")
    paged = a.layout_kv in ("PA_BBND", "PA_BNBD", "PA_NZ")
    check(a.layout_q in ("BSND", "BNSD", "TND") and (paged or a.layout_kv == a.layout_q), "layouts")
    check(a.layout_out in (a.layout_q, a.layout_q.replace("BNSD", "BSND")), "layout_out")
    check(paged == (table is not None), "block_table goes with paged layouts")
    check(a.mask_mode in (0, 3, 4) and min(a.win_left, a.win_right) >= -1, "mask_mode, window")
    check(a.mask_mode == 4 or a.win_left == a.win_right == -1, "a window needs mode 4")
    if a.mask_mode:
        check_template(a.attn_mask, (torch.int8,))
    check(a.mask_mode or a.attn_mask is None, "mode 0 takes no mask")
    check(sinks is None or sinks.dtype == torch.float32, "sinks are float32")
    rows, keys = _side(a, "q", q), _side(a, "kv", k)
    qs = sequences(q, a.layout_q, *rows)
    if paged:
        if a.layout_kv == "PA_BBND":
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        elif a.layout_kv == "PA_NZ":
            k, v = (x.transpose(2, 3).flatten(3) for x in (k, v))
        check(k.shape[2] in range(16, 1025, 16), "block size")
        ks, vs = (paged_sequences(x, table, keys[0]) for x in (k, v))
    else:
        ks, vs = (sequences(x, a.layout_kv, *keys) for x in (k, v))
    dims = ks[0].shape[2], vs[0].shape[2]
    check(dims in [(d, d) for d in (64, 72, 128, 256)] + [(192, 128)], "head dims")
    expected = _fingerprint(a, len(qs), len(qs[0]), len(ks[0]), *dims)
    check(a.metadata is not None and a.metadata[-1] == expected, "metadata is of another call")

    sides = [2**31 if side < 0 else side for side in (a.win_left, a.win_right)]
    sides[1] *= a.mask_mode != 3
    sizes = dict(zip(a.layout_q, q.shape, strict=True)) | {"D": dims[1], "1": 1}
    out = unwritten([sizes[axis] for axis in a.layout_out], q.dtype)
    lse = unwritten([sizes[axis] for axis in ("TN1" if "T" in sizes else "BNS1")], torch.float32)
    attend(
        *(qs, ks, vs, a.softmax_scale, lambda b, rows, keys: band(rows, keys, *sides), sinks),
        lambda b: sequences(out, a.layout_out, *rows)[b],
        lambda b: sequences(lse, "TND" if "T" in sizes else "BNSD", *rows)[b],
    )
    return out, lse[..., 0].T.contiguous() if "T" in sizes else lse[..., 0]


def _attention(a):
    out, lse = _forward(a, a.q, a.k, a.v, a.sinks, a.block_table)
    return out, lse if a.return_softmax_lse else torch.zeros(0)


def _gradients(a):
    check(a.layout_q == a.layout_kv == a.layout_out, "the three layouts must be equal")
    check(a.metadata is not None and a.metadata[-2], "metadata needs is_grad_enabled")
    a.softmax_scale = a.softmax_scale or a.q.shape[-1] ** -0.5
    variables = [x.detach().requires_grad_() for x in (a.q, a.k, a.v, a.sinks) if x is not None]
    out, lse = _forward(a, *(*variables, None)[:4], None)
    for given, own in ((a.attn_out, out), (a.softmax_lse, lse)):
        torch.testing.assert_close(given, own, equal_nan=True)
    gradients = torch.autograd.grad(out, variables, a.dout)
    return (*gradients, unwritten([1], torch.float32))[:4]


def _optional(kind, names):
    return ", ".join(f"{kind}? {name}=None" for name in names)


_TENSORS = _optional("Tensor", (*LENGTHS, "sinks", "attn_mask", "metadata"))
_SETTINGS = (
    "int mask_mode=0, int win_left=-1, int win_right=-1, int max_seqlen_q=-1, "
    "int max_seqlen_kv=-1, " + ", ".join(f'str {name}="BSND"' for name in LAYOUTS)
)
_LATER = "" if IS_FIRST_BUILD else ", int? head_dim_v=None, bool is_grad_enabled=False"
LIBRARY = torch.library.Library("cann_ops_transformer", "DEF")


def _define(name, arguments, results, kernel):
    LIBRARY.define(f"{name}({arguments}) -> {results}")
    op = getattr(torch.ops.cann_ops_transformer, name)
    register(LIBRARY, op, kernel, "CompositeImplicitAutograd")
    return op


flash_attn_metadata = _define(
    "flash_attn_metadata",
    f"int num_heads_q, int num_heads_kv, int head_dim, *, {_optional('Tensor', LENGTHS)}, "
    f"{_optional('int', ('batch_size', *NUMBERS))}, {_optional('str', LAYOUTS)}{_LATER}",
    "Tensor",
    _metadata,
)
flash_attn = _define(
    "flash_attn",
    f"Tensor q, Tensor k, Tensor v, Tensor? block_table=None, {_TENSORS}, "
    f"float softmax_scale=1.0, {_SETTINGS}, bool return_softmax_lse=False",
    "(Tensor, Tensor)",
    _attention,
)
if not IS_FIRST_BUILD:
    flash_attn_grad = _define(
        "flash_attn_grad",
        "Tensor q, Tensor k, Tensor v, Tensor dout, Tensor attn_out, Tensor softmax_lse, "
        f"{_TENSORS}, float softmax_scale=0.0, {_SETTINGS}",
        "(Tensor, Tensor, Tensor, Tensor)",
        _gradients,
    )
