"""A pass says what it could not see, and sharp values see everything."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lab
from experiments.faults import attention_kernel, honest_kernels
from lab import cases, expected, reference
from lab.compare.judging import judge
from tests.lab.workbench import honest_outputs, oplab, put_run, small, store_of

WIDE = cases.ExampleUniform(-10, 10)


def verdict_of(recipe, lse=False, **changes):
    """Of a kernel that took `changes` for the case's own arguments."""
    inputs = recipe.inputs()
    wanted = got = expected.compute(recipe, inputs)
    if changes:
        got = reference.attention(**cases.keywords(recipe, inputs) | changes)
    outputs = {"out": got["out"].astype(inputs["q"].dtype)}
    outputs |= {"lse": got["lse"].astype(np.float32)} if lse else {}
    return judge(recipe, inputs, outputs, wanted)


def test_wide_values_hide_sinks_and_say_so():
    recipe = cases.attention("x", 1, 2, 2, 64, 1024, 128, values=WIDE, sinks=True)
    found = verdict_of(recipe, lse=True, sinks=None)
    assert found.passed and "sinks" in found.blind_to and "scale" not in found.blind_to
    assert not verdict_of(recipe.sharpened(), sinks=None).passed


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_long_decode_hides_lost_keys_unless_it_is_sharp(dtype):
    recipe = cases.attention("x", 1, 1, 1, 1, 32768, 128, values=WIDE, dtype=dtype)
    found = verdict_of(recipe, lse=True, seqused_kv=[32768 - 128])
    assert found.passed and {"key-block", "last-key"} <= set(found.blind_to)
    assert verdict_of(recipe.sharpened()).blind_to == []
    assert not verdict_of(recipe.sharpened(), seqused_kv=[32767]).passed


def test_the_lse_shows_what_out_does_not():
    inputs = small().inputs()
    inputs["v"][:] = 1
    recipe = cases.from_tensors("x", "attention", inputs, {"causal": True})
    assert {"key-block", "last-key", "mask-edge", "scale"} <= set(verdict_of(recipe).blind_to)
    assert verdict_of(recipe, lse=True).blind_to == []


@pytest.mark.parametrize(
    ("fault", "changes"),
    [
        ("head-pairing", lambda x: {n: x[n][:, :, :1].repeat(2, 2) for n in "kv"}),
        ("softcap", lambda x: {"softcap": 1e4}),
        ("rescale scale", lambda x: {"q": 0 * x["q"]}),  # equal scores: no maximum rises
        ("bias", lambda x: {"bias": np.full((4, 24, 64), 1e-6, np.float32)}),
        ("sinks", lambda x: {"sinks": np.full(4, -30, np.float32)}),
    ],
)
def test_one_hidden_fault_is_named_alone(fault, changes):
    inputs = cases.attention("x", 1, 4, 2, 24, 64, 32).inputs()
    assert lab.check_attention(attention_kernel.attention, **inputs).blind_to == []
    inputs |= changes(inputs)
    found = lab.check_attention(reference.attention(**inputs)["out"], **inputs)
    assert found.blind_to == fault.split()


@pytest.mark.parametrize("layout", ["BSND", "PA_BBND"])
@pytest.mark.parametrize("causal", [False, True])
def test_padding_that_weighs_nothing_hides_an_ignored_length(layout, causal):
    inputs = cases.attention("x", 1, 1, 1, 1, 64, 32).inputs()
    inputs["q"][..., 0], inputs["k"][:, 60:, :, 0] = 8, -60
    options = {"seqused_kv": [60], "causal": causal, "layout_kv": layout}
    options |= {"block_table": np.array([[0]])} if "PA" in layout else {}
    faulty = functools.partial(attention_kernel.attention, bug="no_lengths")
    assert "padded-tail" in lab.check_attention(faulty, **inputs, **options).blind_to
    inputs["k"][:, 60:, :, 0] = 4
    with pytest.raises(AssertionError, match="out is wrong"):
        lab.check_attention(faulty, **inputs, **options)


def test_sharp_values_show_one_slot_of_padding_after_a_long_row():
    recipe = cases.attention("x", 1, 1, 1, 1, 32767, 128, dtype="bf16", layout_kv="PA_BBND")
    assert verdict_of(recipe.sharpened()).blind_to == []
    assert not verdict_of(recipe.sharpened(), seqused_kv=[32768]).passed


def test_a_row_that_lost_its_scores_to_a_huge_bias_is_not_judged():
    inputs = cases.attention("x", 1, 1, 1, 8, 64, 32).inputs()
    bias = np.zeros((1, 1, 8, 64), np.float32)
    bias[..., :3, :] = -3e7  # float32 keeps some of each score
    found = lab.check_attention(attention_kernel.attention, **inputs, bias=bias)
    assert (found.rows, found.rows_judged) == (8, 5) and "3 of 8 rows of out" in found.notes[0]
    with pytest.raises(AssertionError, match="no row could be judged"):
        lab.check_attention(np.zeros_like(inputs["q"]), **inputs, bias=0 * bias - 3e7)


def test_a_pass_names_the_lost_precision_that_it_would_allow():
    recipe = cases.attention("x", 1, 2, 2, 16, 100, 64, dtype="bf16")
    inputs = recipe.inputs()
    for bug in ("scores", "sums"):
        out = attention_kernel.attention(**inputs, bug=f"half_{bug}")["out"]
        assert bug in lab.check_attention(out, **inputs).blind_to_16_bit
    assert verdict_of(recipe.sharpened()).blind_to_16_bit == ["sums"]
    assert verdict_of(cases.attention("x", 1, 2, 2, 16, 100, 64, dtype="f32")).blind_to_16_bit == []


