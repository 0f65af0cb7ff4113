"""Error heat maps: each cell holds the worst error over the allowance among the rows it covers."""

import base64
import dataclasses
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from lab.ops.attention.explain.trial import Trial
from lab.ops.router import verdict as router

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


def _heat_map(tensor: str, ratios: np.ndarray, down: str, across: str, starts: Any) -> HeatMap:
    # NaN sorts last, past infinity.
    levels = np.searchsorted(
        [level[0] for level in LEVELS], _pooled(ratios, MAX_LINES, MAX_COLUMNS)
    )
    return HeatMap(
        tensor, levels.astype(np.uint8), down, len(ratios), across, ratios.shape[1], list(starts)
    )


def of_attention(trial: Trial) -> list[HeatMap]:
    """The map of `out`, and those of the other tensors that are wrong."""
    maps = []
    for name in dict.fromkeys(["out", *trial.wrong]):
        if name == "dsinks" or name not in trial.ratios:
            continue
        if trial.outputs[name].shape != trial.expected[name].shape:
            continue
        sequences = trial.by_head(name, trial.ratios[name])
        if (ratios := np.concatenate(sequences).T).size:
            starts = np.cumsum([0, *map(len, sequences)])[:-1].tolist()
            maps.append(_heat_map(name, ratios, "head", "row", starts))
    return maps


def of_router(
    outputs: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], dtype: Any
) -> list[HeatMap]:
    """`expected` holds the weights of the backend's own choice, and the reference's indices."""
    maps = []
    for name in ("routed_weights", "indices"):
        if (
            name not in outputs
            or outputs[name].shape != expected[name].shape
            or not expected[name].size
        ):
            continue
        got, wanted = outputs[name].astype(np.float64), expected[name]
        if name == "indices":
            ratios = np.where(got == wanted, 0.0, LEVELS[-2][0])
        else:
            with np.errstate(all="ignore"):
                ratios = np.abs(got - wanted) / (
                    router.ATOL + router.rtol_of(dtype) * np.abs(wanted)
                )
            ratios = np.where(np.isnan(ratios) & ~np.isnan(wanted), np.inf, ratios)
        if name != "indices" or ratios.any():
            maps.append(_heat_map(name, ratios.T, "slot", "token", [0]))
    return maps
