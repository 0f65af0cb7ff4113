"""The rule and the faults of the expert layer and the grouped matmul, against planted kernels."""

import tracemalloc

import jax
import numpy as np
import pytest

from lab import cases, shrink
from lab.backends.on_jax import with_gradients
from lab.ops import OPS, recipe
from lab.ops.values import Normal, Uniform
from tests.lab import expert_kernels
from tests.lab.test_delta_rule import names

RAGGED = {"H": 72, "I": 40, "T": 90}
SIZES = {"M": 120, "K": 72, "N": 40, "group_sizes": np.array([21, 37, 0, 19, 30])}


def made(op, sample, **changes):
    return recipe.drawn(OPS[op], "case", **{**OPS[op].samples[sample], **changes})


def run(case, inputs=None, **switches):
    """The verdict, and the explanation."""
    op, given = case.record, cases.arguments_of(case, inputs or case.inputs())
    with np.errstate(all="ignore"):
        outputs = {"out": getattr(expert_kernels, op.name)(**given, **switches)}
    judged = outputs, op.call(given)
    return op.verdict(*judged), op.explain(*judged)


ROUTING = {
    **dict.fromkeys(("offsets late", "one offset early", "inclusive end"), "group-boundary"),
    **dict.fromkeys(("floor of tiles", "one tile", "floor of columns"), "lost-tile"),
}
LAYER = {
    **ROUTING,
    **dict.fromkeys(("one token astray", "ids from one"), "wrong-expert"),
    "swapped": "gate-up-swapped",
    "interleaved": "gate-up-interleaved",
    "weighed twice": "weights-twice",
    "swapped and weighed twice": "gate-up-swapped weights-twice",
    "unweighed": "weights-dropped",
    "slot-major": "weights-misplaced",
    "scatter": "combine-overwrites",
    "one slot dropped": "lost-slot",
}
del LAYER["floor of columns"]  # it would strike both matmuls


@pytest.mark.parametrize(
    ("sample", "bug", "cause"),
    [
        *(("default", *pair) for pair in LAYER.items()),
        ("default", "floor of terms", "lost-tile lost-tile"),
        ("gpt-oss", "no limit", "wrong-activation"),
        ("gpt-oss", "no b_in", "bias-ignored"),
        ("gpt-oss", "no b_out", "bias-ignored"),
        ("gpt-oss", "clamped ids", "padding-used"),
        ("gpt-oss", "one token astray", "wrong-expert"),
        ("w8a8", "first scale", "wrong-scale wrong-scale"),
        ("w8a8", "swapped", "gate-up-swapped"),
    ],
)
def test_a_layers_bug_is_caught_and_named(sample, bug, cause):
    verdict, explanation = run(made("moe", sample, **RAGGED), bug=bug)
    assert not verdict.passed and names(explanation) == cause


@pytest.mark.parametrize(
    ("sample", "bug", "cause"),
    [
        *(("int8", *pair) for pair in ROUTING.items()),
        ("int8", "floor of terms", "lost-tile"),
        ("int8", "one row astray", "wrong-expert"),
        ("int8", "sizes as offsets", "group-list-type"),
        ("int8", "no zeros", "padding-unwritten"),
        ("int8", "no scale", "scale-dropped"),
        ("w8a8", "first scale", "wrong-scale"),
        ("w8a8", "no x_scale", "scale-dropped"),
    ],
)
def test_a_grouped_matmuls_bug_is_caught_and_named(sample, bug, cause):
    verdict, explanation = run(made("grouped_matmul", sample, **SIZES), bug=bug)
    assert not verdict.passed and names(explanation) == cause


def test_lost_precision_and_a_small_factor_fail():
    assert not run(made("grouped_matmul", "default"), bug="16-bit sums")[0].passed
    assert not run(made("moe", "default"), bug="a little large")[0].passed


