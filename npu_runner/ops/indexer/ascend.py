"""`npu_lightning_indexer`, with packed queries. Its keys are paged as given, or else packed."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from npu_runner.ascend.device import TorchDevice
from npu_runner.ascend.launch import Attempt, Launch
from npu_runner.core.tensors import Arrays, dtype_name
from npu_runner.ops.indexer import INDEXER, by_query, sequences, with_tail_cleared
from npu_runner.pytorch.convert import to_numpy, to_torch
from npu_runner.store import Case
from npu_runner.worker import Settings, check_takes, require

NAME, HEAD_DIM, MAX_HEADS = "npu_lightning_indexer", 128, 64
_PAGE_SIZES = range(16, 1025, 16)


def attempts(case: Case, inputs: Arrays, card: TorchDevice, _: Settings) -> Iterator[Attempt]:
    yield NAME, lambda: _launch(case, inputs, card)


def _launch(case: Case, inputs: Arrays, card: TorchDevice) -> Launch:
    check_takes(case, {case.op: INDEXER.options.keys() - {"ratio", "k_scale"}}, "it")
    given = INDEXER.defaults | case.params | inputs
    sizes, count = INDEXER.check(given), given["top_k"]
    require(dtype_name(given["q"]) in ("float16", "bfloat16"), "it takes float16 and bfloat16")
    fits = sizes["D"] == HEAD_DIM and sizes["N"] <= MAX_HEADS
    require(fits, f"it takes up to {MAX_HEADS} heads of {HEAD_DIM} channels")
    fits = 0 < count <= 2048 or count in range(1024, 8193, 1024)
    require(fits, "it chooses 1 to 2048 keys, or a multiple of 1024 up to 8192")
    rows, aligned = list(sequences(given)), sequences(given | {"q_offset": None})
    fits = all((x.visible == y.visible).all() for x, y in zip(rows, aligned))
    require(fits, "its last query is at the last key")
    require(any(x.visible.any() for x in rows), "it takes no empty batch")

    queries, k = np.concatenate([x.queries for x in rows]), given["k"].reshape(-1, 1, HEAD_DIM)
    q, weights = (by_query(given[name], given) for name in ("q", "weights"))
    key_lengths = np.array([len(x.keys) for x in rows])
    integers = {"actual_seq_lengths_query": np.cumsum([len(x.queries) for x in rows])}
    if is_paged := sizes.get("page") in _PAGE_SIZES:
        k = k.reshape(-1, sizes["page"], 1, HEAD_DIM)
        integers |= {"block_table": given["block_table"], "actual_seq_lengths_key": key_lengths}
    else:
        k = k[np.concatenate([x.keys for x in rows])]
        integers["actual_seq_lengths_key"] = key_lengths.cumsum()
    call = functools.partial(
        card.op(NAME),
        *(to_torch(x, card.target) for x in (q[queries], k, weights[queries])),
        **{name: to_torch(x.astype(np.int32), card.target) for name, x in integers.items()},
        **{"layout_query": "TND", "layout_key": "PA_BSND" if is_paged else "TND"},
        **{"sparse_count": count, "sparse_mode": 3 if given["causal"] else 0},
    )

    def fetch(results: tuple[Tensor, Tensor]) -> Arrays:
        indices = np.zeros((len(q), count), np.int32)
        indices[queries] = to_numpy(results[0])[:, 0]
        return {"indices": with_tail_cleared(indices, given)}

    return Launch(f"{NAME} (aclnnLightningIndexer)", call, fetch)
