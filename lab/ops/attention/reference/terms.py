"""What a call does to single scores and weights: masks, bias, ALiBi and dropout."""

import math
import threading
from dataclasses import dataclass

import numpy as np

from lab.ops.attention.reference.rounding import FLOAT32_ULP, MARGIN


@dataclass
class Terms:
    """For some query rows of one sequence. A method gives a block, or None if it has no effect."""

    sequence: int
    head: np.ndarray  # per row
    query: np.ndarray  # per row: its index in the sequence
    position: np.ndarray  # per row: where it sits among the keys
    first_draft: int  # the key of the tree mask's column 0
    # Each (B, Nq, Sq, Skv):
    mask: np.ndarray | None
    bias: np.ndarray | None
    dropout_mask: np.ndarray | None
    dropout_rate: float
    mask_is_of_keys: bool  # it was given with no query axis
    slopes: np.ndarray | None  # (B, Nq)
    segments: tuple[np.ndarray, np.ndarray] | None  # (B, Sq) and (B, Skv)
    tree: np.ndarray | None  # (B, M, M)

    @property
    def hides(self) -> bool:
        """Whether `shown` gives anything."""
        return any(x is not None for x in (self.mask, self.bias, self.segments, self.tree))

    def covered(self, n_keys: int) -> int:
        """How many of that many keys have all their terms; padding need not have any."""
        of_keys = (self.mask, self.bias, self.dropout_mask, self.segments and self.segments[1])
        widths = [x.shape[-1] for x in of_keys if x is not None]
        if self.tree is not None:
            widths.append(self.first_draft + self.tree.shape[-1])
        return min([n_keys, *widths])

    def _block(self, tensor: np.ndarray, rows: slice, keys: slice) -> np.ndarray:
        return tensor[self.sequence][self.head[rows], self.query[rows], keys]

    def shown(self, rows: slice, keys: slice) -> np.ndarray | None:
        masks = []
        if self.mask is not None:
            masks.append(self._block(self.mask, rows, keys))
        if self.bias is not None:
            masks.append(self._block(self.bias, rows, keys) != -np.inf)
        if self.segments is not None:
            own = self.segments[0][self.sequence, self.query[rows], None]
            masks.append((own == self.segments[1][self.sequence, keys]) & (own >= 0))
        if self.tree is not None:
            column = np.arange(keys.start, keys.stop) - self.first_draft
            drafts = self.tree[self.sequence][self.query[rows]][:, column.clip(0)]
            masks.append(drafts | (column < 0))
        return np.logical_and.reduce(masks) if masks else None

    def added(self, rows: slice, keys: slice) -> list[np.ndarray]:
        """The terms that are added to the scores, after any softcap."""
        terms = []
        if self.bias is not None:
            terms.append(self._block(self.bias, rows, keys).astype(np.float64))
        if self.slopes is not None:
            distance = np.abs(self.position[rows, None] - np.arange(keys.start, keys.stop))
            terms.append(
                distance * -self.slopes[self.sequence, self.head[rows], None].astype(float)
            )
        return terms

    def dropout(self, rows: slice, keys: slice) -> np.ndarray | None:
        """The factor of each normalised weight."""
        if self.dropout_mask is None:
            return None
        return self._block(self.dropout_mask, rows, keys) / (1 - self.dropout_rate)

    def padding(self, n_keys: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the keys that may hold anything, although they lie within a length."""
        rows, keys = np.zeros(len(self.query), bool), np.zeros(n_keys, bool)
        if self.segments is not None:
            rows |= self.segments[0][self.sequence, self.query] < 0
            keys |= self.segments[1][self.sequence, :n_keys] < 0
        if self.mask is not None and self.mask_is_of_keys and len(self.head):
            keys |= ~self.mask[self.sequence, np.unique(self.head), 0, :n_keys].any(0)
        return rows, keys


class BiasGradient:
    """dbias with its error, summed over every score that shares an element of the bias."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape, self._lock = shape, threading.Lock()
        self._value, self._variance, self._drift = np.zeros((3, *(1,) * (4 - len(shape)), *shape))

    def add(
        self,
        terms: Terms,
        rows: slice,
        keys: slice,
        ds: np.ndarray,
        variance: np.ndarray,
        row_error: np.ndarray,
        drift: np.ndarray,
        repeats: np.ndarray,
    ) -> None:
        """`variance` is each score's own; `row_error` is in step along a row, `drift` always."""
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
            for total, part in (
                (self._value, ds),
                (self._variance, variance),
                (self._drift, drift),
            ):
                np.add.at(total, at, part)  # type: ignore[arg-type]

    def finish(self, complete: bool) -> tuple[np.ndarray, np.ndarray]:
        """The gradient, and the allowance of each element."""
        allowance = MARGIN * np.sqrt(self._variance) + self._drift + (0 if complete else math.inf)
        return self._value.reshape(self._shape), allowance.reshape(self._shape)
