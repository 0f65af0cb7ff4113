"""Faults that only an emulation can name: rounded scores, the backward pass, padded tails."""

import ml_dtypes
import numpy as np
import pytest

from lab import cases, expected
from lab.explain import explain_outputs

BF16 = ml_dtypes.bfloat16


def names(causes):
    return [cause.name for cause in causes]


def heads_first(inputs, name):
    x = inputs[name].astype(np.float32).swapaxes(1, 2)
    return x.repeat(inputs["q"].shape[2] // x.shape[1], axis=1)


def causal_mask(rows, keys, shift=0):
    return np.arange(keys) <= np.arange(rows)[:, None] + keys - rows + shift


def softmax(scores):
    p = np.exp(scores - scores.max(-1, keepdims=True))
    return p / p.sum(-1, keepdims=True)


def right_outputs(recipe):
    exact, dtype = expected.compute(recipe, recipe.inputs(), 0), recipe.tensors["q"].dtype
    return {n: x.astype("f4" if n == "lse" else dtype) for n, x in exact.items() if "." not in n}


@pytest.mark.parametrize(("dim", "spread", "seed"), [(256, 3, 0), (128, 5, 1), (64, 8, 2)])
def test_gemma_2s_eager_attention_is_put_down_to_its_scores(dim, spread, seed):
    options = {"softcap": 50.0, "causal": True, "scale": 144**-0.5, "return_lse": False}
    values = cases.Uniform(-spread, spread)
    recipe = cases.attention(
        "g", 1, 4, 2, 60, 60, dim, dtype="bfloat16", values=values, seed=seed, **options
    )
    inputs = recipe.inputs()
    q, k, v = (heads_first(inputs, name) for name in "qkv")

    def low(x):
        return x.astype(BF16).astype(np.float32)

    scores = low(low(q @ k.swapaxes(2, 3)) * np.float32(144**-0.5))
    scores = low(low(np.tanh(low(scores / 50))) * 50)
    out = low(softmax(np.where(causal_mask(60, 60), scores, -np.inf))) @ v
    found = explain_outputs(recipe, inputs, {"out": out.swapaxes(1, 2).astype(BF16)})
    assert (found.result, names(found.causes)) == ("explained", ["low-precision-scores"])
    assert "sums are float32" in found.causes[0].what and not found.alternatives


def with_backward(recipe, bug):
    """A right forward pass, and a backward pass that rebuilds P from its LSE."""
    inputs, outputs, cap = recipe.inputs(), right_outputs(recipe), recipe.params.get("softcap")
    q, k, v, dout = (heads_first(inputs, name) for name in ("q", "k", "v", "dout"))
    scale, rows, keys = q.shape[-1] ** -0.5, q.shape[2], k.shape[2]
    scores, slope = scale * q @ k.swapaxes(2, 3), 1.0
    if cap:
        scores = cap * np.tanh(scores / cap)
        slope = 1.0 if bug == "softcap-derivative" else 1 - (scores / cap) ** 2
    shift = {"causal-ignored": keys, "top-left-causal": rows - keys, "recomputed": keys}.get(bug, 0)
    scores = np.where(causal_mask(rows, keys, shift), scores, -np.inf)
    p = np.exp(scores - outputs["lse"][..., None] * (np.log2(np.e) if bug == "lse-base" else 1))
    out = heads_first(inputs | outputs, "out")
    if bug == "recomputed":
        p = softmax(scores)
        out = p @ v
    delta = (dout * out).sum(-1, keepdims=True) * (bug != "delta-dropped")
    ds = p * (dout @ v.swapaxes(2, 3) - delta) * slope * scale
    gradients = {"dq": ds @ k, "dk": ds.swapaxes(2, 3) @ q, "dv": p.swapaxes(2, 3) @ dout}
    for name in ("dk", "dv"):
        grouped = gradients[name].reshape(len(q), inputs["k"].shape[2], -1, keys, q.shape[-1])
        gradients[name] = grouped[:, :, -1] if bug == "gqa-not-summed" else grouped.sum(2)
    if bug == "dk-dv-swapped":
        gradients |= {"dk": gradients["dv"], "dv": gradients["dk"]}
    return outputs | {n: x.swapaxes(1, 2).astype(inputs["q"].dtype) for n, x in gradients.items()}


def training(dtype="float16", **options):
    return cases.attention("t", 2, 4, 2, 30, 45, 32, causal=True, grad=True, dtype=dtype, **options)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "bug",
    [
        *("delta-dropped", "lse-base", "softcap-derivative", "gqa-not-summed", "dk-dv-swapped"),
        *("causal-ignored", "top-left-causal", "recomputed"),
    ],
)
def test_a_fault_of_the_backward_pass_is_named(bug, dtype):
    recipe = training(dtype, softcap=2.0 if "softcap" in bug else None)
    assert explain_outputs(recipe, recipe.inputs(), with_backward(recipe, "")).result == "agrees"
    found = explain_outputs(recipe, recipe.inputs(), with_backward(recipe, bug))
    named = f"backward-{bug}".replace("recomputed", "causal-ignored")
    assert (found.result, names(found.causes), found.alternatives) == ("explained", [named], [])


