"""The delta rule's reference, allowance and faults, against chunked kernels with planted bugs."""

import functools

import numpy as np
import pytest

from lab import cases, shrink
from lab.ops import OPS, recipe
from npu_runner.store import Store
from tests.lab import delta_kernels
from tests.lab.workbench import oplab

OP = OPS["gated_delta_rule"]
SQUARE = {"B": 2, "S": 40, "Dk": 16, "Dv": 16}
PADDED = SQUARE | {"seqused_q": np.array([25, 33])}
RAGGED = SQUARE | {"layout": "TND", "kda": True}
POOLED = SQUARE | {"B": 3, "S": 3, "state_indices": np.array([4, -1, 0])}


def made(name="case", **changes):
    return recipe.drawn(OP, name, **{**OP.samples["default"], **changes})


def judged(case, inputs=None, kernel=delta_kernels.outputs, **switches):
    """The arguments of `verdict` and `explain`."""
    given = cases.arguments_of(case, inputs or case.inputs())
    return kernel(**given, **switches), OP.call(given)


def names(explanation):
    assert explanation.result == "explained", explanation.lines()
    return " ".join(sorted(cause.name for cause in explanation.causes))


def test_a_key_that_is_written_twice_recalls_its_second_value():
    k, v = np.ones((1, 2, 1, 1)), np.array([3.0, 5.0]).reshape(1, 2, 1, 1)
    g, beta = np.log(np.full((1, 2, 1), 0.5)), np.array([0.5, 1.0]).reshape(1, 2, 1)
    results = OP.reference(q=2 * k, k=k, v=v, g=g, beta=beta, initial_state=np.full((1,) * 4, 8.0))
    assert results["out"].ravel().tolist() == [7, 10] and results["state"].item() == 5


@pytest.mark.parametrize("changes", [POOLED | {"layout": "BNSD"}, RAGGED | {"S": 70}])
def test_the_gradients_are_the_slopes_of_the_results(changes):
    case, rng = made(**changes, grad=True), np.random.default_rng(0)
    given = cases.arguments_of(case, case.inputs())
    gradients, plain = OP.reference(**given), given | {"dout": None, "dstate": None}
    for name in OP.signature.differentiable:
        step = 1e-6 * rng.standard_normal(given[name].shape)
        up, down = (OP.reference(**plain | {name: given[name] + x}) for x in (step, -step))
        change = sum(((up[x] - down[x]) * given[f"d{x}"]).sum() for x in ("out", "state"))
        assert change / 2 == pytest.approx((gradients[f"d{name}"] * step).sum(), rel=1e-6)


def alike(x, rng):
    x["k"][:] = x["k"][:, :1] + x["k"] / 3


def steep(x, rng):
    x["g"][rng.random(x["g"].shape) < 0.1] = -30


def outliers(x, rng):
    for large in (x["v"][..., 3], x["v"][:, 50], x["k"][..., 5], x["dout"][..., 7]):
        large *= 32


@pytest.mark.parametrize(
    ("dtype", "kda"),
    [
        ("bfloat16", False),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in (("bfloat16", True), ("float16", False), ("float32", False))
        ),
    ],
)
def test_an_honest_chunked_kernel_passes(dtype, kda):
    case = made(B=1, S=100, Nk=1, Nv=2, Dk=32, Dv=32, dtype=dtype, kda=kda, grad=True)
    for edit in (None, alike, steep, outliers, lambda x, _: x["g"].fill(0)):
        inputs = case.inputs()
        if edit:
            edit(inputs, np.random.default_rng(0))
        verdict = OP.verdict(*judged(case, inputs))
        assert verdict.passed and not verdict.unjudged, (edit, verdict.problems)
        assert len(verdict.ratios) == 8 and (edit or max(verdict.ratios.values()) > 0.1)


@pytest.mark.parametrize(
    ("changes", "bug", "cause"),
    [
        (PADDED, "no carry", "state-lost"),
        (RAGGED | {"initial_state": None}, "no reset", "state-leaks"),
        (PADDED, "decay after update", "decay-after-update"),
        (PADDED, "value-major", "state-transposed"),
        (PADDED, "tiled", "heads-mispaired"),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in (
                (PADDED, "padding in state", "padding-used"),
                (POOLED, "slot b", "state-indices-ignored"),
                (RAGGED, "decay after output", "decay-after-update"),
                (PADDED, "stale recall", "decay-after-update"),
                (PADDED | {"initial_state": None}, "value-major", "state-transposed"),
                (PADDED, "tiled and unscaled", "heads-mispaired wrong-scale"),
                (PADDED, "no lengths", "padding-used"),
                (PADDED, "dirty padding", "padding-unwritten"),
                (PADDED, "from zeros", "initial-state-ignored"),
                (RAGGED, "exp2", "wrong-decay"),
                (PADDED | {"grad": True}, "no carried gradient", "state-gradient-lost"),
            )
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_planted_bug_is_caught_and_named(changes, bug, cause):
    run = judged(made(**changes), bug=bug, chunk=16)
    assert not OP.verdict(*run).passed and names(OP.explain(*run)) == cause


def test_a_pass_names_the_faults_that_its_inputs_hide():
    case = made(Dk=32, Dv=32, S=70)
    assert OP.verdict(*judged(case, kernel=OP.reference)).blind_to == []
    inputs = case.inputs() | {"g": np.full((2, 70, 4), -30, np.float32)}
    blind = OP.verdict(*judged(case, inputs, OP.reference)).blind_to
    assert {"a state lost between chunks", "a state that leaks across sequences"} <= set(blind)


def test_a_ragged_case_shrinks_to_two_tokens_that_leak():
    def attempt(case):
        run = judged(case, kernel=functools.partial(OP.reference, leaks=True))
        return None if OP.verdict(*run).passed else shrink.Failure("", OP.explain(*run))

    whole = made(**RAGGED | {"B": 3, "S": 6, "initial_state": None})
    whole = cases.from_tensors("case", OP.name, whole.inputs(), whole.params)
    state = shrink.Shrunk(whole, attempt(whole))
    list(shrink.shrink(state, attempt, 60))
    assert names(state.failure.explanation) == "state-leaks"
    assert state.recipe.tensors["cu_seqlens_q"].tolist() == [0, 1, 2]
    assert state.recipe.tensors["v"].shape == (2, 1, 1)


def test_the_command_makes_each_kind_of_call(tmp_path):
    flags = ["--kda", "--layout=tnd", "--tokens=3", "--state-indices", "--seqused-q"]
    assert oplab(OP.name, *flags, "--store", tmp_path, "--backends=reference").status == 0
    shapes = {n: x["shape"] for n, x in Store(tmp_path).read_case(OP.name).tensors.items()}
    assert (shapes["g"], shapes["initial_state"][0], shapes["seqused_q"]) == ([6, 4, 64], 4, [2])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"seqused_q": np.array([1, 151])}, "seqused_q"),
        ({"state_indices": np.array([1, 1])}, "1 twice"),
        ({"Nv": 3}, "multiple"),
        ({"layout": "BSH"}, "layout='BSH'"),
    ],
)
def test_a_bad_call_is_refused_before_it_is_stored(changes, words):
    with pytest.raises(ValueError, match=words):
        made(**changes)
