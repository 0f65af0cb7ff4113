"""The lab stores, runs, judges, explains and shrinks every option of attention."""

import json

import ml_dtypes
import numpy as np
import pytest

from lab import cases, expected, reference
from lab.explain import explain_outputs
from lab.ops import OPS
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.store import Store, StoreError
from tests.lab import option_cases
from tests.lab.workbench import oplab, small, store_of


@pytest.mark.parametrize(
    "backend", ["torch-cpu", pytest.param("torch-cuda", marks=pytest.mark.gpu)]
)
def test_pytorch_agrees_with_the_reference_on_random_options(backend, tmp_path, runner_python):
    recipes = [*map(option_cases.random_recipe, range(72))]
    store_of(
        tmp_path, *recipes, option_cases.with_padding_of_nan(), option_cases.with_a_freed_page()
    )
    oplab("run", tmp_path, "--backends", backend, "--repeats", 0)
    rows = oplab("compare", tmp_path, "--json").rows
    assert [(row["case"], row["reason"]) for row in rows if row["verdict"] != "pass"] == []
    assert len(rows) == 74 and any("dbias" in row["ratios"] for row in rows)


@pytest.mark.parametrize(
    "flags",
    [
        "--bias NQK --alibi --segments 2 --dropout-rate 0.25 --grad",
        "--kv-dtype fp8 --kv-scales token --tree --layout TND --layout-kv PA_NZ",
        "--kv-dtype int8 --k-scale 0.05 --rope-dim 16 --causal",
    ],
)
def test_the_command_draws_each_option_and_xla_agrees(flags, tmp_path):
    sizes = "--N1 2 --N2 1 --S1 5 --S2 40 --D 32 --normal --block-size 32 --repeats 0"
    finished = oplab(
        "attention", *f"{sizes} {flags}".split(), "--backends", "xla", "--store", tmp_path, "--json"
    )
    assert [(row["verdict"], row["reason"]) for row in finished.rows] == [("pass", "")]


def test_a_case_with_a_later_option_has_a_later_format_and_fp8_keeps_its_bits(tmp_path):
    bits = np.arange(256, dtype=np.uint8).reshape(1, 16, 1, 16)
    q, k = np.ones((1, 2, 1, 16), np.float16), bits.view(ml_dtypes.float8_e4m3fn)
    fp8 = cases.from_tensors("fp8", "attention", {"q": q, "k": k, "v": k, "k_scale": 0.5})
    store = store_of(tmp_path, fp8, small())
    assert (store.read_inputs(store.read_case("fp8"))["k"].view(np.uint8) == bits).all()
    manifests = {name: tmp_path / name / "case.json" for name in ("fp8", "small")}
    values = {name: json.loads(path.read_text()) for name, path in manifests.items()}
    assert [each["format_version"] for each in values.values()] == [2, 1]
    manifests["fp8"].write_text(json.dumps(values["fp8"] | {"format_version": 3}))
    with pytest.raises(StoreError, match="upgrade"):
        store.read_case("fp8")


def test_tensors_of_a_latent_call_are_added_as_that_op(tmp_path):
    recipe = small(rope_dim=8, kv_dtype="int8")
    np.savez(tmp_path / "mla.npz", **recipe.inputs())
    add = ("add", tmp_path / "mla.npz", "--store", tmp_path / "store")
    assert "needs scale" in oplab(*add).err
    assert oplab(*add, "--scale", 0.2, "--dtype", "float16").status == 0
    case = Store(tmp_path / "store").read_case("mla")
    assert (case.op, case.tensors["kv"]["dtype"]) == ("latent_attention", "int8")


