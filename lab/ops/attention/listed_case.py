"""One row of a case list as a checked case, in the library's terms."""

import dataclasses
import re
from typing import Any

import ml_dtypes
import numpy as np

from lab.ops.attention.cases import attention_of_shapes
from lab.ops.attention.listed_keys import FIELDS, INDEX_FIELDS, INT32_MAX, in_ascend_keys
from lab.ops.recipe import Recipe
from lab.ops.values import Uniform, float_dtype
from lab.records import BadRow, Cell, Reader, Record, as_typed, shorten
from npu_runner.store import StoreError, check_name

DEFAULT_RANGE = (-1.0, 1.0)
# The field that a refusal by the library is about, by the refusal's first word.
_BLAMED = {"q": "q_shape", "k": "k_shape", "v": "v_shape", "layout": "layout_q", "case": "q_shape"}


def parse_case(row: Record, file_name: str, seed: int) -> Recipe:
    """Raises BadRow, naming the cell, for whatever `flash_attention` would refuse too."""
    notes: list[str] = []
    row = in_ascend_keys(row, notes)
    name = _name(row["name"])
    try:
        dtype = float_dtype(_word(row["dtype"]).removeprefix("torch."))
    except ValueError as error:
        raise row["dtype"].error(str(error)) from None
    layout = _word(row["layout_q"]) or "BSND"
    keywords: dict[str, Any] = {
        "layout": layout,
        "layout_kv": _word(row["layout_kv"]) or layout,
        "layout_out": _word(row["layout_out"]) or layout,
        "scale": _scale(row),
        "return_lse": _flag(row["return_softmax_lse"]),
        **_masks(row, notes),
        **{key: _integers(row[key]) for key in INDEX_FIELDS},
    }
    if softcap := _number(row["softcap"]):
        keywords["softcap"] = softcap
    for side in ("q", "kv"):
        if bounds := keywords[f"cu_seqlens_{side}"]:
            keywords[f"max_seqlen_{side}"] = int(np.diff(bounds).max(initial=1))
    if (table := row["block_table"].literal()).value is not None:
        keywords["block_table"] = _table(table, row["block_table_shape"])
    elif row["block_table_shape"].literal().value is not None:
        keywords["block_table_shape"] = _shape(row["block_table_shape"])
    *values, sink_values = _ranges(row["value_range"], dtype)
    sinks = row["sinks"].literal()
    if isinstance(sinks.value, list | tuple):
        keywords["sinks"] = [_number(Cell(value, sinks.place)) or 0.0 for value in sinks.value]
    elif _flag(sinks):
        keywords["sinks"] = sink_values
    q, k, v = (_shape(row[f"{tensor}_shape"]) for tensor in "qkv")
    try:
        recipe = attention_of_shapes(
            name, q, k, v, dtype=dtype, values=values, seed=seed, **keywords
        )
    except ValueError as error:
        word = re.split(r"\W", str(error))[0]
        if word == "block_table" and table.value is None:
            word = "block_table_shape"
        word = _BLAMED.get(word, word)
        raise row[word if word in FIELDS else "name"].error(str(error)) from None
    source = {"kind": "list", "file": file_name, "line": row.line, "notes": notes}
    source |= {f"listed_{key}": str(row[key].value or "") for key in ("source", "tolerance")}
    return dataclasses.replace(recipe, source=source | recipe.source)


READER = Reader(
    ("tensor_view_shapes", "testcase_name", "q_shape"), ("name", "testcase_name"), parse_case
)


def _name(cell: Cell) -> str:
    if not isinstance(cell.value, str | int):
        raise cell.error("every case needs a name")
    try:
        return check_name(str(cell.value).strip())
    except StoreError as error:
        raise cell.error(str(error)) from None


def _word(cell: Cell) -> str:
    return "" if cell.value is None else as_typed(cell.value)


def _scale(row: Record) -> float | None:
    ascend, ours = _number(row["softmax_scale"]), _number(row["scale"])
    if ours == 0:
        raise row["scale"].error("scale 0 is 1/sqrt(D) to Ascend and 0 to others; leave it out")
    if ascend and ours and ascend != ours:
        raise row["scale"].error(f"scale is {ours:g} and softmax_scale {ascend:g}; keep one")
    return ours or ascend or None  # to Ascend, 0 is 1/sqrt(D) too


