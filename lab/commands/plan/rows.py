"""A split as rows: one summary, then a row for each busy core and for each merge."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lab._math import cdiv
from lab.commands.plan.metadata import Metadata, Position
from pallas_fa.attention.gpu.scheduler.balance import NONE
from pallas_fa.attention.gpu.scheduler.plan import Plan
from pallas_fa.attention.gpu.scheduler.tile_scheduler import WorkTile
from pallas_fa.attention.masks import visible_keys
from pallas_fa.attention.problem import Sequences, Spec

type Row = dict[str, Any]


def our_rows(plan: Plan) -> list[Row]:
    by_sm = plan.work_tiles_by_sm()
    blocks = [sum(int(x.n_block_max - x.n_block_min) for x in items) for items in by_sm]
    cores = [
        {
            "kind": "core",
            "core": core,
            "blocks": blocks[core],
            "items": [
                {**_tile(item), "first_block": item.n_block_min, "stop_block": item.n_block_max}
                | {"partial": item.slot != NONE}
                for item in items
            ],
        }
        for core, items in enumerate(by_sm)
        if items
    ]
    owner = {int(item.slot): core for core, items in enumerate(by_sm) for item in items}
    merges = [
        {"kind": "merge", **_tile(item), "parts": len(slots), "cores": [owner[s] for s in slots]}
        for item, slots in plan.merged_tiles()
    ]
    summary = {
        "kind": "summary",
        "cores": plan.num_sms,
        "busy_cores": len(cores),
        "tile_tokens": plan.tiling.block_m,
        "tile_heads": plan.tiling.heads,
        "query_block": plan.tiling.block_m * plan.tiling.heads,
        "key_block": plan.tiling.block_n,
        "merges": len(merges),
        **_balance(blocks),
    }
    return [{"plan": "ours", **row} for row in (summary, *cores, *merges)]


def ascend_rows(metadata: Metadata, call: tuple[Spec, Sequences] | None = None) -> list[Row]:
    """The buffer holds no lengths, so blocks are counted only when the call is known."""
    counts: list[Any] = [None] * len(metadata.cube_cores)
    balance: Row = dict.fromkeys(_balance([0]))
    if call:
        counts = _count_blocks(metadata, *call)
        loads = [0] * metadata.cores
        for cube, count in zip(metadata.cube_cores, counts, strict=True):
            loads[cube.core] += count
        balance = _balance(loads)
    cores = [
        {"kind": "core", **cube._asdict(), "start": cube.start._asdict(), "end": cube.end._asdict()}
        | {"blocks": count}
        for cube, count in zip(metadata.cube_cores, counts, strict=True)
    ]
    summary = {
        "kind": "summary",
        "header": metadata.header,
        "flash_decode": metadata.flash_decode,
        "sections": metadata.sections,
        "by_query_head": metadata.by_query_head,
        "cores": metadata.cores,
        "busy_cores": len({cube.core for cube in metadata.cube_cores}),
        "query_block": metadata.query_block,
        "key_block": metadata.key_block,
        "merges": len({(vector.bn2, vector.m) for vector in metadata.vector_cores}),
        **balance,
    }
    merges = [{"kind": "merge", **vector._asdict()} for vector in metadata.vector_cores]
    return [{"plan": "ascend", **row} for row in (summary, *cores, *merges)]


def _tile(item: WorkTile) -> Row:
    return {"sequence": item.sequence, "head": item.head, "token": item.token}


def _balance(loads: Sequence[int]) -> Row:
    total, most = sum(loads), max(loads)
    imbalance = most * len(loads) / total if total else 1.0
    return {"blocks": total, "most_blocks": most, "imbalance": imbalance}


def _count_blocks(metadata: Metadata, spec: Spec, sequences: Sequences) -> list[int]:
    """The blocks with a visible pair in each cube core's range."""
    heads, name = (spec.heads_q, "Nq") if metadata.by_query_head else (spec.heads_kv, "Nkv")
    groups = spec.batch * heads
    end = max((cube.end for cube in metadata.cube_cores), default=Position(0, 0, 0))
    if end > (groups, 0, 0):
        raise ValueError(
            f"the metadata reaches bn2={end.bn2}, but this case has only B x {name} = {groups}; "
            "give the case or the flags that it was made for"
        )
    visible = [
        _key_blocks(metadata, spec, Sequences(*own))
        for own in zip(*map(np.asarray, sequences), strict=True)
    ]
    counts = []
    for cube in metadata.cube_cores:
        count = 0
        for bn2 in range(cube.start.bn2, min(cube.end.bn2 + 1, groups)):
            for m, (first, stop) in enumerate(visible[bn2 // heads]):
                if cube.start[:2] <= (bn2, m) <= cube.end[:2]:
                    first = max(first, cube.start.s2) if (bn2, m) == cube.start[:2] else first
                    stop = min(stop, cube.end.s2) if (bn2, m) == cube.end[:2] else stop
                    count += max(stop - first, 0)
        counts.append(count)
    return counts


def _key_blocks(metadata: Metadata, spec: Spec, sequence: Sequences) -> list[tuple[int, int]]:
    """For each block of one sequence's query rows, the key blocks [first, stop) that it sees."""
    length, group = int(sequence.q_len), 1 if metadata.by_query_head else spec.group
    ranges = []
    for start in range(0, length * group, metadata.query_block):
        rows = np.arange(start, min(start + metadata.query_block, length * group))
        # Rows follow the layout: a head's tokens lie together in BNSD, a token's heads elsewhere.
        tokens = rows % length if spec.layout_q == "BNSD" else rows // group
        first, stop = visible_keys(spec, sequence, tokens.min(), int(np.ptp(tokens)) + 1, np)
        blocks = int(first) // metadata.key_block, cdiv(int(stop), metadata.key_block)
        ranges.append(blocks if stop > first else (0, 0))
    return ranges
