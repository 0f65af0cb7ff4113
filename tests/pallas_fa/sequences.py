"""Sequences of NumPy rows, stored in each of the library's layouts. Unused places hold NaN."""

import numpy as np


def _padded(parts, length, fill):
    whole = np.full((len(parts), length, *parts[0].shape[1:]), fill, parts[0].dtype)
    for row, part in zip(whole, parts, strict=True):
        row[: len(part)] = part
    return whole


class Side:
    """The queries or the keys ("q" or "kv") of a batch with these lengths."""

    def __init__(self, side, layout, lengths, page_size=16):
        self.side, self.layout, self.lengths = side, layout, np.int32(lengths)
        self.page_size, self.entries = page_size, max(lengths) // page_size + 1
        self.pages = np.random.default_rng(0).permutation(len(lengths) * self.entries)

    @property
    def keywords(self):
        given = {"layout" if self.side == "q" else "layout_kv": self.layout}
        if self.layout == "TND":
            return given | {f"cu_seqlens_{self.side}": np.int32([0, *self.lengths.cumsum()])}
        if self.layout.startswith("PA_"):
            used = np.arange(self.entries) * self.page_size < self.lengths[:, None]
            given["block_table"] = np.int32(np.where(used, self.pages.reshape(used.shape), -7))
        return given | {f"seqused_{self.side}": self.lengths}

    def store(self, parts, fill=np.nan, has_heads=True):
        """`parts` are (tokens, heads, ...), one for each sequence."""
        if self.layout == "TND":
            return np.concatenate([*parts, _padded([parts[0][:0]], 1, fill)[0]])
        if self.layout.startswith("PA_"):
            whole = _padded(parts, self.entries * self.page_size, fill)
            whole = whole.reshape(-1, self.page_size, *whole.shape[2:])[self.pages.argsort()]
        else:
            whole = _padded(parts, max(self.lengths) + 1, fill)
        if self.layout == "PA_NZ" and whole.shape[3] % 16 == 0:
            return whole.reshape(*whole.shape[:3], -1, 16).transpose(0, 2, 3, 1, 4)
        if self.layout == "PA_NZ":  # a scale
            return whole.swapaxes(1, 2)[:, :, None]
        return whole.swapaxes(1, 2) if has_heads and self.layout in ("BNSD", "PA_BNBD") else whole

    def split(self, whole, has_heads=True):
        """The inverse of `store` without pages: each sequence's rows, and all the padding rows."""
        whole = np.asarray(whole)
        if self.layout == "TND":
            *parts, padding = np.split(whole, self.lengths.cumsum())
            return parts, padding
        whole = whole.swapaxes(1, 2) if has_heads and self.layout == "BNSD" else whole
        pairs = list(zip(whole, self.lengths, strict=True))
        return [row[:n] for row, n in pairs], np.concatenate([row[n:] for row, n in pairs])