def _causal(row: Record, mode: int) -> dict[str, bool]:
    """From `mask_mode`, `sparse_mode` and `causal`, which must not contradict each other."""
    sparse = _integer(row["sparse_mode"]) or 0
    if sparse and not (sparse == mode == 4 or (sparse == 3 and mode in (0, 1, 3))):
        raise row["sparse_mode"].error(
            f"sparse_mode {sparse} cannot be used with mask_mode {mode}; a list takes sparse_mode "
            "3 (causal, bottom-right), and a window as mask_mode 4 with win_left and win_right"
        )
    by_mode, stated = mode in (1, 3) or sparse == 3, row["causal"].literal().value is not None
    causal = _flag(row["causal"])
    if (stated and by_mode and not causal) or (causal and mode == 2):
        raise row["causal"].error(f"causal={causal} contradicts the mask's mode; keep one")
    return {"causal": True} if causal or by_mode else {}


def _masks(row: Record, notes: list[str]) -> dict[str, Any]:
    mode = _integer(row["mask_mode"]) or 0
    if mode not in range(5):
        raise row["mask_mode"].error(f"mask_mode {mode} must be from 0 to 4")
    sides = []
    for key in ("win_left", "win_right"):
        side = _integer(row[key])
        if side is None or side == -1 or side >= INT32_MAX:
            side = None
        elif mode != 4:
            notes.append(f"{key} is not used unless mask_mode is 4")
        elif side < 0:
            raise row[key].error(f"{key} {side} must be 0 or more, or -1 for unbounded")
        sides.append(side)
    window = [0, None] if mode == 2 else sides if mode == 4 and sides != [None, None] else None
    return {**_causal(row, mode), **({"window": window} if window else {})}


def _number(cell: Cell) -> float | None:
    if isinstance(cell.value, str) and re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", cell.value):
        cell = Cell(cell.value.replace(",", "."), cell.place)  # a decimal comma
    if isinstance(cell.value, str) and re.fullmatch(r"\([\d.]+\)", as_typed(cell.value)):
        raise cell.error(f"{shorten(cell.value)} may mean a negative number; write no brackets")
    value = cell.literal().value
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        raise cell.error(f"{shorten(value)} must be a finite number")
    return float(value)


def _integer(cell: Cell) -> int | None:
    if isinstance(cell.value, str) and "," in cell.value:
        raise cell.error(f"{shorten(cell.value)} must be a whole number, with no separator")
    value = _number(cell)
    if value is not None and not value.is_integer():
        raise cell.error(f"{value} must be a whole number")
    return None if value is None else int(value)


def _flag(cell: Cell) -> bool:
    value = cell.literal().value
    if value not in (None, 0, 1):
        raise cell.error(f"{shorten(value)} must be true or false")
    return bool(value)


def _integers(cell: Cell) -> list[int] | None:
    values = cell.literal().value
    if values is None or values in ([], ()):
        return None
    if not isinstance(values, list | tuple):
        values = [values]
    parsed = [_integer(Cell(value, cell.place)) for value in values]
    numbers = [number for number in parsed if number is not None and abs(number) <= INT32_MAX]
    if len(numbers) < len(values):
        raise cell.error(f"{shorten(values)} must hold only 32-bit integers")
    return numbers


def _shape(cell: Cell) -> tuple[int, ...]:
    sizes = _integers(cell)
    if sizes is None or min(sizes) < 0:
        raise cell.error(f"a shape must be a list of sizes, 0 or more, not {shorten(sizes)}")
    return tuple(sizes)


def _table(cell: Cell, shape: Cell) -> list[list[int]]:
    try:
        flat = _integers(Cell(np.ravel(cell.value).tolist(), cell.place)) or []
        sizes = np.shape(cell.value) if np.ndim(cell.value) > 1 else _shape(shape)
        return list(np.reshape(flat, sizes).tolist())
    except BadRow:
        raise
    except ValueError:
        raise cell.error("the block table must have one row of equal length a sequence") from None


def _ranges(cell: Cell, dtype: np.dtype) -> list[Uniform]:
    """For q, k, v and sinks, from one pair for all or a pair for each tensor in the op's order."""
    pairs = cell.literal().value or [None]
    if not isinstance(pairs, list | tuple):
        raise cell.error(f"{shorten(pairs)} must be a list of (low, high) pairs")
    if not isinstance(pairs[0], list | tuple | None):
        pairs = [pairs]
    ranges = []
    for name, position in (("q", 0), ("k", 1), ("v", 2), ("sinks", 8)):
        last = None if name == "sinks" else pairs[-1]
        pair = (pairs[position] if position < len(pairs) else last) or (None, None)
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise cell.error(f"the range of {name}, {shorten(pair)}, must be (low, high)")
        low, high = (
            default if (value := _number(Cell(bound, cell.place))) is None else value
            for bound, default in zip(pair, DEFAULT_RANGE, strict=True)
        )
        largest = float(ml_dtypes.finfo(dtype).max)
        if not -largest <= low <= high <= largest:
            raise cell.error(
                f"the range of {name}, ({low:g}, {high:g}), must rise, within ±{largest:g}"
            )
        ranges.append(Uniform(low, high))
    return ranges
