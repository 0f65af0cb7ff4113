"""`pallas_fa.lightning_indexer`. Its keys have one head, so in any layout they are plain rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from npu_runner.core.signature import FLOATS, Arguments, Varying, parameter, tensor

_QUERIES = {"BSND": "B Sq N", "BNSD": "B N Sq", "TND": "Tq N"}
_KEYS = {"BSND": "B Skv 1", "BNSD": "B 1 Skv", "TND": "Tkv 1"}
_KEYS |= {"PA_BBND": "P page 1", "PA_BNBD": "P 1 page"}


def layouts(given: Arguments) -> tuple[str, str]:
    layout = str(given.get("layout") or "BSND").upper()
    layout_kv = str(given.get("layout_kv") or layout).upper()
    for name, own, known in (("layout", layout, _QUERIES), ("layout_kv", layout_kv, _KEYS)):
        if own not in known:
            raise ValueError(f"{name}={own!r} must be one of {', '.join(known)}")
    return layout, layout_kv


def _table(given: Arguments) -> dict[str, Any]:
    layout, layout_kv = layouts(given)
    queries, keys = _QUERIES[layout], _KEYS[layout_kv]
    scales = keys + " 1" * (len(getattr(given.get("k_scale"), "shape", ())) > len(keys.split()))
    return {
        "inputs": [
            tensor("q", f"{queries} D"),
            tensor("k", f"{keys} D"),
            tensor("weights", queries, "float"),
            parameter("top_k", "int", help="The keys to choose."),
        ],
        "options": [
            parameter("causal", "bool", True, help="Hides the keys after a query."),
            parameter("ratio", "int", 1, help="The tokens that each key was compressed from."),
            tensor("q_offset", "B", "int32", scalar=True),
            tensor("k_scale", scales, "float32", scalar=True),
            parameter("layout", "str", "BSND", role="layout", help="BSND, BNSD or TND."),
            parameter("layout_kv", "str", role="layout", help="Or paged: PA_BBND, PA_BNBD."),
            *(tensor(f"cu_seqlens_{x}", "B+1", "int32", role="layout") for x in ("q", "kv")),
            *(tensor(f"seqused_{x}", "B", "int32") for x in ("q", "kv")),
            tensor("block_table", "B pages", "int32", role="layout", indexes="P"),
            *(parameter(f"max_seqlen_{x}", "int", role="hint") for x in ("q", "kv")),
        ],
        "results": [
            tensor("indices", f"{queries.replace(' N', '')} top_k", "int32", indexes="Skv")
        ],
        "axes": {
            **{"B": "sequence", "Sq": "query", "Skv": "key", "N": "head", "D": "channel"},
            **{"Tq": "packed query", "Tkv": "packed key", "P": "block", "page": "block row"},
            "top_k": "place",
        },
        "dtypes": (*FLOATS, "float8_e4m3fn"),
    }


INDEXER = Varying("lightning_indexer", _table)


class Rows(NamedTuple):
    """One sequence's."""

    queries: np.ndarray  # in `by_query`
    keys: np.ndarray  # in k, reshaped to (-1, D)
    visible: np.ndarray  # how many of its keys each query sees


def by_query(x: Any, given: Arguments) -> Any:
    """q or the weights, with one leading axis."""
    layout = layouts(given)[0]
    x = x.swapaxes(1, 2) if layout == "BNSD" else x
    return x if layout == "TND" else x.reshape(len(x) * x.shape[1], *x.shape[2:])


def sequences(given: Arguments) -> Iterator[Rows]:
    """Of NumPy's or PyTorch's tensors."""
    given = INDEXER.defaults | {name: x for name, x in given.items() if x is not None}
    sizes, ratio = INDEXER.sizes(given), given["ratio"]

    def listed(name: str, default: Any) -> np.ndarray:
        x = given.get(name, default)
        return np.array(x.tolist() if hasattr(x, "tolist") else x, np.int64)

    def side(name: str, extent: int) -> tuple[np.ndarray, np.ndarray]:
        edges = listed(f"cu_seqlens_{name}", np.arange(sizes["B"] + 1) * extent)
        return edges[:-1], listed(f"seqused_{name}", np.diff(edges))

    page, table = sizes.get("page", 0), listed("block_table", ())
    q_starts, q_lengths = side("q", sizes.get("Sq", 0))
    kv_starts, kv_lengths = side("kv", sizes.get("Skv", page * math.prod(table.shape[1:])))
    offsets = np.broadcast_to(listed("q_offset", kv_lengths * ratio - q_lengths), sizes["B"])
    for b, (q_length, kv_length) in enumerate(zip(q_lengths, kv_lengths)):
        i, j = np.arange(q_length), np.arange(kv_length)
        keys = table[b, j // page] * page + j % page if page else kv_starts[b] + j
        visible = (i + offsets[b] + 1) // ratio if given["causal"] else np.full(q_length, kv_length)
        yield Rows(q_starts[b] + i, keys, visible.clip(0, kv_length))


def counts(given: Arguments) -> np.ndarray:
    """How many keys each row of the result sees. Padding sees none."""
    found = np.zeros(len(by_query(given["weights"], given)), np.int64)
    for rows in sequences(given):
        found[rows.queries] = rows.visible
    return found


def with_tail_cleared(indices: np.ndarray, given: Arguments) -> np.ndarray:
    """-1 in the places past a row's visible keys, where Ascend's op may list hidden ones."""
    is_used = np.arange(given["top_k"]) < counts(given)[:, None]
    shape = INDEXER.shape("indices", INDEXER.sizes(given))
    return np.where(is_used, indices.reshape(is_used.shape), -1).astype(np.int32).reshape(shape)
