import ast
from pathlib import Path

import pytest

from experiments.faults import attention_kernel, catalogue, coverage, planted, router_kernel
from lab import cases, expected
from lab.compare.judging import judge
from lab.explain import explain_outputs
from npu_runner.ops.router import ROUTER
from npu_runner.store import Store

KERNELS = {"attention": attention_kernel, "router": router_kernel}


def outputs_of(recipe, inputs, bug=""):
    function = attention_kernel.attention if recipe.op == "attention" else router_kernel.route
    results = function(**cases.keywords(recipe, inputs), bug=bug)
    return results if isinstance(results, dict) else dict(zip(ROUTER.results, results, strict=True))


@pytest.mark.parametrize(
    "shapes", [slice(2), pytest.param(slice(2, None), marks=pytest.mark.slow)], ids=["two", "rest"]
)
@pytest.mark.parametrize("fault", catalogue.FAULTS, ids=lambda fault: fault.bug)
def test_a_planted_fault_is_caught_and_rightly_named(fault, shapes):
    assert fault.recipes()[shapes]
    for recipe in fault.recipes()[shapes]:
        inputs = recipe.inputs()
        found = explain_outputs(recipe, inputs, outputs_of(recipe, inputs, fault.bug))
        assert fault.is_named_by(found), (recipe.name, found.lines())


def test_no_false_alarm_on_random_right_cases():
    for recipe in map(catalogue.random_case, range(planted.RANDOM_CASES)):
        inputs = recipe.inputs()
        wanted = expected.compute(recipe, inputs)
        verdict = judge(recipe, inputs, outputs_of(recipe, inputs), wanted, "exact")
        assert verdict.passed, (recipe.name, verdict.problems)


def test_pytorchs_own_is_causal_is_diagnosed(tmp_path, runner_python):
    row = planted.diagnosed(Store(tmp_path), catalogue.TORCH_IS_CAUSAL)
    assert row["rightly named"] == row["shapes"] == 4 and "torch" in row["versions"]


@pytest.mark.parametrize("op", KERNELS)
def test_every_bug_is_listed_and_shares_no_code_with_the_lab(op):
    assert {fault.bug for fault in catalogue.FAULTS if fault.op == op} == set(KERNELS[op].BUGS)
    nodes = list(ast.walk(ast.parse(Path(KERNELS[op].__file__).read_text())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {node.names[0].name for node in nodes if isinstance(node, ast.Import)}
    assert imported == {"functools", "numpy", "typing"}


def test_on_random_shapes_no_fault_is_missed_and_no_honest_kernel_accused():
    # These seeds hide a fault behind a rare coincidence of shape and values.
    rare = [1000, 1013, 1054, 2052, 2057, 3018, 3064, 3076, 5250, 6287, 6381]
    found = coverage.tally([*range(4, 8), *rare])
    assert not [key for key in found.faults if key[2] == "missed"]
    wrong = {
        key for key, seeds in found.faults.items() if seeds and key[0] not in coverage.IMPRECISE
    }
    assert {outcome for _, values, outcome in wrong if values == "sharp"} == {"caught"}
    assert {outcome for _, _, outcome in wrong} == {"caught", "blind"}
    assert len(found.honest) > 8 and not found.sharp_but_blind
    assert all(verdict.passed for verdicts in found.honest.values() for verdict in verdicts)
