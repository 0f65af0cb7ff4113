"""What a backend of the indexer sees: `choose_keys(queries, keys, top_k, max_kv, interpret)`.

Every layout of queries is one list of rows, in which a sequence's are adjacent. Every layout of
keys is (sequences or pages, tokens, D). No sequence has more than `max_kv` keys.
"""

from typing import NamedTuple

import jax


class Queries[T](NamedTuple):
    q: T  # (rows, heads, D)
    weights: T  # float32 (rows, heads)
    sequence: T  # int32 (rows,)
    visible: T  # int32 (rows,): a row sees so many of its sequence's first keys


class Keys[T](NamedTuple):
    k: T
    scale: T | None  # float32, like k without its last axis
    block_table: T | None  # int32 (B, max_blocks), as given: backends clamp it
    starts: T | None  # int32 (B,), where k is one ragged list


def count_sequences(keys: Keys[jax.Array]) -> int:
    return len(next(x for x in (keys.block_table, keys.starts, keys.k) if x is not None))
