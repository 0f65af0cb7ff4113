"""Sampling, and the reference on a GPU."""

import functools

import jax
import numpy as np
import pytest

from lab import cases, expected, reference
from lab.compare.judging import judge
from lab.ops.attention import on_gpu, sizing
from lab.ops.attention.reference import sampling


@pytest.fixture
def everything_is_large(monkeypatch):
    for limit in ("MOST_SCORES", "MOST_SCORES_WITH_GRADIENTS", "SAMPLED_SCORES"):
        monkeypatch.setattr(sizing, limit, 100)


@pytest.fixture
def sampled(everything_is_large, monkeypatch):
    monkeypatch.setattr(sizing, "MOST_ON_GPU", 0)


def exact(recipe, inputs):
    result = reference.attention(**cases.arguments_of(recipe, inputs))
    return {name: x for name, x in result.items() if "." not in name}


@pytest.mark.parametrize("length", [65, 130, 1000, 4096])
def test_every_tile_has_a_sampled_row(length):
    chosen = sampling.choose(length, sampling.tiles(length), seed=length)
    assert (chosen // 64).tolist() == list(range(sampling.tiles(length)))
    assert (chosen[0], chosen[-1]) == (0, length - 1)


def test_no_tile_of_any_head_can_go_unwritten(sampled):
    recipe = cases.attention("x", 1, 4, 2, 1500, 1500, 16, window=(30, 0), grad=True)
    inputs = recipe.inputs()
    wanted, right = expected.compute(recipe, inputs), exact(recipe, inputs)
    assert judge(recipe, inputs, right, wanted).sampled
    for name in ("dq", "dk", "dv"):
        checked = np.isfinite(wanted[f"allowance.{name}"])
        assert checked.mean() < 0.02
        assert np.add.reduceat(checked[0], np.arange(0, 1500, 64)).all()
        np.testing.assert_allclose(wanted[name][checked], right[name][checked], atol=1e-12)
        wrong = right[name].copy()
        wrong[0, 640:704, 1] = 0
        found = judge(recipe, inputs, right | {name: wrong}, wanted)
        assert found.problems[0].startswith(f"{name} is wrong in 1 of")


def test_a_narrow_window_is_sampled_by_the_work_that_it_leaves(sampled, monkeypatch):
    monkeypatch.setattr(sizing, "SAMPLED_SCORES", 2**15)
    recipe = cases.attention("x", 1, 1, 1, 8192, 8192, 16, window=(15, 0))
    assert np.isfinite(expected.compute(recipe, recipe.inputs())["allowance.out"]).sum() >= 2048


def assert_same(got, wanted):
    assert got.keys() == wanted.keys()
    for name in wanted:
        slack = 1e-3 if name.startswith("allowance") else 1e-9
        np.testing.assert_allclose(got[name], wanted[name], slack, 1e-11, err_msg=name)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "sinks": True, "softcap": 20.0, "grad": True},
        {"window": (70, 5), "dense_mask": 0.7, "alibi_slopes": True, "dropout_rate": 0.1},
        {"indices": 20, "rope_dim": 8, "causal": True, "sinks": True, "lse_grad": True},
    ],
    ids=["gradients", "terms", "lists"],
)
def test_the_compiled_reference_is_the_reference(options, monkeypatch):
    for name, value in (("LEAST_SCORES", 1), ("BLOCK_ROWS", 64)):
        monkeypatch.setattr(on_gpu, name, value)
    recipe = cases.attention("x", 1, 2, 1, 150, 333, 32, **options)
    arguments = cases.arguments_of(recipe, recipe.inputs())
    solver = functools.partial(on_gpu.solve, gpu=jax.devices()[0])
    function = recipe.record.reference
    assert_same(function(**arguments, solver=solver), function(**arguments))


@pytest.mark.gpu
def test_a_gpu_checks_every_row_of_a_large_case(everything_is_large):
    recipe = cases.attention("x", 1, 2, 1, 3000, 5000, 128, causal=True, grad=True, sharp=True)
    inputs = recipe.inputs()
    on_host = sizing.surveyed(reference.attention)(**cases.arguments_of(recipe, inputs))
    assert_same(expected.compute(recipe, inputs), on_host | {"on_gpu": [True]})
