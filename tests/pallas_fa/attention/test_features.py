"""Each feature of the contract, on every backend."""

import jax
import numpy as np
import pytest

import pallas_fa
from tests.pallas_fa.attention.cases import FP8, FP16, make_case
from tests.pallas_fa.attention.harness import BACKENDS, assert_same_bits, judge

# name: (query lengths, key lengths, options). Lengths grow on hardware, except a decode's 1.
FEATURES = {
    "plain": ([70], [150], {"dtype": FP16, "grad": True}),
    "causal-gqa-bnsd": ([130], [130], {"causal": True, "layout": "BNSD", "grad": True}),
    "mixed-layouts": ([40, 9], [33, 140], {"layout": "BNSD", "layout_kv": "BSND", "slack": 3}),
    "ragged": (
        [66, 0, 1, 5],
        [70, 4, 140, 0],
        {"layout": "TND", "causal": True, "slack": 2, "with_sinks": True, "grad": True},
    ),
    "window-offset": ([90], [200], {"window": (20, 7), "q_offset": 60, "layout_out": "BNSD"}),
    "prefix-softcap": (
        [50, 50],
        [60, 60],
        {"causal": True, "prefix": np.array([40, 0]), "softcap": 2.0, "grad": True},
    ),
    "dense-mask": ([33, 20], [70, 131], {"mask_axes": "BNQK", "scale": -0.2, "grad": True}),
    "paged-decode": ([1, 1], [300, 17], {"layout_kv": "PA_ND", "heads": (8, 2)}),
    "paged-mixed-batch": (
        [70, 1],
        [100, 150],
        {"layout": "TND", "layout_kv": "PA_BNBD", "page_size": 48, "causal": True},
    ),
    "padded-decode": (
        [1, 2, 0],
        [700, 9, 5],
        {"layout": "TND", "layout_kv": "PA_ND", "dims": (128, 128), "with_sinks": True},
    ),
    "short-first-tile": ([256], [256], {"heads": (3, 3), "causal": True}),
    "paged-nz": ([3], [50], {"layout_kv": "PA_NZ", "page_size": 32, "mask_axes": "K"}),
    "paged-nz-tokens": ([1], [50], {"layout_kv": "PA_NZ_TOKENS", "dims": (72, 72)}),
    "dims-192-128": ([20], [70], {"dims": (192, 128), "causal": True}),
    "dims-256": ([20], [70], {"dims": (256, 256), "scale": 0.0}),
    "window-gradients": ([260], [260], {"causal": True, "window": (70, None), "grad": True}),
    "dims-odd": ([20], [70], {"dims": (21, 5), "grad": True}),
}
# Variants that only select other code in a compiled kernel.
ON_HARDWARE = {
    f"dims-{d}-{dv}-{name}": (*lengths, {"dims": (d, dv), "heads": (4, 2), "causal": True, **more})
    for d, dv in ((64, 64), (72, 72), (128, 128), (192, 128), (256, 256))
    for name, lengths, more in (
        ("train", ([150, 150], [150, 150]), {"grad": True}),
        ("decode", ([1, 1], [2000, 2000]), {}),
        ("serve", ([90, 1, 1], [200, 900, 3]), {"layout": "TND", "layout_kv": "PA_ND"}),
    )
}
# More tiles than a GPU has cores, far fewer, and each way to split a decode that needs no plan.
_TRAINING = {"heads": (32, 16), "causal": True, "grad": True}
ON_HARDWARE |= {
    "many-tiles": ([40] * 12, [40] * 12, _TRAINING),
    "many-window-tiles": ([130] * 2, [130] * 2, _TRAINING | {"window": (300, None)}),
    "many-wide-tiles": ([40] * 4, [40] * 4, _TRAINING | {"dims": (256, 256)}),
    "paired-rounds": ([350], [350], _TRAINING | {"heads": (8, 8)}),
    "few-long-tiles": ([150], [150], _TRAINING | {"heads": (16, 1), "window": (700, None)}),
    "few-long-rows": ([20], [900], {"heads": (2, 2)}),
    "rows-beyond-l2": ([12], [7000], {"heads": (16, 4), "dims": (128, 128), "slack": 1}),
    "many-ragged-tiles": (*[[90, 3, 50, 0, 70, 20]] * 2, _TRAINING | {"layout": "TND"}),
}
ON_HARDWARE |= {
    f"decode-{batch}": (
        [1] * batch,
        [keys, *range(batch - 1)],
        {"heads": (12, 4), "dims": (128, 128), "layout_kv": "PA_ND", "with_sinks": True},
    )
    for batch, keys in ((2, 900), (7, 300), (15, 200), (40, 100), (300, 150))
}
_PAGED = {"layout_kv": "PA_ND", "causal": True, "heads": (8, 2)}
NOT_ON_TPU = {
    "dims-512": ([20], [70], {"dims": (512, 512), "causal": True, "with_sinks": True}),
    "pages-of-1": ([1, 3], [70, 9], _PAGED | {"page_size": 1, "window": (50, None)}),
}
ON_GPU = {
    "dims-512-train": ([150] * 2, [150] * 2, {"dims": (512, 512), "heads": (8, 1), "causal": True}),
    "dims-512-decode": ([1, 1], [2000, 30], _PAGED | {"dims": (512, 512), "softcap": 3.0}),
    "dims-320-64": ([90, 1], [200, 900], _PAGED | {"dims": (320, 64), "layout": "TND"}),
    "dims-64-400": ([33], [70], {"dims": (64, 400), "layout": "BNSD", "window": (100, 7)}),
    "pages-of-1-prefill": ([90, 1], [200, 90], _PAGED | {"page_size": 1, "dims": (128, 128)}),
    "pages-of-1-dims-512": ([1, 3], [200, 9], _PAGED | {"page_size": 1, "dims": (512, 512)}),
    "dims-512-fp8": ([70], [140], {"dims": (512, 512), "kv_dtype": FP8, "causal": True}),
    "pages-of-5-fp8": ([1, 1], [300, 17], _PAGED | {"page_size": 5, "kv_dtype": FP8}),
    "pages-of-24-nz": ([3], [50], _PAGED | {"page_size": 24, "layout_kv": "PA_NZ"}),
    "pages-of-2000": ([3], [500], _PAGED | {"page_size": 2000, "layout_kv": "PA_BNBD"}),
    "pages-of-1-latent": (
        [1, 2],
        [200, 17],
        _PAGED | {"page_size": 1, "heads": (16, 1), "dims": (512, 512), "rope_dim": 64},
    ),
}


