import csv
import io
import json
import re
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lab.intake.case_lists import read_case_list
from lab.intake.text import read_text
from npu_runner.store import Store
from tests.lab.workbench import oplab

WINDOWED = {
    **{"name": "窗口", "dtype": "bfloat16", "layout_q": "BNSD", "mask_mode": 4},
    **{"q_shape": [1, 4, 8, 16], "k_shape": [1, 2, 24, 16], "v_shape": [1, 2, 24, 16]},
    **{"win_left": 5, "win_right": -1, "softmax_scale": 0.5, "return_softmax_lse": True},
    "value_range": [[-1, 1], [2, 3], [-5, -4]],
}
PAGED = WINDOWED | {
    **{"name": "paged", "layout_q": "TND", "layout_kv": "PA_BNBD", "mask_mode": 3, "win_left": -1},
    **{"q_shape": [7, 4, 16], "k_shape": [6, 2, 16, 16], "v_shape": [6, 2, 16, 16]},
    **{"cu_seqlens_q": [0, 3, 7], "seqused_kv": [40, 9], "block_table_shape": [2, 3]},
    **{"softmax_scale": None, "return_softmax_lse": False, "sinks": True},
}
KIT_HEADER = ("testcase_name", "api_name", "tensor_view_shapes", "tensor_dtypes", "attributes")


def json_lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(lines, delimiter=","):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, lineterminator="\n").writerows(lines)
    return buffer.getvalue()


def flat(*rows, delimiter=","):
    keys = list(dict.fromkeys(key for row in rows for key in row))
    return table([keys, *([row.get(key) for key in keys] for row in rows)], delimiter)


def kit(*rows, delimiter=","):
    """The form of Huawei's test kit: a tuple entry for each tensor, and a dict of attributes."""
    lines = [(*KIT_HEADER, "input_data_ranges")]
    for row in rows:
        lengths = [
            row.get(f"{x}_{side}") for x in ("cu_seqlens", "seqused") for side in ("q", "kv")
        ]
        shapes = [row.get(f"{name}_shape") for name in ("q", "k", "v", "block_table")]
        shapes += [x and (len(x),) for x in lengths] + [(4,) if row.get("sinks") else None]
        attributes = {
            f"{key}_values" if "seq" in key else key: value
            for key, value in row.items()
            if not re.search("shape|name|dtype|range|sinks", key)
        }
        dtypes = (row["dtype"],) * 3
        lines.append((row["name"], "flash_attn", shapes, dtypes, attributes, row["value_range"]))
    return table(lines, delimiter)


def read(tmp_path, content):
    path = tmp_path / "list.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_case_list(path)


def require_both_cases(recipes):
    windowed, paged = recipes
    assert (windowed.name, paged.name) == ("窗口", "paged")
    layouts = dict.fromkeys(("layout", "layout_kv", "layout_out"), "BNSD")
    assert windowed.params == layouts | {"scale": 0.5, "return_lse": True, "window": [5, None]}
    inputs = windowed.inputs()
    assert (inputs["k"].dtype.name, inputs["k"].shape) == ("bfloat16", (1, 2, 24, 16))
    for name, ends in zip("qkv", WINDOWED["value_range"], strict=True):
        values = inputs[name].astype(np.float32)
        assert [round(values.min()), round(values.max())] == ends
    assert paged.params["causal"] and not paged.params["return_lse"] and "scale" not in paged.params
    inputs = paged.inputs()
    assert inputs["seqused_kv"].tolist() == [40, 9] and inputs["cu_seqlens_q"].tolist() == [0, 3, 7]
    assert (inputs["block_table"].shape, inputs["sinks"].shape) == ((2, 3), (4,))


PLAIN = WINDOWED | {"mask_mode": 0, "win_left": -1, "softmax_scale": None}
FORMS = pytest.mark.parametrize("form", [json_lines, flat, kit])