@pytest.mark.parametrize("seed", range(24))
def test_honest_kernels_pass(seed):
    rng = np.random.default_rng(seed)
    sizes = {
        axis: int(rng.integers(1, most)) for axis, most in {"T": 60, "H": 200, "I": 90}.items()
    }
    k, dtype = int(rng.integers(1, 9)), ("bfloat16", "float16", "float32")[seed % 3]
    values = [Normal(), Normal(6.0), Normal(0.01), Uniform(0, 1), Uniform(0.7, 0.7)][seed % 5]
    alike = {"w_in": Uniform(0.013, 0.013), "w_out": Uniform(0.03, 0.03)} if seed % 5 == 4 else {}
    sample = "default" if alike else ("default", "gpt-oss", "w8a8", "gpt-oss")[seed % 4]
    case = made("moe", sample, **sizes, **alike, E=8, k=k, x=values, dtype=dtype, seed=seed)
    for eager in (False, True):
        verdict = run(case, eager=eager)[0]
        assert verdict.passed and verdict.rows_judged, verdict.problems


def test_padding_may_hold_nan_and_a_nan_token_spoils_only_itself():
    case = made("moe", "gpt-oss")
    inputs = case.inputs()
    inputs["x"][[2, 3]], inputs["weights"][1, -1] = np.nan, np.nan  # token 2 is padding
    verdict = run(case, inputs)[0]
    assert verdict.passed and verdict.rows_judged == verdict.rows - 1
    assert names(run(case, inputs, bug="masked by 0")[1]) == "padding-used"


def test_a_pass_names_what_its_inputs_hide():
    assert run(made("moe", "default"))[0].blind_to == []
    assert run(made("grouped_matmul", "default"))[0].blind_to == []
    case = made("moe", "gpt-oss", weights=Uniform(1, 1), swiglu_limit=50.0)
    hidden = {"swiglu_limit", "the order of the weights", "the weights", "weights applied twice"}
    assert set(run(case)[0].blind_to) == hidden
    alike = made("grouped_matmul", "default", w=Uniform(1, 1))
    assert run(alike)[0].blind_to == ["a group boundary", "a wrong expert"]


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_the_references_gradients_are_its_differences(activation):
    form = {"activation": activation, "gate_softcap": 2.0, "up_softcap": 3.0}
    case = made("moe", "gpt-oss", **form, grad=True, dtype="float32")
    given, rng = cases.arguments_of(case, case.inputs()), np.random.default_rng(0)
    given["indices"][0] = 3  # an expert may be named twice
    given |= {name: given[name].astype(np.float64) for name in OPS["moe"].signature.differentiable}
    exact = case.record.reference(**given)
    for name in OPS["moe"].signature.differentiable:
        step = 1e-8 * rng.normal(size=given[name].shape)
        moved = case.record.reference(**given | {name: given[name] + step})["out"] - exact["out"]
        wanted = (exact[f"d{name}"] * step).sum()
        assert (moved * given["dout"].astype(np.float64)).sum() == pytest.approx(wanted, 1e-4, 0)


def test_a_fault_of_the_backward_pass_alone_is_named():
    case = made("grouped_matmul", "gradients", **SIZES)
    op, given = case.record, cases.arguments_of(case, case.inputs())
    expected, (x, dout) = op.expect(given, None), (given[n].astype("f") for n in ("x", "dout"))
    right = {name: expected[name].astype(given["x"].dtype) for name in op.outputs}
    ends = given["group_sizes"].cumsum()
    whole = [slice(b - n, b - n % 16) for b, n in zip(ends, given["group_sizes"], strict=True)]
    floored, unwritten = np.stack([x[rows].T @ dout[rows] for rows in whole]), right["dw"].copy()
    unwritten[2] = np.nan
    for dw, cause in ((floored, "lost-tile"), (unwritten, "empty-expert")):
        assert names(op.explain(right | {"dw": dw}, op.call(given, expected))) == cause


