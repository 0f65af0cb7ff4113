"""A CPU kernel behind the schema of `npu_lightning_indexer`, for packed queries."""

import torch
from scores import HALVES, LAUNCHES, check, register


def indexer(a):
    LAUNCHES.append("LightningIndexer")
    check(a.query.dtype == a.key.dtype in HALVES and a.key.shape[-2:] == (1, 128), "the keys")
    check(a.layout_query == "TND" and a.sparse_mode in (0, 3), "the layout and the mode")
    ends, lengths = a.actual_seq_lengths_query, a.actual_seq_lengths_key
    check(ends.dtype == lengths.dtype == torch.int32 and ends[-1] == len(a.query), "the lengths")
    if a.layout_key == "PA_BSND":
        keys = [a.key[x].view(-1, 128)[:n] for x, n in zip(a.block_table, lengths, strict=True)]
    else:
        keys = a.key[:, 0].tensor_split(lengths[:-1].tolist())
    indices = torch.full((len(a.query), 1, a.sparse_count), -1, dtype=torch.int32)
    parts = (x.tensor_split(ends[:-1].tolist()) for x in (a.query, a.weights, indices))
    for k, q, weights, own in zip(keys, *parts, strict=True):
        scores = torch.einsum("tn,tnj->tj", weights.float(), (q.float() @ k.float().T).relu())
        if a.sparse_mode == 3:  # hidden keys stay in the list, as in Huawei's test
            scores += torch.full_like(scores, -torch.inf).triu(len(k) - len(q) + 1)
        own[:, 0, : len(k)] = scores.argsort(descending=True)[:, : a.sparse_count]
    return indices, a.query.new_empty(0)


LIBRARY = torch.library.Library("npu", "IMPL")
register(LIBRARY, torch.ops.npu.npu_lightning_indexer, indexer, "AutogradCPU")