@FORMS
@pytest.mark.parametrize(
    ("keys", "params"),
    [
        ({"causal": True}, {"causal": True}),
        ({"sparse_mode": 3}, {"causal": True}),
        ({"causal": True, "mask_mode": 4, "win_left": 3}, {"causal": True, "window": [3, None]}),
        ({"scale": 0.3, "softcap": 30}, {"scale": 0.3, "softcap": 30}),
        ({"causal": False, "sparse_mode": 0, "softcap": 0, "is_causal": False}, {}),
        ({"keep_prob": 1.0, "pre_tokens": 2**31 - 1, "dropout_p": 0, "properties": "new"}, {}),
    ],
)
def test_another_frameworks_key_is_used(form, keys, params, tmp_path):
    (plain,), (recipe,) = (read(tmp_path, form(row)) for row in (PLAIN, PLAIN | keys))
    assert recipe.params == plain.params | params


@FORMS
@pytest.mark.parametrize(
    "keys",
    [
        *({"sparse_mode": 2}, {"is_causal": True}, {"next_tokens": 0}, {"sliding_window": 8}),
        *({"scale": 0}, {"sm_scale": 1}, {"keep_prob": 0.9}, {"q_offset": 0}, {"use_alibi": "yes"}),
        *({"causal": False, "mask_mode": 3}, {"scale": 0.3, "softmax_scale": 0.5}),
        {"attn_logit_softcapping": 50},
    ],
    ids=str,
)
def test_a_key_that_would_change_the_result_is_never_just_noted(form, keys, tmp_path):
    with pytest.raises(ValueError, match=f"line .*{next(iter(keys))}"):
        read(tmp_path, form(PLAIN | keys))


def test_a_column_added_to_huaweis_csv_counts_too(tmp_path):
    header, row = kit(PLAIN).splitlines()
    (recipe,) = read(tmp_path, f"{header},causal,tensor_view_offsets\n{row},TRUE,4\n")
    assert recipe.params["causal"]
    with pytest.raises(ValueError, match="keep_prob"):
        read(tmp_path, f"{header},keep_prob\n{row},0.5\n")


SAVED = {
    "clean": lambda text: text,
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "GBK": lambda text: text.encode("gbk"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n  \n"),
    "title": lambda text: f"Smoke cases, 2nd run\n\n{text}",
    "no last newline": str.rstrip,
    "letter case": lambda text: re.sub(
        r"name|dtype\b|bfloat16|BNSD|mask_mode", lambda found: found[0].swapcase(), text
    ),
    "code fence": lambda text: f"```\n{text}```\n",
    "full-width": lambda text: text.replace("BNSD", "ＢＮＳＤ"),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("form", [json_lines, flat, kit])
def test_a_list_reads_alike_however_it_was_saved(form, saved, tmp_path):
    require_both_cases(read(tmp_path, SAVED[saved](form(WINDOWED, PAGED))))


@pytest.mark.parametrize("form", [json_lines, flat, kit])
@pytest.mark.parametrize(
    ("name", "encoding"),
    [(name, "cp1252") for name in ("café_a", "größe", "año – 2")]
    + [(name, "gbk") for name in ("用例", "解码_1")]
    + [(name, encoding) for name in ("Suë Bôbé", "键值") for encoding in ("utf-8", "utf-16-le")],
)
def test_a_name_keeps_its_letters(name, encoding, form, tmp_path):
    assert read(tmp_path, form(PAGED, WINDOWED | {"name": name}).encode(encoding))[1].name == name


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.text(st.characters(categories=("L", "N", "P", "S"))), st.sampled_from(["utf-8", "utf-16"])
)
def test_any_unicode_text_is_read_as_it_is(tmp_path_factory, text, encoding):
    (path := tmp_path_factory.getbasetemp() / "text").write_text(text, encoding)
    assert read_text(path) == unicodedata.normalize("NFC", text)


@pytest.mark.parametrize("delimiter", [";", "\t"])
@pytest.mark.parametrize("form", [flat, kit])
def test_a_spreadsheets_export(form, delimiter, tmp_path):
    text = f"用例{delimiter * 3}\n{form(WINDOWED, PAGED, delimiter=delimiter)}{delimiter * 3}\n"
    text = text.replace(f"{delimiter}0.5{delimiter}", f"{delimiter}0,5{delimiter}")
    require_both_cases(read(tmp_path, text.replace(f"{delimiter}True", f"{delimiter}TRUE")))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"name": "../up"}, r"\(name\): .*has a slash"),
        ({"name": "PAGED"}, r"\(name\): line \d gives the name 'paged' to another case"),
        ({"dtype": "int8"}, r"\(dtype\): .*float16, bfloat16"),
        ({"mask_mode": 9}, r"\(mask_mode\): .*from 0 to 4"),
        ({"win_left": 2.5}, r"\(win_left\): .*whole number"),
        ({"win_left": "1,024"}, r"\(win_left\): .*no separator"),
        ({"win_left": "(1)"}, r"\(win_left\): .*negative"),
        ({"softmax_scale": "inf"}, r"\(softmax_scale\): .*finite"),
        ({"k_shape": [1, 2, 24, 32]}, r"\(k_shape\): "),
        ({"q_shape": [2**20, 4, 2**20, 16]}, r"\(q_shape\): .*too large: .* TiB"),
        ({"seqused_kv": [25]}, r"\(seqused_kv\): .*24"),
        ({"value_range": [[1, -1]]}, r"\(value_range\): .*must rise"),
        ({"seqused_qq": [3]}, r"\(seqused_qq\): .*did you mean 'seqused_q'"),
        ({"dropout_p": 0.1}, r"\(dropout_p\): .*not supported"),
    ],
)
@pytest.mark.parametrize(("form", "line"), [(json_lines, 2), (flat, 3)])
def test_a_bad_row_is_named_with_its_line_and_column(form, line, change, said, tmp_path):
    with pytest.raises(ValueError, match=rf"line {line}, column \d+ {said}"):
        read(tmp_path, form(PAGED, WINDOWED | change))


