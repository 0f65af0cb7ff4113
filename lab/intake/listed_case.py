"""One row of a case list, checked and put in the library's terms, and its random inputs."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import jax
import ml_dtypes
import numpy as np

from lab.intake.records import BadRow, Cell, Record, shorten
from lab.reference import layouts
from npu_runner.store import StoreError, check_name
from pallas_fa.attention.arguments import check_arguments

INDEX_FIELDS = ("cu_seqlens_q", "cu_seqlens_kv", "seqused_q", "seqused_kv")
FIELDS = frozenset(
    {"name", "source", "dtype", "layout_q", "layout_kv", "layout_out", "q_shape", "k_shape"}
    | {"v_shape", "mask_mode", "win_left", "win_right", "softmax_scale", "return_softmax_lse"}
    | {"sinks", "block_table", "block_table_shape", "value_range", "tolerance", *INDEX_FIELDS}
)
DTYPES = {
    **dict.fromkeys(("float16", "fp16", "half"), "float16"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float32", "fp32", "float"), "float32"),
}
DEFAULT_RANGE = (-1.0, 1.0)
DEFAULT_SEED = 42
INT32_MAX = 2**31 - 1
CHUNK_ELEMENTS = 2**22
# The field that a refusal by the library is about, by the refusal's first word.
_BLAMED = {"q": "q_shape", "k": "k_shape", "v": "v_shape", "layout": "layout_q"}


@dataclass(frozen=True)
class ListedCase:
    """`params` and the result of `make_inputs` are what `Store.write_case` takes."""

    name: str
    params: dict[str, Any]
    dtype: str
    shapes: dict[str, tuple[int, ...]]  # of the tensors that are drawn at random
    ranges: dict[str, tuple[float, float]]
    given: dict[str, list[Any]]  # the tensors whose values the row lists
    source: dict[str, Any] = field(compare=False)
    place: str = field(compare=False)  # of its name in the list
    notes: list[str] = field(compare=False)

    @property
    def nbytes(self) -> int:
        width = np.dtype(self.dtype).itemsize
        sizes = (
            math.prod(shape) * (width if name in "qkv" else 4)
            for name, shape in self.shapes.items()
        )
        return sum(sizes)

    def make_inputs(self, seed: int = DEFAULT_SEED) -> dict[str, np.ndarray]:
        """Uniform values in the row's ranges, and pages in a random order."""
        random = np.random.default_rng(seed)
        inputs = {
            name: np.array(values, np.float32 if name == "sinks" else np.int32)
            for name, values in self.given.items()
        }
        for name, bounds in self.ranges.items():
            dtype = np.float32 if name == "sinks" else np.dtype(self.dtype)
            inputs[name] = _uniform(random, self.shapes[name], bounds, dtype)
        if "block_table" in self.shapes:
            k, v = inputs["k"], inputs["v"]
            layout = layouts.resolve_kv_layout(
                self.params["layout_kv"], k, v, inputs["q"].shape[-1]
            )
            table = inputs["block_table"] = np.full(self.shapes["block_table"], -1, np.int32)
            starts = np.arange(table.shape[1]) * layouts.page_size(k, layout)
            reached = starts < inputs["seqused_kv"][:, None]
            # Where the cache is smaller than the sequences together, they share pages.
            table[reached] = np.resize(random.permutation(len(k)), reached.sum())
        return inputs


def _uniform(random: Any, shape: tuple[int, ...], bounds: Any, dtype: Any) -> np.ndarray:
    values = np.empty(math.prod(shape), dtype)
    for start in range(0, values.size, CHUNK_ELEMENTS):
        part = values[start : start + CHUNK_ELEMENTS]
        part[:] = random.uniform(*bounds, part.size).astype(np.float32)
    return values.reshape(shape)


def parse_case(row: Record, file_name: str, notes: list[str]) -> ListedCase:
    """Raises BadRow, naming the cell, for whatever `flash_attention` would refuse too."""
    name = _name(row["name"])
    dtype = DTYPES.get(_word(row["dtype"]).lower().removeprefix("torch."))
    if dtype is None:
        raise row["dtype"].error(f"dtype {shorten(row['dtype'].value)} must be float16 or bfloat16")
    layout = _word(row["layout_q"]).upper() or "BSND"
    params: dict[str, Any] = {"layout": layout}
    for key in ("layout_kv", "layout_out"):
        params[key] = _word(row[key]).upper() or layout
    params |= _masks(row, notes)
    if scale := _number(row["softmax_scale"]):  # to Ascend, 0 is 1/sqrt(D) too
        params["scale"] = scale
    params["return_lse"] = _flag(row["return_softmax_lse"])

    shapes = {name: _shape(row[f"{name}_shape"]) for name in "qkv"}
    given: dict[str, list[Any]] = {
        key: values for key in INDEX_FIELDS if (values := _integers(row[key])) is not None
    }
    if (table := row["block_table"].literal()).value is not None:
        given["block_table"] = _table(table, row["block_table_shape"])
    elif row["block_table_shape"].literal().value is not None:
        shapes["block_table"] = _shape(row["block_table_shape"])
    sinks = row["sinks"].literal()
    if isinstance(sinks.value, list | tuple):
        given["sinks"] = [_number(Cell(value, sinks.place)) or 0.0 for value in sinks.value]
    spec = _check(row, params, dtype, shapes, given)

    ranges = _ranges(row["value_range"], dtype)
    if "sinks" not in given and _flag(sinks):
        shapes["sinks"] = (spec.heads_q,)
    else:
        del ranges["sinks"]
    for side in ("q", "kv"):
        if bounds := given.get(f"cu_seqlens_{side}"):
            lengths = given.get(f"seqused_{side}", np.diff(bounds))
            params[f"max_seqlen_{side}"] = int(max([1, *lengths]))
    source = {"kind": "list", "file": file_name, "line": row.line, "uniform": ranges}
    if row["source"].value:
        source["listed_source"] = str(row["source"].value)
    if row["tolerance"].value:
        source["listed_tolerance"] = str(row["tolerance"].value)
    return ListedCase(name, params, dtype, shapes, ranges, given, source, row["name"].place, notes)


