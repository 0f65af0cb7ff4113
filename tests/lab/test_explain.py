import re
import shlex

import numpy as np
import pytest

from lab import cases, check_attention, expected, reference
from lab.cases import arguments_of
from lab.explain import explain_outputs
from lab.ops.attention import faults
from lab.ops.attention.faults.fault import Fault
from lab.verdicts.findings import ranges
from tests.lab.workbench import honest_outputs, kernel, oplab, put_run, small, store_of


def computed_with(recipe, **changes):
    """The explanation of a backend that took `changes` for the case's own arguments."""
    inputs = recipe.inputs()
    result = reference.attention(**arguments_of(recipe, inputs) | changes)
    return explain_outputs(recipe, inputs, rounded(result))


def rounded(result):
    return {
        name: x.astype(np.float32 if name == "lse" else np.float16)
        for name, x in result.items()
        if "." not in name
    }


def spoiled(recipe, spoil):
    inputs = recipe.inputs()
    outputs = rounded(expected.compute(recipe, inputs, sample_rows=0))
    spoil(outputs)
    return explain_outputs(recipe, inputs, outputs)


def names(causes):
    return [cause.name for cause in causes]


def test_the_command_gives_the_cause_the_evidence_and_the_argument_to_change(tmp_path):
    store = store_of(tmp_path, small(causal=True), small("other", causal=True, q_offset=0))
    put_run(store, "small", "good")
    put_run(store, "small", "bad", honest_outputs(store, "other"))
    finished = oplab("explain", tmp_path / "small")
    assert finished.status == 1 and "small, good: agrees" in finished.out
    for line in ("Cause .*top-left", "Fix .*bottom-right", "Evidence .*all 48 checked rows of out"):
        assert re.search(line, finished.out)
    rows = oplab("explain", tmp_path / "small", "--json").by("backend")
    assert (rows["bad"]["result"], rows["bad"]["cause"]) == ("explained", "top-left-causal")
    assert oplab("explain", tmp_path / "small", "--backend", "good").status == 0
    assert oplab("explain", tmp_path / "other").status == 1


def test_a_stale_run_is_not_explained(tmp_path):
    put_run(store_of(tmp_path, small()), "small", "old")
    store_of(tmp_path, small(seed=1))
    (row,) = oplab("explain", tmp_path, "--json").rows
    assert row["result"] == "no outputs" and "inputs changed" in row["problems"][0]


def test_a_named_function_is_run_first_and_the_next_command_is_quoted(tmp_path):
    name = "a b; $(x) 'c'"
    store_of(tmp_path, small(name))
    finished = oplab("explain", tmp_path / name, "--backend", kernel("one_row_off"))
    assert "nothing fits" in finished.out and "Cause" not in finished.out
    command = shlex.split(finished.out.partition("Next")[2])
    assert command == ["oplab", "shrink", str(tmp_path / name), "--backend", kernel("one_row_off")]


def test_mistakes_that_give_the_same_output_are_all_reported():
    found = computed_with(small(causal=True, q_offset=15), q_offset=None)
    assert names(found.causes) == ["q-offset-ignored"]
    assert names(found.alternatives) == ["causal-off-by-one"]


def test_a_mistake_explains_the_gradients_too():
    found = computed_with(small(grad=True), scale=1.0)
    assert (found.result, len(found.evidence)) == ("explained", 5)
    assert "pass scale=0.25" in found.causes[0].fix


def test_a_gradient_averaged_over_its_group():
    found = spoiled(small(grad=True), lambda outputs: outputs.update(dk=outputs["dk"] / 2))
    assert found.result == "explained" and "mean over a group" in found.causes[0].what


def test_what_a_cause_leaves_unexplained_is_said():
    def spoil(outputs):
        outputs["lse"] /= np.log(2)
        outputs["dv"][0, 3] += 1

    found = spoiled(small(grad=True), spoil)
    assert (found.result, found.unexplained) == ("partly explained", ["dv"])
    assert names(found.causes) == ["lse-base-2"]


@pytest.mark.parametrize("offset", [8e-4, -1e-3, 3e-3])
def test_a_small_offset_in_the_lse_is_not_put_down_to_rounding(offset):
    found = spoiled(small(), lambda outputs: outputs.update(lse=outputs["lse"] + offset))
    assert found.result == "nothing fits"


def test_a_scale_near_a_usual_one_is_fitted_from_the_lse():
    found = computed_with(small(values=cases.Uniform(0, 0.5)), scale=0.36)
    assert found.result == "explained" and "the scale is 0.36 (fitted" in found.causes[0].what


def test_a_sampled_case_is_explained(monkeypatch):
    monkeypatch.setattr("lab.ops.attention.sizing.MOST_SCORES", 100)
    monkeypatch.setattr("lab.ops.attention.sizing.SAMPLED_SCORES", 100)
    found = computed_with(small(window=(9, 0)), window=(8, 0))
    assert names(found.causes) == ["window-off-by-one"] and "all 32 checked" in found.evidence[0]


@pytest.mark.parametrize(
    ("where", "said"),
    [
        (np.s_[1, 5:9, 2], "4 of 560 rows, in sequence 1 of 2; head 2 of 4; rows 5-8 of 70"),
        (np.s_[:, 64:], "only in the last, partial tile of 64 rows"),
        (np.s_[:, 15::16], "only in the last row of each tile of 16"),
        (np.s_[..., 16:], "only in columns 16-31 of 32"),
    ],
)
def test_it_says_where_the_errors_lie(where, said):
    def spoil(outputs):
        outputs["out"][where] += 0.5

    found = spoiled(cases.attention("x", 2, 4, 2, 70, 20, 32), spoil)
    assert found.result == "nothing fits" and any(said in line for line in found.where)
    assert "no error in lse" in found.where


def test_another_tie_order_is_named_though_only_our_own_kernels_fail_by_it(tmp_path):
    logits = np.array([[1, 0, 1, 0, 1, 0, 0, 0]], np.float32)
    store = store_of(tmp_path, cases.from_tensors("ties", "router", {"logits": logits}, {"k": 2}))
    outputs = honest_outputs(store, "ties") | {"indices": np.array([[4, 2]], np.int32)}
    for backend in ("xla", "mine"):
        put_run(store, "ties", backend, outputs)
    rows = oplab("explain", tmp_path, "--json").by("backend")
    assert (rows["xla"]["result"], rows["xla"]["cause"]) == ("explained", "tie-order")
    assert "to the higher index" in rows["xla"]["causes"][0]["what"]
    assert (rows["mine"]["result"], rows["mine"]["causes"]) == ("agrees", [])
    assert any("to the higher index" in note for note in rows["mine"]["notes"])


def test_a_new_fault_is_a_few_lines_and_serves_a_pass_too(monkeypatch):
    def negated_scale(call):
        what, fix = "the scores are negated", "drop the minus sign"
        yield Fault("negated", what, fix, {"scale": -call.scale}, blind_to="sign", least_keys=2)

    monkeypatch.setattr(faults, "FAMILIES", (negated_scale, *faults.FAMILIES))
    recipe = small()
    assert names(computed_with(recipe, scale=-0.25).causes) == ["negated"]
    inputs = recipe.inputs()
    for factor in (1, 0):
        inputs["q"] *= factor
        blind_to = check_attention(reference.attention(**inputs)["out"], **inputs).blind_to
        assert ("sign" in blind_to) == (not factor)


def test_ranges_are_cut_short():
    assert ranges(np.array([7, 0, 1, 2, 2])) == "0-2, 7"
    assert ranges(np.arange(0, 40, 2)) == "0, 2, 4, 6, ..., 38"
