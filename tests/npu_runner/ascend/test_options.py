"""Bias, ALiBi, segments, dropout, trees, int8 and latent caches reach the real ops' schemas."""

import numpy as np
import pytest

from lab import cases
from lab.compare.rows import compare_case
from npu_runner.store import Store
from tests.lab import option_cases
from tests.npu_runner.ascend.workloads import SOCS, argv, read, refusals_by_cann

LATENT = {"dims": 512, "rope_dim": 64, "kv_heads": 1, "layout_kv": "PA_BNBD", "block_size": 16}
INT8_NZ = {"dims": 128, "kv_dtype": "int8", "layout_kv": "PA_NZ", "layout": "BNSD"}
LAST_IS_ROOT = np.tile(np.triu(np.ones((3, 3), bool)), (2, 1, 1))
INFER, FUSION, V2 = "npu_fused_infer", "npu_fusion_attention (", "npu_fusion_attention_v2"
# name -> (query lengths, key lengths, options, the op on a 910B or its refusal, its notes there)
NAMED = {
    "bias": (9, 30, {"bias": "BNQK"}, INFER, []),
    "alibi": (9, 9, {"alibi_slopes": True, "causal": True, "grad": True}, V2, ["no gradient"]),
    "alibi-moved": (9, 9, {"alibi_slopes": True, "q_offset": 3, "grad": True}, V2, ["gradient"]),
    "dropout": (9, 30, {"dropout_rate": 0.25}, FUSION, ["does not take dropout_rate"]),
    "latent-decode": (1, [40, 9], LATENT | {"layout": "BNSD"}, INFER, []),
    "latent-drafts": ([3, 2], [40, 9], LATENT | {"layout": "TND", "causal": True}, INFER, []),
    "latent-tree": ([3, 4], [40, 9], LATENT | {"layout": "TND", "tree_mask": True}, INFER, []),
    "latent-nz": (4, [40, 9], LATENT | {"layout_kv": "PA_NZ", "tree_mask": True}, INFER, []),
    "latent-6-heads": (1, 9, LATENT | {"heads": 6}, FUSION, ["not 6", "joined", "repacked"]),
    "latent-children-first": (
        3,
        9,
        LATENT | {"tree_mask": LAST_IS_ROOT},
        FUSION,
        ["triangular", "", "", ""],
    ),
    "tree-alibi": (
        9,
        9,
        {"tree_mask": True, "alibi_slopes": True, "grad": True},
        V2,
        ["gradient", "dense", "expanded"],
    ),
    "int8-nz": (1, [140, 9], INT8_NZ, INFER, []),
    "int8-nz-tree": (4, [140, 9], INT8_NZ | {"tree_mask": True}, INFER, []),
    "int8-nz-tokens": (1, 9, INT8_NZ | {"kv_scales": "token", "kv_heads": 1}, INFER, ["token"]),
    "int8-scalar": (
        1,
        9,
        {"kv_dtype": "int8", "k_scale": 0.031, "v_scale": 0.01},
        INFER,
        ["token"],
    ),
    "tnd-gqa-64": ([9, 1], 30, {"layout": "TND", "causal": True}, INFER, []),
    "tnd-256": ([9, 1], 30, {"layout": "TND", "dims": 256}, INFER, []),
    "fp8": (1, 9, {"kv_dtype": "fp8"}, "no cache of float8_e4m3fn", None),
    "bias-grad": (9, 9, {"bias": "NQK", "grad": True}, "no gradient of a bias", None),
    "dropout-grad": (9, 9, {"dropout_rate": 0.25, "grad": True}, "draws the dropout mask", None),
    "rounded-bias": (9, 9, {"bias": np.full((9, 9), 0.1, np.float32)}, "which would round", None),
    "masked-sinks": (9, 9, {"sinks": True, "dense_mask": 0.5}, FUSION, ["sinks", "dense"]),
}


def named(name):
    q_len, kv_len, options, *_ = NAMED[name]
    options = {"heads": 4, "kv_heads": 2, "dims": 64, "dtype": "bfloat16"} | options
    heads, kv_heads, dim = (options.pop(key) for key in ("heads", "kv_heads", "dims"))
    return cases.attention(name, 2, heads, kv_heads, q_len, kv_len, dim, **options)