def features_of(backend):
    features = FEATURES | ON_HARDWARE if backend.full_size else FEATURES
    if backend.name == "tpu":
        return features
    return features | NOT_ON_TPU | (ON_GPU if backend.full_size else {})


ROWS = [
    backend.param(*feature, id=name)
    for backend in BACKENDS
    for name, feature in features_of(backend).items()
]


@pytest.mark.parametrize(("backend", "q_lengths", "kv_lengths", "options"), ROWS)
def test_feature_agrees_with_the_reference(backend, q_lengths, kv_lengths, options):
    growth = backend.size(1, 1, 9)
    lengths = ([n if n == 1 else n * growth for n in side] for side in (q_lengths, kv_lengths))
    backend.check(make_case(*lengths, **options))


def test_a_plan_made_under_jit_serves_a_call_without_lse(backend):
    case = make_case([1, 1], [backend.size(520, 520, 40000), 30], layout_kv="PA_ND", causal=True)
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (case.q, case.k, case.v)]

    @jax.jit
    def step(q, k, v, seqused_kv):
        keywords = case.keywords | {"seqused_kv": seqused_kv}
        plan = pallas_fa.plan_attention(*shapes, cores=backend.size(3, 3, None), **keywords)
        return backend.attend(q, k, v, plan=plan, **keywords)

    judge({"out": step(case.q, case.k, case.v, case.keywords["seqused_kv"])}, case)


def test_deterministic_gradients_have_the_same_bits_every_time(compiled):
    n = compiled.size(0, 200, 2000)
    case = make_case([n, n], [n, n], heads=(8, 2), causal=True, grad=True, deterministic=True)
    first = compiled.check(case)
    for _ in range(3):
        assert_same_bits(compiled.run(case), first)


@pytest.mark.parametrize(
    ("q_lengths", "kv_lengths", "layout"),
    [([0, 0], [5, 5], "BSND"), ([3, 3], [0, 0], "BNSD"), ([2, 1], [0, 0], "TND")],
)
def test_an_empty_axis(compiled, q_lengths, kv_lengths, layout):
    case = make_case(q_lengths, kv_lengths, layout=layout, with_sinks=True, grad=True)
    compiled.check(case)


def test_an_empty_batch(compiled):
    q = np.zeros((0, 3, 2, 64), FP16)
    out, lse = compiled.attend(q, q, q, return_lse=True)
    assert (out.shape, lse.shape) == (q.shape, (0, 2, 3))


@pytest.mark.parametrize("layout_kv", ["TND", "PA_ND"])
def test_traced_values_out_of_range_stay_in_bounds_and_spare_other_sequences(backend, layout_kv):
    case = make_case([20, 5, 5], [40, 30, 30], layout="TND", layout_kv=layout_kv, causal=True)
    wild = {
        "cu_seqlens_q": [0, 20, 2**31 - 1, -(2**31)],
        "seqused_kv": [40, 2**31 - 1, -7],
        "q_offset": [20, 2**31 - 1, -(2**31)],
    }
    if layout_kv == "TND":
        wild["cu_seqlens_kv"] = [0, 40, 10**9, -5]
    else:
        wild["block_table"] = case.keywords["block_table"].copy()
        wild["block_table"][1:] = [[10**9], [-3]]
    k, v = (np.where(x == x, x, np.ones_like(x)) for x in (case.k, case.v))
    call = jax.jit(lambda wild: backend.attend(case.q, k, v, **case.keywords | wild))
    out = np.array(call({name: np.array(x, np.int32) for name, x in wild.items()}))
    assert np.isfinite(out.astype(np.float32)).all()
    out[20:] = 0
    case.keywords["seqused_q"] = np.array([20, 0, 0])
    judge({"out": out}, case)