@pytest.mark.parametrize(
    ("op", "sample", "sizes", "bug"),
    [("moe", "default", RAGGED, "swapped"), ("grouped_matmul", "fp8-blocks", {}, "offsets late")],
)
def test_a_mismatch_shrinks_and_keeps_its_cause(op, sample, sizes, bug):
    def attempt(case):
        verdict, explanation = run(case, bug=bug)
        return None if verdict.passed else shrink.Failure("mismatch", explanation)

    whole = made(op, sample, **sizes)
    state = shrink.Shrunk(
        cases.from_tensors("case", op, whole.inputs(), whole.params), attempt(whole)
    )
    list(shrink.shrink(state, attempt, 60))
    assert state.finished and state.recipe.nbytes < whole.nbytes / 100
    assert names(state.failure.explanation) == names(attempt(whole).explanation)


def test_shrinking_keeps_each_weights_scale():
    case = made("moe", "fp8-blocks")
    stored, cuts = case.inputs(), 0
    for name in ("w_in", "w_out"):  # each weight times its own scale is 1
        scale = 2 ** np.random.default_rng(0).integers(-3, 4, stored[f"{name}_scale"].shape).astype(
            "f"
        )
        inverse = 1 / expert_kernels.real(np.ones_like(stored[name]), scale)
        stored |= {name: inverse.astype(stored[name].dtype), f"{name}_scale": scale}
    for shrinker in case.record.shrinkers()[2:]:
        for less in shrinker(stored):
            cuts += 1
            assert all(
                (expert_kernels.real(less[w], less[f"{w}_scale"]) == 1).all()
                for w in ("w_in", "w_out")
            )
    assert cuts > 30


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "os.system"}, "silu, gelu, gelu_tanh"),
        ({"swiglu_limit": 0.0}, "swiglu_limit=0.0 must be finite and above 0"),
        ({"swiglu_alpha": np.nan}, "must be finite"),
        ({"grad": True}, "no gradients"),
        ({"w_in_scale": np.ones((6, 3, 1), np.float32)}, "or divide that"),
        ({"k": 7}, "at most the 6 experts"),
        ({"T": 10**12}, "too large"),
    ],
)
def test_a_bad_layer_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        made("moe", "int8", **changes)


def test_judging_never_widens_all_the_weights():
    case = made("moe", "default", T=8, E=64)
    given = cases.arguments_of(case, case.inputs())
    tracemalloc.start()
    case.record.expect(given, None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < case.nbytes / 2


def test_a_large_gradient_is_judged_an_expert_at_a_time(monkeypatch):
    case = made("moe", "gradients")
    op, given = case.record, cases.arguments_of(case, case.inputs())
    expected = op.expect(given, None)
    outputs = {name: expected[name].astype(given["x"].dtype) for name in op.outputs}
    outputs["dw_in"][4, 3, 2] += 1
    whole = (
        op.verdict(outputs, op.call(given, expected)),
        op.judge.error_ratios(outputs, op.call(given, expected)),
    )
    monkeypatch.setattr("lab.ops.grouped_matmul.verdict.MOST_AT_ONCE", 0)
    verdict = op.verdict(outputs, op.call(given, expected))
    assert (
        verdict.ratios == whole[0].ratios and "dw_in is wrong for expert 4" in verdict.problems[0]
    )
    np.testing.assert_allclose(
        op.judge.error_ratios(outputs, op.call(given, expected))["dw_in"], whole[1]["dw_in"], 1e-6
    )
    assert op.explain(outputs, op.call(given, expected)).unexplained == ["dw_in"]


@pytest.mark.parametrize(
    "values",
    [
        {"x": Uniform(0.7, 0.7), "w_in": Uniform(0.013, 0.013), "w_out": Uniform(0.03, 0.03)},
        {"x": Normal(0.003), "dtype": "float16"},
    ],
    ids=["equal units", "subnormal activations"],
)
def test_honest_gradients_pass_where_errors_are_not_relative_or_independent(values):
    case = made("moe", "default", T=60, H=150, I=80, k=6, grad=True, **values)
    op, inputs = case.record, case.inputs()

    def forward(arrays):
        return {"out": op.library()(**cases.keywords(case, arrays), backend="xla")}

    outputs = jax.device_get(jax.jit(with_gradients(forward, op.signature))(inputs))
    given = cases.arguments_of(case, inputs)
    assert op.verdict(outputs, op.call(given)).problems == []
