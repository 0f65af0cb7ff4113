"""What every stand-in computes, in float64 on the CPU. Nothing here is an Ascend result."""

import os

import torch

# Above this many scores in a call, a stand-in checks its arguments and computes nothing.
MOST_SCORES = float(os.environ.get("STANDIN_MOST_SCORES", "inf"))
HALVES = (torch.float16, torch.bfloat16)
LAUNCHES = []


def check(condition, rule):
    """Fails in the form of torch_npu's errors."""
    if not condition:
        settings = [
            os.environ.get(x) for x in ("TASK_QUEUE_ENABLE", "TORCH_NPU_COMPACT_ERROR_OUTPUT")
        ]
        if settings[0] == "2" or settings[1] == "1":
            raise RuntimeError(f"an op failed: {rule}")
        stamp = "2026-01-02-03:04:05"
        raise RuntimeError(
            f"op:{'folder/' * 30}op.cpp:415 NPU function error: call the stand-in failed, error "
            f"code is {os.environ.get('STANDIN_ERROR_CODE', 161002)}\n"
            f"[ERROR] {stamp} (PID:1, Device:0, RankID:-1) ERR00100 PTA call acl api failed.\n"
            f"EZ1001: [PID: 1] {stamp}.678.901 {rule}[FUNC:Check][FILE:tiling.cpp][LINE:7]\n"
        )


def is_950():
    return int(os.environ.get("STANDIN_SOC", 0)) >= 260


def check_template(mask, dtypes):
    check(mask is not None and mask.dtype in dtypes, "the mode needs a mask of a listed dtype")
    check(mask.shape == (2048, 2048), "the mask must be the 2048 x 2048 template")
    check(mask[0, 1] and mask[0, -1] and not mask[0, 0] and not mask[-1].any(), "mask polarity")


def band(rows, keys, left, right):
    """Hidden scores of a bottom-right band. A negative side moves it."""
    distance = torch.arange(keys) - torch.arange(rows)[:, None] - (keys - rows)
    return (distance < -left) | (distance > right)


def sequences(x, layout, lengths, starts=None):
    """Views (heads, tokens, dim) of each sequence."""
    if layout == "TND":
        return [x[a : a + n].transpose(0, 1) for a, n in zip(starts, lengths, strict=False)]
    x = x.transpose(1, 2) if layout == "BSND" else x
    return [x[b, :, :n] for b, n in enumerate(lengths)]


def paged_sequences(cache, table, lengths):
    """From a cache of (blocks, heads, block_size, dim). Like the chip, it fetches every entry."""
    check(table.dtype == torch.int32 and len(table) == len(lengths), "block_table is int32 (B, n)")
    check(((table >= 0) & (table < len(cache))).all(), "an entry names no block")
    check(max(lengths) <= table.shape[1] * cache.shape[2], "block_table is too short")
    return [
        cache[row[: -(-n // cache.shape[2])].long()].transpose(0, 1).flatten(1, 2)[:, :n]
        for row, n in zip(table, lengths, strict=True)
    ]


def attend(qs, ks, vs, scale, hidden, sinks, outs, lses, added=None, dropout=None):
    """Fills the views `outs` and `lses`; a row with no key gets 0 and +inf. Differentiable."""
    LAUNCHES.append("Attention")
    if sum(q.shape[0] * q.shape[1] * k.shape[1] for q, k in zip(qs, ks, strict=True)) > MOST_SCORES:
        return
    for b, (q, k, v) in enumerate(zip(qs, ks, vs, strict=True)):
        q = q.double().unflatten(0, (len(k), -1))
        scores = scale * torch.einsum("hgqd,hkd->hgqk", q, k.double()).flatten(0, 1)
        if added is not None:
            scores = scores + added(b, *scores.shape[1:])
        mask = hidden(b, *scores.shape[1:])
        if mask is None:
            mask = torch.zeros(scores.shape[1:], dtype=torch.bool)
        empty = mask.all(-1, keepdim=True)
        sink = torch.tensor(-torch.inf) if sinks is None else sinks.double()[:, None, None]
        extra = torch.where(empty, 0.0, sink).expand(*scores.shape[:2], 1)
        lse = torch.cat([scores.masked_fill(mask, -torch.inf), extra], -1).logsumexp(-1, True)
        weights = (scores.masked_fill(mask, -torch.inf) - lse).exp().unflatten(0, q.shape[:2])
        if dropout is not None:
            weights = weights * dropout[b].view_as(weights)
        outs(b).copy_(torch.einsum("hgqk,hkd->hgqd", weights, v.double()).flatten(0, 1))
        lses(b).copy_(lse.masked_fill(empty, torch.inf))


def unwritten(shape, dtype):
    """An op's output, in which whatever the op does not promise to write is NaN."""
    return torch.full(tuple(shape), torch.nan, dtype=dtype)


def register(library, op, kernel, key="CPU"):
    """Calls `kernel` with every argument of the op's schema, defaults included, as attributes."""
    op = getattr(op, "default", op)
    arguments = op._schema.arguments

    def by_name(*args, **kwargs):
        values = {a.name: a.default_value for a in arguments}
        values |= {a.name: value for a, value in zip(arguments, args, strict=False)} | kwargs
        return kernel(type("Arguments", (), values))

    library.impl(op, by_name, key)
