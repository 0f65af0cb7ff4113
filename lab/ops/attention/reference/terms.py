"""What a call does to single scores and weights: masks, bias, ALiBi and dropout."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lab.ops.attention.reference.rounding import FLOAT32_ULP, MARGIN


class Band(NamedTuple):
    """The masks that depend on a query's position among the keys."""

    causal: bool
    window: Sequence[int | None]
    prefix: int

    def key_ranges(self, position: np.ndarray, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
        first, end = np.zeros_like(position), np.full_like(position, n_keys)
        left, right = self.window
        if self.causal:
            end = np.minimum(end, np.maximum(position + 1, self.prefix))
        if left is not None:
            first = np.maximum(first, position - left)
        if right is not None:
            end = np.minimum(end, position + right + 1)
        return first, end

    def shows(self, position: np.ndarray, key: np.ndarray) -> np.ndarray:
        """The same rule, for keys whose positions are in any order."""
        left, right = (np.inf if side is None else side for side in self.window)
        is_causal = (key <= position) | ((key >= 0) & (key < self.prefix))
        in_window = (position - key <= left) & (key - position <= right)
        return in_window & (is_causal | (not self.causal))


@dataclass
class Terms:
    """For some query rows of one sequence. A method gives a block, or None if it has no effect.

    With `indices`, a block is of one query, and its "keys" are slots of that query's list.
    """

    sequence: int
    # Per row:
    head: np.ndarray
    query: np.ndarray  # its index in the sequence
    position: np.ndarray  # where it sits among the keys
    diagonal: np.ndarray  # the same, for `band`; a planted fault may move one without the other
    band: Band
    offset: int  # the first query's position
    first_draft: int  # the key of the tree mask's column 0
    # Each (Nq, Sq, Skv):
    mask: np.ndarray | None
    bias: np.ndarray | None
    dropout_mask: np.ndarray | None
    dropout_rate: float
    mask_is_of_keys: bool  # it was given with no query axis
    alibi_slopes: np.ndarray | None  # (Nq,)
    segment_ids: tuple[np.ndarray, np.ndarray] | None  # (Sq,) and (Skv,)
    tree_mask: np.ndarray | None  # (Lq, Lq)
    depth: np.ndarray | None  # (Lq,): a draft sits this far past the first, as query and as key
    indices: np.ndarray | None = None  # (Sq, K)
    length: int = 0  # an entry of `indices` from this on is unused

    @property
    def hides(self) -> bool:
        """Whether `shown` gives anything."""
        tensors = self.mask, self.bias, self.segment_ids, self.tree_mask, self.depth, self.indices
        return any(x is not None for x in tensors)

    def covered(self, n_keys: int) -> int:
        """How many of that many keys have all their terms; padding need not have any."""
        ids = self.segment_ids and self.segment_ids[1]
        tensors = self.mask, self.bias, self.dropout_mask, ids
        widths = [x.shape[-1] for x in tensors if x is not None]
        if self.depth is not None:
            widths.append(self.first_draft + len(self.depth))
        return min([n_keys, *widths])

    def key_ranges(self, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
        """Each row's keys [first, end). Drafts are in no order, so `shown` picks among them."""
        if self.indices is not None:
            queries, of_row = np.unique(self.query, return_inverse=True)
            ends = np.arange(1, self.indices.shape[1] + 1) * (self.indices[queries] >= 0)
            return np.zeros_like(self.query), ends.max(axis=1, initial=0)[of_row]
        first, end = self.band.key_ranges(self.diagonal, n_keys)
        if self.depth is None:
            return first, end
        first = first.clip(0, max(self.first_draft, 0))
        return first, np.where(np.maximum(end, 0) > self.first_draft, n_keys, end)

    def listed(self, row: int, slots: slice | np.ndarray = slice(None)) -> np.ndarray:
        """The keys in these slots of a row's list, with -1 for the unused and the hidden."""
        assert self.indices is not None
        key = self.indices[self.query[row], slots].astype(np.int64)
        seen = (key >= 0) & (key < self.length)
        seen[seen] = self.band.shows(self.diagonal[row], self._key_positions(key[seen]))
        if self.tree_mask is not None:
            drafts = seen & (key >= self.first_draft)
            seen[drafts] = self.tree_mask[self.query[row], key[drafts] - self.first_draft]
        return np.where(seen, key, -1)

    def _key_positions(self, keys: slice | np.ndarray) -> np.ndarray:
        key = np.arange(keys.start, keys.stop) if isinstance(keys, slice) else keys.copy()
        if self.depth is not None:
            drafts = key >= self.first_draft
            key[drafts] = self.first_draft + self.depth[key[drafts] - self.first_draft]
        return key

    def _block(self, tensor: np.ndarray, rows: slice, keys: slice) -> np.ndarray:
        return tensor[self.head[rows], self.query[rows], keys]

    def shown(self, rows: slice, keys: slice) -> np.ndarray | None:
        if self.indices is not None:
            return np.tile(self.listed(rows.start, keys) >= 0, (len(self.query[rows]), 1))
        masks = []
        if self.mask is not None:
            masks.append(self._block(self.mask, rows, keys).astype(bool, copy=False))
        if self.bias is not None:
            masks.append(self._block(self.bias, rows, keys) != -np.inf)
        if self.segment_ids is not None:
            own = self.segment_ids[0][self.query[rows], None]
            masks.append((own == self.segment_ids[1][keys]) & (own >= 0))
        if self.tree_mask is not None:
            column = np.arange(keys.start, keys.stop) - self.first_draft
            masks.append(self.tree_mask[self.query[rows]][:, column.clip(0)] | (column < 0))
        if self.depth is not None:
            masks.append(self.band.shows(self.diagonal[rows, None], self._key_positions(keys)))
        return np.logical_and.reduce(masks) if masks else None

    def added(self, rows: slice, keys: slice) -> list[np.ndarray]:
        """The terms that are added to the scores, after any softcap. A bias is the first."""
        terms = []
        if self.bias is not None:
            terms.append(self._block(self.bias, rows, keys).astype(np.float64))
        if self.alibi_slopes is not None:
            slopes = self.alibi_slopes[self.head[rows], None].astype(np.float32).astype(np.float64)
            terms.append(np.abs(self.position[rows, None] - self._key_positions(keys)) * -slopes)
        return terms

    def dropout(self, rows: slice, keys: slice) -> np.ndarray | None:
        """The factor of each normalised weight."""
        if self.dropout_mask is None:
            return None
        return self._block(self.dropout_mask, rows, keys) / (1 - self.dropout_rate)

    def padding(self, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the keys that may hold anything, although they lie within a length."""
        rows, keys = np.zeros(len(self.query), bool), np.zeros(n_keys, bool)
        if self.segment_ids is not None:
            rows |= self.segment_ids[0][self.query] < 0
            keys |= self.segment_ids[1][:n_keys] < 0
        if self.mask is not None and self.mask_is_of_keys and len(self.head):
            keys |= ~self.mask[np.unique(self.head), 0, :n_keys].any(0)
        return rows, keys


class BiasGradient:
    """dbias with its error, summed over every score that shares an element of the bias."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._lock = shape, threading.Lock()
        self._value, self._variance, self._drift = np.zeros((3, *(1,) * (4 - len(shape)), *shape))

    def add(self, terms: Terms, rows: slice, keys: slice, of_scores: Sequence[np.ndarray]) -> None:
        """`variance` is each score's own; `row_error` is in step along a row, `drift` always."""
        ds, variance, row_error, drift, repeats = of_scores
        batch, heads, queries, width = self._value.shape
        drift = drift + FLOAT32_ULP * np.abs(ds)
        if width == 1:
            keys = slice(None)
            ds, variance, row_error, drift = (
                x.sum(1, keepdims=True) for x in (ds, variance, row_error, drift)
            )
        variance = (variance + row_error**2) * (repeats if queries == 1 else 1)
        at = terms.sequence % batch, terms.head[rows] % heads, terms.query[rows] % queries, keys
        with self._lock:
            np.add.at(self._value, at, ds)  # type: ignore[arg-type]
            np.add.at(self._variance, at, variance)  # type: ignore[arg-type]
            np.add.at(self._drift, at, drift)  # type: ignore[arg-type]

    def finish(self, complete: bool) -> tuple[np.ndarray, np.ndarray]:
        """The gradient, and the allowance of each element."""
        allowance = MARGIN * np.sqrt(self._variance) + self._drift + (0 if complete else math.inf)
        return self._value.reshape(self._shape), allowance.reshape(self._shape)
