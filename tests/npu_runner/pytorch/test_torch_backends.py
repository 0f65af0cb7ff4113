"""One process for each backend runs every case; each test then judges one stored run."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import lab
from npu_runner.store import Store
from tests.pallas_fa.attention.cases import BF16, FP16, make_case, random_options
from tests.pallas_fa.router.conftest import awkward_logits

NAMED = {
    "plain": ([130, 130], [200, 200], {"heads": (4, 2), "dtype": FP16, "grad": True}),
    "square-causal": ([300], [300], {"causal": True, "layout": "BNSD", "grad": True}),
    "bottom-right": ([2], [16], {"causal": True, "grad": True}),
    "top-left": ([40], [70], {"causal": True, "q_offset": 0, "grad": True}),
    "rows-with-no-key": ([40], [20], {"causal": True, "with_sinks": True, "grad": True}),
    "right-window": ([90], [20], {"window": (None, 30), "grad": True}),
    "ragged": ([5, 0, 70], [9, 3, 70], {"layout": "TND", "window": (7, 0), "grad": True}),
    "paged": ([1, 1, 1], [0, 19, 40], {"layout_kv": "PA_ND", "causal": True}),
    "long-sums": ([256], [256], {"heads": (16, 1), "dtype": FP16, "causal": True, "grad": True}),
    "mla": ([64], [64], {"dims": (192, 128), "causal": True, "grad": True}),
    "float32": ([33], [65], {"dtype": np.float32, "causal": True, "grad": True}),
    "softcap": ([33], [65], {"softcap": 2.0, "grad": True}),
    "no-keys-at-all": ([3], [0], {"slack": 2, "with_sinks": True, "grad": True}),
    "many-blocks": ([3000], [3100], {"heads": (1, 1), "window": (99, 9), "grad": True}),
}
RANDOM = [f"random-{seed}" for seed in range(60)]
ROUTERS = [f"router-{seed}" for seed in range(16)]


def attention_arguments(name):
    if name in NAMED:
        *lengths, options = NAMED[name]
        case, with_dlse = make_case(*lengths, **options), name == "no-keys-at-all"
    else:
        seed = RANDOM.index(name)
        case = make_case(**random_options(np.random.default_rng(seed), 150, 3), seed=seed)
        with_dlse = seed % 3 == 0
    cotangents = {"dout": case.dout, "dlse": case.dlse if with_dlse else None}
    return {"q": case.q, "k": case.k, "v": case.v, **case.keywords, **cotangents}


def left_padded():
    """As model code writes it: the first 8 rows have only keys under a finite bias."""
    case, (i, j) = make_case([64], [64], grad=True), np.ogrid[:64, :64]
    bias = np.where((j <= i) & (j >= 8), 0, -1e9).astype(np.float32)
    return {"q": case.q, "k": case.k, "v": case.v, "dout": case.dout, "bias": bias}


def router_arguments(name):
    seed = ROUTERS.index(name)
    rng = np.random.default_rng(seed)
    softmax, groups, dtype = seed % 5 == 1, (1, 4)[seed % 2], (FP16, BF16, np.float32)[seed % 3]
    experts, k, shared = 4 * int(rng.integers(4, 70)), int(rng.integers(1, 9)), seed % 3
    shared *= not softmax
    logits = awkward_logits(rng, experts + shared, dtype)
    if seed % 4 == 3:
        logits = (2 * rng.normal(size=logits.shape)).astype(dtype)[: 0 if seed == 15 else None]
    return {
        "logits": logits,
        "bias": None if seed % 4 == 2 else np.float32(rng.normal(size=experts) / 10),
        "k": k,
        "n_shared": shared,
        "route_scale": 1.5,
        "global_scale": np.float16([0.75]) if seed % 4 == 0 else 2.0,
        "scoring": "softmax" if softmax else "sigmoid",
        "renormalize": seed % 7 not in (3, 6),
        "n_groups": groups,
        "top_groups": min(groups, 2),
        "dout": rng.normal(size=(len(logits), k)).astype(dtype) if seed % 4 == 3 else None,
        "dshared": rng.normal(size=(len(logits), shared)).astype(dtype) if seed == 11 else None,
    }


def write(store, name, op, arguments):
    arrays = {key: x for key, x in arguments.items() if isinstance(x, np.ndarray)}
    params = {key: x for key, x in arguments.items() if key not in arrays and x is not None}
    store.write_case(name, op, params, arrays)


# 20 cached keys with v = 0..19, a root with 20, and five children with 30.
STAR = {
    "q": np.zeros((1, 6, 1, 16), np.float32),
    "k": np.zeros((1, 26, 1, 16), np.float32),
    "v": np.float32([*range(21), *[30] * 5]).repeat(16).reshape(1, 26, 1, 16),
    "tree_mask": (np.eye(6, dtype=bool) | (np.arange(6) == 0))[None],
}
TREES = {
    "tree-window": ({"window": (7, 0)}, 18.625),
    "tree-alibi": ({"alibi_slopes": np.float32([0.25])}, 19.568),
}
FAULTY = {
    "unknown-argument": ({"dropout": 0.1}, "unsupported", "dropout"),
    "long-length": ({"seqused_kv": np.int32([9, 999])}, "failed", "seqused_kv"),
    "wrong-layout": ({"layout": "SBH"}, "failed", "'SBH'"),
}


@pytest.fixture(
    scope="module", params=["torch-cpu", pytest.param("torch-cuda", marks=pytest.mark.gpu)]
)
def stored_run(request, tmp_path_factory, run_runner):
    store = Store(tmp_path_factory.mktemp("store"))
    for name in [*NAMED, *RANDOM]:
        write(store, name, "attention", attention_arguments(name))
    for name in ROUTERS:
        write(store, name, "router", router_arguments(name))
    for name, (change, _, _) in FAULTY.items():
        write(store, name, "attention", attention_arguments("plain") | change)
    for name, (options, _) in TREES.items():
        write(store, name, "attention", STAR | options)
    write(store, "left-padded", "attention", left_padded())
    untimed = store.case_names()
    write(store, "timed", "attention", attention_arguments("plain") | {"dout": None})
    common = ("--store", store.root, "--backend", request.param, "--warmup=0")
    jobs = [("--repeats=0", *untimed), ("--repeats=2", "timed")]
    with ThreadPoolExecutor() as pool:
        for process in pool.map(lambda job: run_runner(*common, *job), jobs):
            assert json.loads(process.stdout.splitlines()[-1]) == {"event": "done"}, process.stderr

    def read(name, status="ok"):
        run = store.read_run(name, request.param)
        assert run.status == status, run.reason
        return run, store.read_outputs(store.read_case(name), run) if status == "ok" else None

    return read


@pytest.mark.parametrize("name", [*NAMED, *RANDOM])
def test_attention_agrees_with_the_reference(stored_run, name):
    arguments, (_, outputs) = attention_arguments(name), stored_run(name)
    expected = {"out", "lse"}
    if arguments["dout"] is not None:
        expected |= {"dq", "dk", "dv", *(["dsinks"] if "sinks" in arguments else [])}
    assert set(outputs) == expected
    assert outputs["out"].dtype == arguments["q"].dtype
    lab.check_attention(outputs, **arguments)


@pytest.mark.parametrize("name", ROUTERS)
def test_router_agrees_with_the_reference(stored_run, name):
    arguments, (_, outputs) = router_arguments(name), stored_run(name)
    dout, dshared = arguments.pop("dout"), arguments.pop("dshared")
    assert ("dlogits" in outputs) == (dout is not None)
    lab.check_route(
        outputs, **arguments, drouted_weights=dout, dshared_weights=dshared, ordered_ties=False
    )


@pytest.mark.parametrize("name", TREES)
def test_a_draft_lies_at_its_depth(stored_run, name):
    np.testing.assert_allclose(stored_run(name)[1]["out"][0, 1:], TREES[name][1], atol=1e-3)


def test_rows_under_a_huge_bias_have_the_right_gradients(stored_run):
    lab.check_attention(stored_run("left-padded")[1], **left_padded())


def test_a_run_names_its_kernel_its_repacking_and_its_timer(stored_run):
    plain, paged, softcap = (stored_run(name)[0] for name in ("timed", "paged", "softcap"))
    assert plain.op_called.startswith("aten::_") and plain.notes == []
    widened = "backward in float32" in "".join(stored_run("plain")[0].notes)
    assert widened == (plain.backend == "torch-cpu")
    assert "pages gathered" in paged.notes[0]
    assert "no fused kernel" in softcap.op_called and "softcap" in softcap.notes[0]
    assert plain.timing.timer == {"torch-cpu": "wall", "torch-cuda": "device"}[plain.backend]
    assert len(plain.timing.samples_us) == 2 and min(plain.timing.samples_us) > 0


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_case_is_a_row_with_its_reason(stored_run, name):
    _, status, named = FAULTY[name]
    assert named in stored_run(name, status)[0].reason