@pytest.fixture(scope="module")
def stores(on_standins, tmp_path_factory):
    folder = tmp_path_factory.mktemp("options")
    recipes = [*map(named, NAMED), *map(option_cases.random_recipe, range(60))]
    padding = option_cases.with_padding_of_nan()
    recipes.append(
        cases.from_tensors("nan", "attention", padding.tensors | {"dlse": None}, padding.params)
    )
    hiding = {"TASK_QUEUE_ENABLE": "2", "TORCH_NPU_COMPACT_ERROR_OUTPUT": "1"}
    old = {"STANDIN_OLD_CANN": "1"} | hiding
    no_binary = {"STANDIN_ERROR_CODE": "561103"}
    stores, jobs = {}, []
    for name, chip, chosen, variables in (
        ("910B", "910B", recipes, {}),
        ("950", "950", recipes, {}),
        ("old-950", "950", [named("tnd-256")], old),
        ("other-chip", "910B", [named("tnd-256")], old | {"STANDIN_ERROR_CODE": "161001"}),
        ("documented", "910B", [named("int8-nz"), named("int8-nz-tree")], old | no_binary),
    ):
        stores[name] = Store(folder / name)
        for recipe in chosen:
            recipe.write(stores[name])
        jobs.append({"soc": SOCS[chip], "argv": argv(stores[name]), "environment": variables})
    on_standins(jobs)
    return stores


def verdict(store, name):
    (row,) = compare_case(store, name, ["ascend"])
    return row["verdict"], row["reason"]


@pytest.mark.parametrize(("chip", "least"), [("910B", 44), ("950", 35)])
def test_every_case_agrees_or_is_refused(stores, chip, least):
    store = stores[chip]
    runs = {name: read(store, name)[0] for name in store.case_names()}
    ran = [name for name, run in runs.items() if run.status != "unsupported"]
    assert {name: verdict(store, name) for name in ran} == dict.fromkeys(ran, ("pass", ""))
    assert not any(map(refusals_by_cann, runs.values())) and len(ran) >= least
    assert chip == "950" or "nan" in ran


@pytest.mark.parametrize("name", NAMED)
def test_the_op_that_takes_an_option_or_the_reason_that_none_does(stores, name):
    (run, _), (*_, wanted, notes) = read(stores["910B"], name), NAMED[name]
    assert wanted in (run.reason if notes is None else run.op_called)
    assert len(run.notes) == len(notes or ()), run.notes
    assert all(part in note for part, note in zip(notes or (), run.notes, strict=True)), run.notes


def test_a_950_tries_infer_and_never_loses_a_sink(stores):
    assert "InferAttentionScoreV5" in read(stores["950"], "latent-decode")[0].op_called
    assert read(stores["950"], "masked-sinks")[0].op_called.startswith(V2)
    assert verdict(stores["950"], "masked-sinks") == ("pass", "")


@pytest.mark.parametrize("name", ["int8-nz", "int8-nz-tree"])
def test_an_int8_nz_cache_that_cann_refuses_is_converted_and_tried_again(stores, name):
    run, _ = read(stores["documented"], name)
    assert "561103" in refusals_by_cann(run)[0] and run.op_called.startswith(INFER)
    assert verdict(stores["documented"], name) == ("pass", "")


def test_an_unsupported_chip_is_a_refusal_too(stores):
    run, _ = read(stores["other-chip"], "tnd-256")
    assert "161001" in refusals_by_cann(run)[0] and run.op_called.startswith(FUSION)


def test_refusals_are_recognised_in_both_forms_whatever_the_users_settings(stores):
    run, _ = read(stores["old-950"], "tnd-256")
    first, second = refusals_by_cann(run)
    assert "aclnnFlashAttnMetadata failed, detail" in first and "161002" in second
    assert run.op_called.startswith(FUSION) and verdict(stores["old-950"], "tnd-256")[0] == "pass"