INT8, DROPOUT = {"kv_dtype": "int8"}, {"dropout_rate": 0.25}
FAULTS = [
    ("bias-ignored", {"bias": "NQK"}, lambda c: {"bias": None}),
    ("bias-scaled", {"bias": "NQK", "grad": True}, lambda c: {"bias": c["bias"] * c.scale}),
    ("alibi-sign", {"alibi_slopes": True}, lambda c: {"alibi_slopes": -c["alibi_slopes"]}),
    ("alibi-top-left", {"alibi_slopes": True, "window": None}, lambda c: {"q_offset": 0}),
    ("segments-ignored", {"segment_ids": 4}, lambda c: {"segment_ids": None}),
    ("dropout-inverted", DROPOUT, lambda c: {"dropout_mask": ~c["dropout_mask"]}),
    ("dropout-unscaled", DROPOUT, lambda c: {"v": np.float64(c["v"]) * 0.75}),
    ("tree-transposed", {"tree_mask": True}, lambda c: {"tree_mask": c["tree_mask"].mT}),
    ("cache-scale-ignored", INT8, lambda c: {"v_scale": None}),
    ("cache-dtype", INT8, lambda c: {name: c[name].view(np.uint8) for name in "kv"}),
    ("rope-ignored", {"rope_dim": 8}, lambda c: {"q_rope": None, "k_rope": None}),
    ("top-left-causal", {"rope_dim": 8, "causal": True} | INT8, lambda c: {"q_offset": 0}),
    ("wrong-scale", {"bias": "K", "segment_ids": 2} | DROPOUT, lambda c: {"scale": 1.0}),
]


@pytest.mark.parametrize(("cause", "options", "fault"), FAULTS, ids=[row[0] for row in FAULTS])
def test_a_fault_is_named(cause, options, fault):
    recipe = small(**options)
    inputs = recipe.inputs()
    call = AttentionCall(cases.arguments_of(recipe, inputs))
    result = reference.attention(**call.but(**fault(call)).arguments)
    outputs = {name: np.float32(x) for name, x in result.items() if "." not in name}
    found = explain_outputs(recipe, inputs, outputs)
    assert cause in [each.name for each in (found.causes[0], *found.alternatives)]


@pytest.mark.parametrize("seed", range(24))
def test_cuts_give_valid_cases_and_unpacking_keeps_the_result(seed):
    recipe = option_cases.random_recipe(seed)
    given = recipe.params | recipe.inputs()
    valid = 0
    for cut in OPS[recipe.op].shrinkers():
        for smaller in list(cut(given))[-2:]:
            needed = {"scale": "kv" in smaller, "seqused_kv": "block_table" in smaller}
            if all(name in smaller for name in needed if needed[name]):
                made = cases.from_tensors("x", recipe.op, smaller)
                got, valid = expected.compute(made, made.inputs()), valid + 1
                if {"block_table", "cu_seqlens_q"} & (given.keys() - smaller.keys()):
                    wanted = expected.compute(recipe, recipe.inputs())
                    assert got["out"].sum() == pytest.approx(wanted["out"].sum())
    assert valid > 3


def test_a_users_function_gets_a_pair_of_ids_and_its_fault_survives_shrinking(tmp_path):
    store = store_of(tmp_path / "store", small(segment_ids=3, bias="NQK", dropout_rate=0.25))
    (tmp_path / "mine.py").write_text(
        "from lab import reference\n"
        "def f(q, k, v, segment_ids=None, dropout_rate=0, dropout_mask=None, bias=None):\n"
        "    given = dict(locals(), bias=None if bias is None else bias / 4, scale=0.25)\n"
        "    return reference.attention(**given)['out'].astype(q.dtype)\n"
    )
    backend = f"{tmp_path}/mine.py:f"
    oplab("run", store.root, "--backends", backend, "--repeats", 0)
    assert oplab("explain", store.root / "small", "--json").rows[0]["cause"] == "bias-scaled"
    oplab("shrink", store.root / "small", "--backend", backend)
    (name,) = set(store.case_names()) - {"small"}
    tensors = store.read_case(name).tensors
    assert set(tensors) == {"q", "k", "v", "bias"} and np.prod(tensors["bias"]["shape"]) < 40