def _check(row: Record, params: Any, dtype: str, shapes: Any, given: Any) -> Any:
    tensors: dict[str, Any] = {
        name: jax.ShapeDtypeStruct(shape, np.dtype(dtype if name in "qkv" else np.int32))
        for name, shape in shapes.items()
    }
    tensors |= {
        name: np.array(values, np.int32) for name, values in given.items() if name != "sinks"
    }
    if "sinks" in given:
        tensors["sinks"] = np.array(given["sinks"], np.float32)
    try:
        return check_arguments(**tensors, **params)[0]
    except ValueError as error:
        word = re.split(r"\W", str(error))[0]
        if word == "block_table" and word not in given:
            word = "block_table_shape"
        raise row[_BLAMED.get(word, word)].error(str(error)) from None


def _name(cell: Cell) -> str:
    if not isinstance(cell.value, str | int):
        raise cell.error("every case needs a name")
    try:
        return check_name(str(cell.value).strip())
    except StoreError as error:
        raise cell.error(str(error)) from None


def _word(cell: Cell) -> str:
    return "" if cell.value is None else str(cell.value).strip()


def _masks(row: Record, notes: list[str]) -> dict[str, Any]:
    mode = _integer(row["mask_mode"]) or 0
    if mode not in range(5):
        raise row["mask_mode"].error(f"mask_mode {mode} must be from 0 to 4")
    sides = []
    for key in ("win_left", "win_right"):
        side = _integer(row[key])
        if side in (None, -1) or side >= INT32_MAX:
            side = None
        elif mode != 4:
            notes.append(f"{key} is not used unless mask_mode is 4")
        elif side < 0:
            raise row[key].error(f"{key} {side} must be 0 or more, or -1 for unbounded")
        sides.append(side)
    if mode in (1, 3):
        return {"causal": True}
    if mode == 2:
        return {"window": [0, None]}
    return {"window": sides} if mode == 4 and sides != [None, None] else {}


def _number(cell: Cell) -> float | None:
    if isinstance(cell.value, str) and re.fullmatch(r"-?\d+,\d+([eE][-+]?\d+)?", cell.value):
        cell = Cell(cell.value.replace(",", "."), cell.place)  # a decimal comma
    value = cell.literal().value
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        raise cell.error(f"{shorten(value)} must be a finite number")
    return float(value)


def _integer(cell: Cell) -> Any:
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
    numbers = [_integer(Cell(value, cell.place)) for value in values]
    if any(number is None or abs(number) > INT32_MAX for number in numbers):
        raise cell.error(f"{shorten(values)} must hold only 32-bit integers")
    return numbers


def _shape(cell: Cell) -> tuple[int, ...]:
    sizes = _integers(cell)
    if sizes is None or min(sizes) < 0:
        raise cell.error(f"a shape must be a list of sizes, 0 or more, not {shorten(sizes)}")
    return tuple(sizes)


def _table(cell: Cell, shape: Cell) -> list[Any]:
    try:
        flat = _integers(Cell(np.ravel(cell.value).tolist(), cell.place)) or []
        sizes = np.shape(cell.value) if np.ndim(cell.value) > 1 else _shape(shape)
        return list(np.reshape(flat, sizes).tolist())
    except BadRow:
        raise
    except ValueError:
        raise cell.error("the block table must have one row of equal length a sequence") from None


def _ranges(cell: Cell, dtype: str) -> dict[str, tuple[float, float]]:
    """One pair for all of q, k and v, or a pair for each tensor in the op's order."""
    pairs = cell.literal().value or [None]
    if not isinstance(pairs, list | tuple):
        raise cell.error(f"{shorten(pairs)} must be a list of (low, high) pairs")
    if not isinstance(pairs[0], list | tuple | None):
        pairs = [pairs]
    ranges = {}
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
        ranges[name] = low, high
    return ranges
