"""The keys of a case list's row: Ascend's argument names, or the columns of Huawei's test kit."""

import difflib
from collections.abc import Iterable

from lab.intake.records import Cell, Record, canonical_key, shorten

INDEX_FIELDS = ("cu_seqlens_q", "cu_seqlens_kv", "seqused_q", "seqused_kv")
FIELDS = frozenset(
    {"name", "source", "dtype", "layout_q", "layout_kv", "layout_out", "q_shape", "k_shape"}
    | {"v_shape", "mask_mode", "win_left", "win_right", "softmax_scale", "return_softmax_lse"}
    | {"sinks", "block_table", "block_table_shape", "value_range", "tolerance", *INDEX_FIELDS}
)
# The order of the tensors in a row of Huawei's CSV.
KIT_TENSORS = ("q", "k", "v", "block_table", *INDEX_FIELDS, "sinks", "attn_mask", "metadata")
# These follow from the shapes and lengths, or steer only the vendor's own harness.
KIT_DERIVED = frozenset(
    {"batch_size", "max_seqlen_q", "max_seqlen_kv", "block_size", "head_dim", "head_dim_v"}
    | {"num_heads_q", "num_heads_kv", "deterministic", "is_grad_enabled"}
)


def in_ascend_keys(row: Record, notes: list[str]) -> Record:
    """`row` under the keys of `FIELDS`. A key that is not used is noted, or refused."""
    if row.cells.keys() & {"tensor_view_shapes", "testcase_name"}:
        return _from_kit(row, notes)
    for key, cell in row.cells.items():
        if key and key not in FIELDS:
            _pass_over(key, cell, FIELDS - row.cells.keys(), notes)
    return row


def _pass_over(key: str, cell: Cell, missing: Iterable[str], notes: list[str]) -> None:
    """An unknown key is only noted, unless passing over it would change the case."""
    if cell.value in (None, 0, ""):
        return
    if close := difflib.get_close_matches(key, sorted(missing), 1, 0.85):
        raise cell.error(f"unknown key {key!r}; did you mean {close[0]!r}?")
    if key.startswith("dropout"):
        raise cell.error(f"{key}={shorten(cell.value)} is not supported; set it to 0")
    notes.append(f"{key} is not used")


def _from_kit(row: Record, notes: list[str]) -> Record:
    """A row of Huawei's CSV under the keys of the JSON Lines form."""
    api = row["api_name"]
    if api.value and not _is_forward_attention(str(api.value)):
        raise api.error(f"{shorten(api.value)} is not flash_attn, the only op that a list can hold")
    for key in ("tensor_view_shapes", "tensor_dtypes", "attributes"):
        if row[key].value is None:
            raise row[key].error("this cell is empty or missing")
    shapes, dtypes = _per_tensor(row["tensor_view_shapes"]), _per_tensor(row["tensor_dtypes"])
    if len({str(dtypes[name].value).lower() for name in "qkv"} - {"none"}) > 1:
        raise row["tensor_dtypes"].error("q, k and v must have the same dtype")
    cells = {f"{name}_shape": shapes[name] for name in ("q", "k", "v", "block_table")}
    cells |= {"name": row["testcase_name"], "dtype": dtypes["q"]}
    cells["sinks"] = Cell(shapes["sinks"].value is not None, shapes["sinks"].place)
    cells["value_range"] = row["input_data_ranges"]
    cells["tolerance"] = row["precision_tolerances"]

    attributes = row["attributes"].literal()
    if not isinstance(attributes.value, dict):
        raise attributes.error(f"{shorten(attributes.value)} must be a dict")
    given = {
        canonical_key(key).removesuffix("_values"): Cell(value, f"{attributes.place}, key {key!r}")
        for key, value in attributes.value.items()
    }
    for key, cell in given.items():
        if key in FIELDS:
            cells[key] = cell
        elif key not in KIT_DERIVED:
            _pass_over(key, cell, FIELDS - given.keys() - cells.keys(), notes)
    for name in INDEX_FIELDS:
        if shapes[name].value is not None and name not in given:
            raise attributes.error(f"the shapes list {name}, but '{name}_values' is missing")
    return Record(row.line, cells)


def _is_forward_attention(api_name: str) -> bool:
    name = api_name.lower().replace("_", "")
    return "flashatt" in name and not any(word in name for word in ("grad", "metadata", "quant"))


def _per_tensor(cell: Cell) -> dict[str, Cell]:
    values = cell.literal().value
    if not isinstance(values, tuple | list):
        raise cell.error(f"{shorten(values)} must be a tuple with an entry for each tensor")
    padded = [*values, *[None] * len(KIT_TENSORS)]
    return {name: Cell(value, cell.place) for name, value in zip(KIT_TENSORS, padded, strict=False)}
