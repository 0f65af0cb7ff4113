import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments.faults import catalogue
from lab import cases, reference
from lab.commands import shrink as command
from lab.ops.attention import shrinkers
from npu_runner.ops.attention.call import AttentionCall
from tests.lab.workbench import KERNELS, kernel, oplab, put_run, small, store_of

FAULTS = {fault.bug: fault for fault in catalogue.FAULTS}


def shrunk(store, name, *flags):
    finished = oplab("shrink", store.case_dir(name), "--json", *flags)
    assert finished.status == 1, finished.err
    return store.read_case(finished.rows[1]["case"]), finished.rows[1]


def shape(case, name):
    return case.tensors[name]["shape"]


@pytest.mark.parametrize(
    ("bug", "size", "options", "kept", "most"),
    [
        ("top_left", "ragged", {"causal": True, "sinks": True, "softcap": 9.0}, {"causal"}, 64),
        ("no_table", "paged-bnbd", {"causal": True}, {"block_table", "seqused_kv"}, 16),
        ("tiled_heads", "bnsd", {"dense_mask": 0.8}, set(), 128),
        ("biased_weights", "r128", {}, {"bias"}, 16),
    ],
)
def test_the_small_case_fails_for_the_same_cause(bug, size, options, kept, most, tmp_path):
    store = store_of(tmp_path, catalogue.recipe(size, "big", **options))
    before = store.read_case("big")
    case, row = shrunk(store, "big", "--backend", FAULTS[bug].backend)
    assert (
        row["finished"] and np.prod(shape(case, "q" if "q" in case.tensors else "logits")) <= most
    )
    features = {"causal", "sinks", "softcap", "mask", "block_table", "seqused_kv", "bias"}
    assert features & {*case.tensors, *filter(case.params.get, case.params)} == kept
    assert oplab("explain", tmp_path / case.name, "--json").rows[0]["cause"] == FAULTS[bug].causes
    assert store.read_case("big") == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["big", "big-shrunk"]


def test_a_crash_is_shrunk_to_its_threshold(tmp_path):
    file = shutil.copy(KERNELS / "with_numpy.py", tmp_path)
    put_run(store_of(tmp_path / "s", small(seed=1)), "small", "xla")  # stale from the next line on
    store = store_of(tmp_path / "s", small())
    assert oplab("run", store.root, "--backends", f"{file}:raises_on_long_keys").status == 1
    case, row = shrunk(store, "small", "--backend", f"{file}:raises_on_long_keys")
    assert (shape(case, "q"), shape(case, "k")) == ([1, 1, 1, 16], [1, 18, 1, 16])
    assert "18 keys do not fit" in row["reason"]


def test_ctrl_c_keeps_the_best_so_far_and_no_case_is_replaced(tmp_path, monkeypatch):
    def interrupted(*arguments):
        yield next(whole_search(*arguments))
        raise KeyboardInterrupt

    whole_search = command.shrink
    monkeypatch.setattr(command, "shrink", interrupted)
    store = store_of(tmp_path, small(), small("small-shrunk"))
    case, row = shrunk(store, "small", "--backend", kernel("one_row_off"))
    assert (case.name, shape(case, "q"), row["finished"]) == (
        "small-shrunk-2",
        [1, 24, 1, 16],
        False,
    )


def test_what_cannot_be_shrunk_is_told_so(tmp_path):
    store = store_of(tmp_path, small(), small("other"))
    path = tmp_path / "small"
    assert "holds 2 cases" in oplab("shrink", tmp_path).err
    assert "has no runs" in oplab("shrink", path).err
    put_run(store, "small", "good")
    assert oplab("shrink", path).status == 0
    assert oplab("shrink", path, "--backend", kernel("right")).status == 0
    put_run(store, "small", "dump", {"out": small().inputs()["q"]}, details={"imported": "x.npz"})
    assert "computed elsewhere" in oplab("shrink", path).err
    assert store.case_names() == ["other", "small"]


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 999).filter(lambda seed: seed % 5 != 4))
def test_cuts_of_sequences_heads_and_pages_keep_the_result_of_what_is_left(seed):
    recipe = catalogue.random_case(seed)
    call = AttentionCall({}).but(**recipe.params, **recipe.inputs())
    b, kv_head = call.batch - 1, call.kv_heads - 1
    wanted = call.rows("out", reference.attention(**call.arguments)["out"], b, call.heads - 1)
    less = shrinkers.keep_heads(shrinkers.keep_sequences(call, [b]), [kv_head], [call.group - 1])
    for each in (less, *shrinkers.fewer_pages(less)):
        cases.from_tensors("valid", "attention", each.arguments)
        got = each.rows("out", reference.attention(**each.arguments)["out"], 0, 0)
        np.testing.assert_allclose(got, wanted, atol=1e-12)
