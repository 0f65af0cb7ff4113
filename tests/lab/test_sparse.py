"""The lab on latent attention with `indices`, a window, sinks, no rotary part, or gradients."""

import functools
import tracemalloc

import jax
import numpy as np
import pytest

import lab
from lab import cases, shrink
from lab.backends.on_jax import with_gradients
from lab.ops.attention import shrinkers
from lab.ops.attention.op import LATENT_OP
from npu_runner.ops.attention.call import AttentionCall
from tests.lab.kernels import sparse
from tests.lab.option_cases import sparse_recipe
from tests.lab.test_ops import rows_of, run_here
from tests.lab.workbench import oplab, store_of

SEEDS = range(30)


def positional(given):
    rest = dict(given)
    return [rest.pop(name, None) for name in LATENT_OP.signature.positional], rest


def expected_of(given):
    tensors, rest = positional(given)
    return lab.reference.latent_attention(*tensors, **rest)


def made(**changes):
    options = {"rope_dim": 16, "indices": 24, "causal": True, "sinks": True} | changes
    recipe = cases.attention("x", 2, 4, 1, 6, [60, 41], 32, block_size=16, **options)
    return recipe.params | recipe.inputs()


def outputs_of(given, bug=""):
    params = {name: x for name, x in given.items() if name in ("scale", "causal")}

    def forward(arrays):
        arrays = {name: x for name, x in arrays.items() if name != "dout"}
        return dict(zip(("out", "lse"), sparse.attention(**arrays, **params, bug=bug), strict=True))

    function = with_gradients(forward, LATENT_OP.signature) if "dout" in given else forward
    return jax.device_get(
        jax.jit(function)({n: x for n, x in given.items() if np.ndim(x) and hasattr(x, "shape")})
    )


def test_xla_and_pytorch_pass(tmp_path, runner_python):
    store = store_of(tmp_path, *map(sparse_recipe, SEEDS))
    run_here(store, "xla", [f"sparse-{seed}" for seed in SEEDS[:4]])
    oplab("run", tmp_path, "--backends=torch-cpu", "--repeats=0")
    for backend, count in (("xla", 4), ("torch-cpu", len(SEEDS))):
        rows = rows_of(store, backend).values()
        assert sum(row["ok"] for row in rows) == count, [x["reason"] for x in rows]


def test_a_list_is_a_bias_of_the_log_of_each_keys_count():
    given = made(lse_grad=True)
    counts = (given["indices"][:, None, ..., None] == np.arange(60)).sum(3)
    q, k = (
        np.concatenate([given[a], given[b]], -1) for a, b in (("q", "q_rope"), ("kv", "k_rope"))
    )
    rest = {name: x for name, x in positional(given)[1].items() if name != "indices"}
    with np.errstate(divide="ignore"):
        dense = lab.reference.attention(q, k, given["kv"], bias=np.log(counts), **rest)
    dense |= {f"{x}_rope": dense[x][..., 32:] for x in ("dq", "dk")}
    dense |= {"dq": dense["dq"][..., :32], "dkv": dense["dk"][..., :32] + dense["dv"]}
    found = expected_of(given)
    assert counts.max() > 1
    for name in LATENT_OP.outputs:
        np.testing.assert_allclose(found[name], dense[name], atol=1e-12, err_msg=name)


