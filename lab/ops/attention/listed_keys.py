"""The keys of a case list's row: Ascend's argument names, or the columns of Huawei's test kit."""

import contextlib
import difflib
import re
from collections.abc import Iterable

from lab.records import BadRow, Cell, Record, canonical_key, shorten

INDEX_FIELDS = ("cu_seqlens_q", "cu_seqlens_kv", "seqused_q", "seqused_kv")
FIELDS = frozenset(
    {"name", "source", "dtype", "layout_q", "layout_kv", "layout_out", "q_shape", "k_shape"}
    | {"v_shape", "mask_mode", "win_left", "win_right", "softmax_scale", "return_softmax_lse"}
    | {"sinks", "block_table", "block_table_shape", "value_range", "tolerance", *INDEX_FIELDS}
    | {"causal", "sparse_mode", "scale", "softcap"}
)
# The order of the tensors in a row of Huawei's CSV.
KIT_TENSORS = ("q", "k", "v", "block_table", *INDEX_FIELDS, "sinks", "attn_mask", "metadata")
# These follow from the shapes and lengths, or steer only the vendor's own harness.
KIT_DERIVED = frozenset(
    {"batch_size", "max_seqlen_q", "max_seqlen_kv", "block_size", "head_dim", "head_dim_v"}
    | {"num_heads_q", "num_heads_kv", "deterministic", "is_grad_enabled"}
)
INT32_MAX = 2**31 - 1
_UNBOUNDED = (-1, INT32_MAX, 2**63 - 1, [-1, -1], (-1, -1), [None, None], (None, None))
# Keys that change a result, as some framework spells them (here without underscores) -> the values
# at which they do not. The first pattern that matches counts.
_MEANINGFUL = {
    "keepprob|temperature": (1,),
    "window|^win(left|right)|(pre|next)toc?kens": _UNBOUNDED,
    "offset|scal(e|ing)": (),
    "mask|causal|sparse|prefix|segment|layout|actualseq|seqused|cuseqlen|sink|bias|alibi|^pse"
    "|softcap|logits?cap|^rope|rope$|rotary|quant(?!ity)|dropout|^grad$|backward": (0, [], ()),
}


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
    value = cell.value
    with contextlib.suppress(BadRow):  # plain text stays as it is
        value = cell.literal().value
    words = key.replace("_", "")
    harmless = next((x for pattern, x in _MEANINGFUL.items() if re.search(pattern, words)), None)
    if value is None or value in ((0,) if harmless is None else harmless):
        return
    if close := difflib.get_close_matches(key, sorted(missing), 1, 0.85):
        raise cell.error(f"unknown key {key!r}; did you mean {close[0]!r}?")
    if harmless is not None:
        raise cell.error(
            f"{key}={shorten(value)} is not supported in a list, and would change the result; "
            "remove it, use a key of docs/check/add.md, or add the case as tensors"
        )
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

    for key, cell in row.cells.items():
        if key in FIELDS:
            cells.setdefault(key, cell)
        elif not key.startswith(("tensor_", "input_", "output_")):  # those steer its harness
            _pass_over(key, cell, (), [])

    attributes = row["attributes"].literal()
    if not isinstance(attributes.value, dict):
        raise attributes.error(f"{shorten(attributes.value)} must be a dict")
    given = {
        canonical_key(key).removesuffix("_values"): Cell(value, f"{attributes.place}, key {key!r}")
        for key, value in attributes.value.items()
    }
    for key, cell in given.items():
        if key in FIELDS:
            if row[key].value not in (None, str(cell.value)):
                raise cell.error(f"{key} has another value in a column of its own; keep one")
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
