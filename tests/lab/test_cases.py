import errno
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lab import cases, expected
from npu_runner.core import tensors
from npu_runner.ops.attention.call import AttentionCall
from tests.lab.workbench import oplab, put_run, small, store_of

LAYOUTS = [(q, kv) for q in ("BSND", "BNSD") for kv in ("BSND", "BNSD")] + [("TND", "TND")]
LAYOUTS += [
    (q, kv) for q in ("BSND", "TND") for kv in ("PA_ND", "PA_BNBD", "PA_NZ", "pa_nz_tokens")
]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    layouts=st.sampled_from(LAYOUTS),
    lengths=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 40)), min_size=1, max_size=3),
    causal=st.booleans(),
    left=st.none() | st.integers(0, 20),
)
def test_sizes_mean_the_same_in_every_layout(layouts, lengths, causal, left):
    q_len, kv_len = map(list, zip(*lengths, strict=True))
    recipe = cases.attention(
        *("case", None, 4, 2, q_len, kv_len, 32),
        head_dim_v=16,
        layout=layouts[0],
        layout_kv=layouts[1],
        block_size=16,
        causal=causal,
        window=(left, None),
        values=[cases.Uniform(0, 0), cases.Normal(), cases.Normal()],
    )
    inputs = recipe.inputs()
    shape = AttentionCall(cases.keywords(recipe, inputs))
    assert (shape.queries.lengths.tolist(), shape.keys.lengths.tolist()) == (q_len, kv_len)
    pairs = sum(
        (not causal or j <= i + m - n) and (left is None or j >= i + m - n - left)
        for n, m in lengths
        for i in range(n)
        for j in range(m)
    )
    assert shape.visible_counts()[0] == pairs
    # With q = 0, exp(LSE) counts a row's keys.
    assert np.exp(expected.compute(recipe, inputs)["lse"]).sum() == pytest.approx(4 * pairs)


def test_pages_are_distinct_and_shuffled():
    recipe = cases.attention("c", 2, 1, 1, 1, [160, 33], 16, layout_kv="PA_BNBD", block_size=16)
    table = recipe.tensors["block_table"]
    used = [*table[0], *table[1, :3]]
    assert len(set(used)) == 13 and used != sorted(used)


def test_a_seed_fixes_the_values_and_options_do_not_move_them():
    plain, richer = small().inputs(), small(grad=True, sinks=True).inputs()
    assert all((plain[name] == richer[name]).all() for name in "qkv")
    assert (plain["q"] != small(seed=1).inputs()["q"]).any() and (plain["k"] != plain["v"]).any()


def test_given_tensors_are_stored_under_the_librarys_types(tmp_path):
    given = small().inputs() | {"sinks": np.zeros(2), "mask": None}
    params = {"seqused_kv": [7], "q_offset": np.int64(0), "window": (3, None), "layout": "bsnd"}
    case = cases.from_tensors("c", "attention", given, params).write(store_of(tmp_path))
    assert case.params == {"q_offset": 0, "window": [3, None], "layout": "BSND"}
    assert [case.tensors[name]["dtype"] for name in ("sinks", "seqused_kv")] == ["float32", "int32"]


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda: small("../out"), "slash"),
        (lambda: small(casual=True), "'casual' is not a parameter"),
        (lambda: small(seqused_kv=[41]), "seqused_kv"),
        (lambda: small(layout_kv="PA_ND", grad=True), "no gradients"),
        (lambda: small(values=cases.Uniform(0, 1e6)), "65504"),
        (lambda: small(seed=-1), "seed=-1"),
        (lambda: cases.attention("c", 3, 1, 1, [1, 2], 8, 16), "3 sequences"),
        (lambda: cases.attention("c", 10**12, 64, 8, 10**6, 10**6, 128), "PiB of memory"),
        (lambda: cases.router("c", 10**12, 256, 8), "too large"),
        (lambda: cases.router("c", 4, 8, 9), "k=9"),
        (lambda: cases.from_tensors("c", "attention", {"q": np.zeros(1)}), "k is missing"),
        (
            lambda: cases.from_tensors("c", "attention", small().inputs() | {"dout": np.zeros(3)}),
            "dout is",
        ),
    ],
)
def test_a_bad_case_is_refused_with_its_cause(build, said):
    with pytest.raises(ValueError, match=said):
        build()


def test_a_case_too_large_for_the_disk_is_refused_before_it_is_drawn(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=2**20))
    finished = oplab("attention", "--store", tmp_path / "s")
    assert finished.status == 2 and "16 MB of disk" in finished.err
    assert not (tmp_path / "s").exists()


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    store = store_of(tmp_path, small("test"))
    put_run(store, "test", "good")

    def fill_up(file, arrays):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tensors, "write", fill_up)
    finished = oplab("attention", "--S1", 4, "--S2", 4, "--store", tmp_path)
    assert finished.status == 2 and "disk is full" in finished.err
    assert oplab("compare", tmp_path).status == 0 and not list(tmp_path.rglob("*.tmp"))
