"""Error heat maps: each cell holds the worst error over the allowance among the rows it covers."""

import base64
import dataclasses
import io

import numpy as np
from PIL import Image

from lab.verdicts.findings import ErrorMap

MAX_COLUMNS, MAX_LINES = 256, 32
# A level's upper bound, colour, character in Markdown, and legend.
LEVELS = (
    (0.25, "#e4eef6", ".", "up to ¼"),
    (0.5, "#bcd6ea", ".", "½"),
    (1.0, "#7fb0d8", ":", "1"),
    (4.0, "#fdb863", "x", "4"),
    (32.0, "#e8702a", "X", "32"),
    (np.finfo(float).max, "#a81c1c", "#", "more"),
    (np.inf, "#2b0a3d", "!", "NaN or inf"),
)
UNCHECKED = ("#d9d9d9", " ", "not sampled")


@dataclasses.dataclass(frozen=True)
class HeatMap:
    tensor: str
    levels: np.ndarray  # indices of LEVELS; one past its end where no row was checked
    down: str  # what a line is
    lines: int
    across: str  # what a column is
    columns: int
    starts: list[int]  # the column at which each sequence starts

    def png(self) -> str:
        """One pixel a cell, as a data URL."""
        image, file = Image.fromarray(self.levels), io.BytesIO()
        colours = [level[1] for level in LEVELS] + [UNCHECKED[0]]
        image.putpalette(bytes.fromhex("".join(colours).replace("#", "")))
        image.save(file, "png")
        return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"

    def text(self, width: int = 64, height: int = 8) -> list[str]:
        levels = np.where(self.levels == len(LEVELS), np.nan, self.levels)
        return [
            "".join(UNCHECKED[1] if np.isnan(level) else LEVELS[int(level)][2] for level in line)
            for line in _pooled(levels, height, width)
        ]


def _pooled(values: np.ndarray, lines: int, columns: int) -> np.ndarray:
    for axis, most in enumerate((lines, columns)):
        count = values.shape[axis]
        starts = np.arange(min(count, most)) * count // min(count, most)
        values = np.fmax.reduceat(values, starts, axis=axis)
    return values


def pool(errors: ErrorMap) -> HeatMap:
    tensor, ratios, down, across, starts = errors
    # NaN sorts last, past infinity.
    bounds = [level[0] for level in LEVELS]
    levels = np.searchsorted(bounds, _pooled(ratios, MAX_LINES, MAX_COLUMNS)).astype(np.uint8)
    return HeatMap(tensor, levels, down, len(ratios), across, ratios.shape[1], list(starts))
