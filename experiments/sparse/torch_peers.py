"""Sparse attention's and the indexer's PyTorch peers. They run in the runner's Python."""

from types import SimpleNamespace

import torch
from torch import Tensor

from experiments.bench.case import Entry
from experiments.bench.on_torch import Tensors

_LATENT_DIM = 512


def _joined(t: Tensors, *names: str) -> Tensor:
    return torch.cat([t[name] for name in names if name in t], dim=-1)


def _bytes(*parts: Tensor) -> Tensor:
    return torch.cat([x.view(torch.uint8) for x in parts], dim=-1)


def flash_mla(shape: SimpleNamespace, t: Tensors) -> Entry:
    import flash_mla as peer

    q, choices = _joined(t, "q", "q_rope"), list(t["choices"])
    if shape.cache:  # it takes rows of the cache
        table, size = t["block_table"], t["kv"].shape[1]
        choices = [table[:, None].gather(2, x.long() // size) * size + x % size for x in choices]
    if "kv_scale" in t:
        cache = _bytes(t["kv"], t["kv_scale"], t["k_rope"]).view(t["kv"].dtype)
        given = q, cache, None, None, _LATENT_DIM, peer.get_mla_metadata()[0]
        options = {"softmax_scale": shape.scale, "is_fp8_kvcache": True}
        return Entry(
            lambda rows: peer.flash_mla_with_kvcache(*given, indices=rows, **options)[0],
            cycle=choices,
        )
    q, kv, sinks = q.flatten(0, 1), _joined(t, "kv", "k_rope").flatten(0, 1), t.get("sinks")
    return Entry(
        lambda rows: peer.flash_mla_sparse_fwd(q, kv, rows, shape.scale, _LATENT_DIM, sinks)[0],
        cycle=[x.view(len(q), 1, -1) for x in choices],
    )


def cudnn_backward(shape: SimpleNamespace, t: Tensors) -> Entry:
    from cudnn.deepseek_sparse_attention.sparse_attention_backward import _interface_sm90 as peer

    q, kv = _joined(t, "q", "q_rope")[0], _joined(t, "kv", "k_rope")[0, :, 0]
    indices, dout, sinks = t["choices"][0, 0], t["dout"][0], t.get("sinks")

    def forward(q: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        scores = (q @ (keys := kv[indices]).mT).float() * shape.scale
        lse = scores.logsumexp(2)  # which it wants without the sinks
        total = lse if sinks is None else lse.logaddexp(sinks)
        return (scores - total[..., None]).exp().to(q.dtype) @ keys[..., :_LATENT_DIM], lse

    chunks = map(forward, q.split(128), indices.split(128))
    out, lse = (torch.cat(parts) for parts in zip(*chunks, strict=True))
    return Entry(
        lambda: peer.flash_attn_bwd_sm90(q, kv, out, dout, lse, sinks, topk_idxs=indices),
        restore=lambda gradients: [x.split(_LATENT_DIM, -1) for x in gradients],
    )


def deep_gemm_indexer(shape: SimpleNamespace, t: Tensors) -> Entry:
    import deep_gemm as peer

    q, k, scales, weights = t["q"], t["k"], t["k_scale"], t["weights"].flatten(0, 1)
    if "block_table" in t:
        cache = _bytes(k.flatten(1), scales.flatten(1)).view(*k.shape[:3], -1)
        lengths = t["seqused_kv"][:, None]
        plan = peer.get_paged_mqa_logits_metadata(lengths, k.shape[1], peer.get_num_sms())
        given = q, cache, weights, lengths, t["block_table"], plan, shape.keys

        def scores() -> Tensor:
            return peer.fp8_paged_mqa_logits(*given, clean_logits=False)
    else:
        seen = torch.arange(1 - shape.queries, 1, dtype=torch.int32, device=q.device)
        stops = (seen + shape.keys * shape.ratio) // shape.ratio
        ranges = torch.zeros_like(stops), stops

        def scores() -> Tensor:
            found = peer.fp8_mqa_logits(q[0], (k[0, :, 0], scales.flatten()), weights, *ranges)
            # Its rows are padded, and `topk` would first copy them all.
            padded = found.as_strided((len(found), found.stride(0)), found.stride())
            padded[:, shape.keys :].fill_(-torch.inf)
            return padded

    return Entry(lambda: scores().topk(shape.k, sorted=False).indices)