def test_the_references_memory_follows_the_lists_and_not_the_keys():
    recipe = cases.attention("x", 1, 2, 1, 300, 2**15, 4, indices=8, causal=True, grad=True)
    given = recipe.params | recipe.inputs()
    tracemalloc.start()
    expected_of(given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 300 * 2**15  # less than a byte for each score


def test_a_sample_has_the_whole_references_values():
    recipe = cases.attention("x", 1, 2, 1, 40, 200, 16, indices=12, rope_dim=8, grad=True)
    given = recipe.params | recipe.inputs()
    whole, part = expected_of(given), expected_of(given | {"sample_rows": 9, "sample_heads": 1})
    for name in ("dq", "dq_rope", "dkv", "dk_rope"):
        judged = np.isfinite(part[f"allowance.{name}"])
        assert judged.any() and not judged.all()
        for key in (name, f"allowance.{name}"):
            np.testing.assert_allclose(part[key][judged], whole[key][judged], atol=1e-12)


def test_a_key_that_no_query_lists_may_hold_nan():
    given = made(grad=True)
    clean, unlisted = expected_of(given), np.setdiff1d(np.arange(60), given["indices"][0])
    given["kv"][0, unlisted] = np.nan
    found = expected_of(given)
    assert len(unlisted) and found.keys() == clean.keys()
    np.testing.assert_array_equal(found["dkv"], clean["dkv"])


BUGS = {
    **dict.fromkeys(("unused-as-key-0", "unused-as-last-key", "unused-as-zeros"), ()),
    **dict.fromkeys(("list-cut-short", "list-tail-dropped", "repeats-counted-once"), ()),
    **dict.fromkeys(("other-querys-list", "causal-ignored", "sinks-dropped"), ()),
    "indices-as-batch-offsets": (),
    "indices-as-cache-rows": {"layout_kv": "PA_BBND"},
    "backward-dkv-without-dv": {"grad": True},
    "backward-delta-dropped": {"grad": True},  # which reaches dsinks too
}


def causes(given, outputs):
    found = LATENT_OP.explain(outputs, LATENT_OP.call(given))
    return [cause.name for cause in found.causes], found.unexplained


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_named(bug):
    given = made(**dict(BUGS[bug]))
    assert causes(given, outputs_of(given, bug)) == ([bug], [])


def test_wrong_gradients_are_searched_past_the_faults_that_fit_no_such_call():
    given = made(grad=True, window=(30, 0), seqused_q=[6, 5])
    outputs = {name: x for name, x in expected_of(given).items() if name in ("out", "dq")}
    assert causes(given, outputs | {"dq": outputs["dq"][:, :, ::-1]}) == ([], ["dq"])


def test_misread_positions_are_named():
    given = made(layout="TND")
    keys = given["indices"]
    for name, indices in (("ignored", None), ("off-by-one", np.where(keys < 0, keys, keys + 1))):
        out = expected_of(given | {"indices": indices})["out"].astype(np.float16)
        assert causes(given, {"out": out}) == ([f"indices-{name}"], [])


def test_a_check_differentiates_the_kernel_and_says_what_it_cannot_see():
    tensors, rest = positional(made(grad=True))
    rest = {name: x for name, x in rest.items() if not name.startswith("layout")}
    verdict = lab.check_latent_attention(sparse.attention, *tensors, **rest)
    assert verdict.ratios.keys() == set(LATENT_OP.outputs) and not verdict.blind_to
    with pytest.raises(AssertionError, match="dkv"):
        faulty = functools.partial(sparse.attention, bug="backward-dkv-without-dv")
        lab.check_latent_attention(faulty, *tensors, **rest)
    del rest["dout"], rest["sinks"], rest["return_lse"]
    tensors[2] = np.ones_like(tensors[2])
    with pytest.warns(lab.BlindPassWarning):
        verdict = lab.check_latent_attention(
            sparse.attention(*tensors, **rest)[0], *tensors, **rest
        )
    assert {"indices", "list-owner", "list-tail", "repeated-keys", "unused-entries"} <= {
        *verdict.blind_to
    }


@pytest.mark.parametrize("seed", SEEDS[:12])
def test_every_cut_is_a_case_and_unpacking_keeps_the_result(seed):
    recipe = sparse_recipe(seed)
    given = recipe.params | recipe.inputs()
    for cut in (
        shrinkers.fewer_sequences,
        shrinkers.fewer_tokens,
        shrinkers.shorter_lists,
        shrinkers.smaller_head_dim,
    ):
        for smaller in cut(AttentionCall(given)):
            cases.from_tensors("x", recipe.op, smaller.stored())
    whole, padded = AttentionCall(given), shrinkers._padded(AttentionCall(given))
    outs = [
        [x.rows("out", expected_of(x.stored())["out"], b, 0) for b in range(x.batch)]
        for x in (whole, padded)
    ]
    np.testing.assert_allclose(*map(np.concatenate, outs), atol=1e-12)


def test_a_mismatch_shrinks_to_the_entries_that_show_it():
    def failure(recipe):
        given = recipe.params | recipe.inputs()
        if "indices" not in given:
            return None
        cut = np.where(np.cumsum(given["indices"] < 0, -1), -1, given["indices"])
        outs = (expected_of(x)["out"] for x in (given, given | {"indices": cut}))
        return None if np.allclose(*outs) else shrink.Failure("it differs")

    whole = cases.from_tensors("x", "latent_attention", made(layout="TND", layout_kv="PA_BBND"))
    state = shrink.Shrunk(whole, failure(whole))
    list(shrink.shrink(state, failure, 60))
    assert state.recipe.tensors["indices"].tolist() == [[[-1, 0]]]
    assert state.recipe.tensors.keys() == {"q", "kv", "indices"}


def test_files_with_ascends_names_and_shapes_are_added(tmp_path):
    given = made(sinks=False)
    names = {
        "query": "q",
        "key": "kv",
        "query_rope": "q_rope",
        "key_rope": "k_rope",
        "seqused_kv": "seqused_kv",
    }
    theirs = {name: given[ours] for name, ours in names.items()}
    theirs |= {"sparse_indices": given["indices"][:, :, None], "out": outputs_of(given)["out"]}
    np.savez(tmp_path / "x.npz", **theirs)
    oplab(
        "add",
        tmp_path / "x.npz",
        "--store",
        tmp_path / "s",
        "--causal",
        f"--scale={given['scale']}",
    )
    assert oplab("compare", tmp_path / "s", "--json").by("backend")["imported"]["verdict"] == "pass"


NEWER = [{"indices": 4}, {"rope_dim": 0}, {"sinks": True}, {"window": (3, 0)}, {"grad": True}]


@pytest.mark.parametrize("options", [{}, *NEWER, {"kv_dtype": "fp8", "kv_scales": "block"}])
def test_what_a_release_would_misjudge_has_the_newer_format(options, tmp_path):
    store = store_of(tmp_path, cases.attention("x", 1, 2, 1, 2, 9, 16, **{"rope_dim": 8} | options))
    assert store.read_case("x").format_version == (3 if options else 1)