@pytest.mark.parametrize("form", [json_lines, flat, kit])
def test_a_list_that_ends_within_a_row_is_refused(form, tmp_path):
    text = form(PAGED, WINDOWED)
    for cut in range(2, len(text.splitlines()[-1])):
        if text[:-cut].endswith(","):
            continue  # a whole row may end with an empty cell
        with pytest.raises(ValueError, match=r"line \d, column"):
            read(tmp_path, text[:-cut])


def test_a_cell_is_parsed_and_never_evaluated(tmp_path):
    mark = tmp_path / "ran"
    code = f"open({str(mark)!r}, 'w')"
    with pytest.raises(ValueError, match=r"line 2, column 5 \(attributes\): .*never code"):
        read(tmp_path, table([KIT_HEADER, ("x", "flash_attn", "()", "()", code)]))
    assert not mark.exists()


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is empty"),
        (b"PK\x03\x04\x14\0\6\0\x08\0\0\0!", "a workbook's sheet as CSV"),
        (b"a,b\n1,2\n", "not a case list"),
        (b"name,q_shape\n", "lists no cases"),
    ],
)
def test_other_files_are_told_apart(content, said, tmp_path):
    with pytest.raises(ValueError, match=said):
        read(tmp_path, content)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=8,
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from([*PAGED, "block_table", "seqused_q", "layout_out"]), JSON_VALUES)
def test_any_value_gives_a_case_or_a_named_cell(tmp_path_factory, key, value):
    try:
        (recipe,) = read(tmp_path_factory.getbasetemp(), json.dumps(PAGED | {key: value}))
    except ValueError as error:
        assert "line 1, column" in str(error)
    else:
        assert recipe.tensors["q"].shape[-1] == 16


def test_nothing_is_stored_from_a_bad_list_unless_asked(tmp_path):
    path, store = tmp_path / "list.jsonl", Store(tmp_path / "s")
    path.write_text(json_lines(WINDOWED, PAGED, PAGED | {"name": "bad", "mask_mode": 7}), "utf-8")
    add = ("add", path, "--store", store.root, "--json")
    refused = oplab(*add)
    assert refused.status == 2 and "--skip-bad stores the 2" in refused.err
    assert not store.root.exists()
    assert list(oplab(*add, "--skip-bad", "--only", "pa*").by("case")) == ["paged"]
    assert [row["result"] for row in oplab(*add, "--skip-bad").rows] == ["added", "unchanged"]
    assert "--replace" in oplab(*add, "--skip-bad", "--seed", 1).err
    assert store.read_case("paged").source["seed"] == 42