def test_an_lse_in_16_bits_fails_however_well_it_rounds():
    inputs = cases.attention("x", 1, 1, 1, 4, 1, 32).inputs()
    inputs["q"][:] = 0  # the LSE is 0
    right = attention_kernel.attention(**inputs)
    assert lab.check_attention(right, **inputs).passed
    with pytest.raises(AssertionError, match="lse has 16 bits"):
        lab.check_attention(right | {"lse": right["lse"].astype(np.float16)}, **inputs)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from([1, 3, 70]), st.integers(2, 2500)), min_size=1, max_size=2),
    st.sampled_from(["BSND", "BNSD", "TND", "PA_BBND", "PA_NZ"]),
    st.sampled_from([32, 128]),
    st.fixed_dictionaries(
        {"dtype": st.sampled_from(["bfloat16", "float16"])},
        optional={
            "causal": st.just(True),
            "window": st.tuples(st.integers(1, 600), st.sampled_from([None, 0, 7])),
            "sinks": st.just(True),
            "softcap": st.sampled_from([20.0, 50.0]),
            "scale": st.sampled_from([1.0, 0.01]),
            "kv_dtype": st.sampled_from(["int8", "fp8"]),
        },
    ),
)
def test_sharp_values_see_everything_in_out_alone(lengths, layout, dim, options):
    q_len, kv_len = zip(*lengths, strict=True)
    options |= {"layout_kv": layout, "layout": "BSND" if "PA" in layout else layout}
    recipe = cases.attention("x", None, 4, 2, q_len, kv_len, dim, sharp=True, **options)
    assert verdict_of(recipe).blind_to == []


@pytest.mark.parametrize(
    "options",
    [
        {"bias": "NQK"},
        {"dense_mask": 0.5},
        {"segment_ids": 3, "causal": True},
        {"alibi_slopes": True, "causal": True},
        {"dropout_rate": 0.2},
        {"rope_dim": 64, "layout_kv": "PA_BBND", "causal": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_sharp_values_serve_the_other_options(options):
    recipe = cases.attention("x", 1, 2, 1, 150, 200, 128, dtype="bf16", sharp=True, **options)
    assert verdict_of(recipe).blind_to == []


@pytest.mark.parametrize("values", [cases.Normal(), cases.Normal(0.01), WIDE])
@pytest.mark.parametrize("style", honest_kernels.KERNELS)
def test_honest_kernels_pass(style, values):
    inputs = cases.attention("x", 1, 1, 1, 200, 200, 64, dtype="bf16", values=values).inputs()
    assert lab.check_attention(honest_kernels.KERNELS[style], **inputs, causal=True).passed


def with_nan(name, where):
    inputs = cases.attention("x", 1, 1, 1, 64, 64, 16, grad=True).inputs()
    inputs[name][where] = np.nan
    return inputs


@pytest.mark.parametrize("name", ["k", "v"])
def test_a_nan_excuses_only_the_rows_that_see_it(name):
    inputs = with_nan(name, (0, 63, 0, 5))
    right = reference.attention(**inputs, causal=True)
    assert np.isnan(right["out"][0, :, 0]).any(axis=1).tolist() == [False] * 63 + [True]
    for tensor in ("out", "dq"):
        with pytest.raises(AssertionError, match=rf"{tensor} is wrong in 6[234] of 64 rows"):
            lab.check_attention({tensor: np.zeros_like(inputs["q"])}, **inputs, causal=True)
    found = lab.check_attention(right["out"], **inputs | {"dout": None}, causal=True)
    assert (found.rows, found.rows_judged) == (64, 63 if name == "k" else 64)


def test_a_nan_may_leak_along_its_column_and_no_further():
    inputs = with_nan("v", (0, 63, 0, 5))
    del inputs["dout"]
    out = attention_kernel.attention(**inputs, causal=True)["out"]
    assert "63 elements of out" in lab.check_attention(out, **inputs, causal=True).notes[0]
    with pytest.raises(AssertionError, match="NaN or inf that the reference lacks"):
        lab.check_attention(out + np.nan, **inputs, causal=True)
    with pytest.raises(AssertionError, match="no row could be judged"):
        lab.check_attention(out + np.nan, **with_nan("v", (0, 63)) | {"dout": None}, causal=True)


def test_the_commands_take_sharp(tmp_path):
    flags = ["--store", tmp_path, "--backends", "reference"]
    attention = ["attention", "--N1", 2, "--S1", 1, "--sinks", "--sharp", *flags]
    assert oplab(*attention).status == oplab("router", "--T", 1, "--sharp", *flags).status == 0
    assert "leave out --normal" in oplab(*attention, "--normal").err
    shapes = ", ".join(
        f'"{x}_shape": [1, {n}, 1, 64]' for x, n in zip("qkv", (1, 900, 900), strict=True)
    )
    (tmp_path / "list.jsonl").write_text(f'{{"name": "listed", "dtype": "bf16", {shapes}}}\n')
    assert oplab("add", tmp_path / "list.jsonl", "--sharp", "--store", tmp_path).status == 0
    np.savez(tmp_path / "mine.npz", **small().inputs())
    assert "--sharp does not" in oplab("add", tmp_path / "mine.npz", "--sharp").err
    store = store_of(tmp_path)
    for name in ("test", "router", "listed"):
        put_run(store, name, "good", honest_outputs(store, name))
    finished = oplab("compare", tmp_path, "--strict", "--json")
    assert finished.status == 0 and [row["blind_to"] for row in finished.rows] == [[]] * 3