def test_each_backward_kernel_may_have_its_own_fault():
    recipe = training()
    outputs = with_backward(recipe, "causal-ignored")
    outputs["dq"] = with_backward(recipe, "delta-dropped")["dq"]
    found = explain_outputs(recipe, recipe.inputs(), outputs)
    assert names(found.causes) == ["backward-causal-ignored", "backward-delta-dropped"]
    assert "for dk, dv:" in found.causes[0].what and found.result == "explained"


def test_noise_in_a_gradient_fits_nothing():
    recipe = training()
    outputs = right_outputs(recipe)
    outputs["dq"] += np.random.default_rng(0).normal(0, 0.05, outputs["dq"].shape).astype("f2")
    found = explain_outputs(recipe, recipe.inputs(), outputs)
    assert (found.result, found.unexplained) == ("nothing fits", ["dq"])


@pytest.mark.parametrize(
    ("recipe", "zeroed"),
    [
        (training(), ["out"]),
        (training(), ["out", "lse", "dq", "dk", "dv"]),
        (training(), ["dk", "dv"]),
        (cases.router("r", 8, 16, 2), ["routed_weights"]),
    ],
)
def test_outputs_that_are_all_zero_are_named(recipe, zeroed):
    inputs = recipe.inputs()
    exact = expected.compute(recipe, inputs, 0)
    outputs = {n: x * (n not in zeroed) for n, x in exact.items() if "." not in n}
    found = explain_outputs(recipe, inputs, outputs)
    assert (found.result, names(found.causes)) == ("explained", ["all-zero"])
    assert found.causes[0].what.startswith(", ".join(zeroed))


@pytest.mark.parametrize("mode", ["constant", "edge"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [[70, 70], [70, 100]])
def test_a_padded_tail_of_keys_is_named(mode, causal, lengths):
    recipe = cases.attention("p", 2, 2, 1, 20, lengths, 32, causal=causal, return_lse=False)
    inputs, out = recipe.inputs(), []
    q, k, v = (heads_first(inputs, name) for name in "qkv")
    for b, length in enumerate(lengths):
        keys, values = (
            np.pad(x[b, :, :length], ((0, 0), (0, -length % 64), (0, 0)), mode) for x in (k, v)
        )
        visible = causal_mask(20, 128, 0 if causal else 128)
        out.append(
            softmax(np.where(visible, q[b] @ keys.swapaxes(1, 2) / 32**0.5, -np.inf)) @ values
        )
    found = explain_outputs(recipe, inputs, {"out": np.stack(out).swapaxes(1, 2).astype("f2")})
    assert (found.result, names(found.causes)) == ("explained", ["partial-tile-unmasked"])
    # Tiles of 64 and of 128 pad these lengths alike, so both are said.
    said = " ".join(cause.what for cause in (*found.causes, *found.alternatives))
    assert "of 64" in said and "of 128" in said and "of 32" not in said


@pytest.mark.parametrize(("keys", "lost"), [(1024, 128), (256, 16)])
def test_a_whole_last_tile_that_is_lost_is_named(keys, lost):
    recipe = cases.attention("p", 1, 4, 1, 1, keys, 64)
    inputs = recipe.inputs()
    short = inputs | {name: inputs[name][:, :-lost] for name in "kv"}
    found = explain_outputs(
        recipe, inputs, right_outputs(cases.from_tensors("s", "attention", short, {}))
    )
    assert (found.result, names(found.causes)) == ("explained", ["last-tile-dropped"])
    assert f"of {lost} keys" in found.causes[0].what


def test_an_output_that_underflows_to_zero_is_explained_by_its_lse():
    inputs = cases.attention("p", 1, 2, 1, 20, 100, 32).inputs()
    inputs["q"][..., 0], inputs["k"][..., 0] = 16, -16  # a key of zeros then takes all the weight
    padded = inputs | {
        name: np.pad(inputs[name], ((0, 0), (0, 28), (0, 0), (0, 0))) for name in "kv"
    }
    recipe, faulty = (cases.from_tensors("p", "attention", x, {}) for x in (inputs, padded))
    outputs = right_outputs(faulty)
    assert not outputs["out"].any()
    assert names(explain_outputs(recipe, inputs, outputs).causes) == ["partial-tile-unmasked"]


@pytest.mark.parametrize("fill", [0.0, np.nan])
def test_an_unwritten_tail_of_queries_is_named(fill):
    recipe = cases.attention("p", 1, 2, 1, 100, 50, 32)
    outputs = right_outputs(recipe)
    outputs["out"][:, 64:] = fill
    found = explain_outputs(recipe, recipe.inputs(), outputs)
    assert (found.result, names(found.causes)) == ("explained", ["partial-tile-unwritten"])
    assert "of 64 queries" in found.causes[0].what


def test_every_fault_that_makes_a_routers_choice_is_listed():
    tensors = {"logits": np.array([[3, 2, 1, 0]], "f4"), "bias": np.array([0, 0, 0, 0.9], "f4")}
    recipe = cases.from_tensors("r", "router", tensors, {"k": 1})
    outputs = {"indices": np.array([[0]], "i4"), "routed_weights": np.ones((1, 1), "f4")}
    found = explain_outputs(recipe, tensors, outputs)
    assert names(found.causes) == ["bias-ignored"]
    assert {"bias-before-gate", "bias-subtracted"} <= set(names(found.alternatives))
