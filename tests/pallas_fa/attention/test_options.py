"""The options of training and of serving, on every backend."""

import jax
import numpy as np
import pytest

from tests.pallas_fa.attention.cases import (
    BF16,
    FP8,
    FP16,
    make_case,
    more_random_options,
    random_options,
)
from tests.pallas_fa.attention.harness import BACKENDS, Backend, judge

DROPOUT = {"dropout_rate": 0.3, "dropout_key": np.uint32([1, 2])}
TRAIN = {"grad": True}
MLA = {"dims": (512, 512), "rope_dim": 64, "heads": (16, 1), "causal": True}
# name: (query lengths, key lengths, options). Lengths grow on hardware, except those up to 8.
OPTIONS = {
    "bias": ([70, 20], [140, 33], TRAIN | {"bias_axes": "BNQK", "softcap": 3.0}),
    "bias-shared": ([40] * 2, [140] * 2, TRAIN | {"bias_axes": "NQK", "bias_dtype": BF16}),
    "bias-keys": ([40] * 2, [70] * 2, TRAIN | {"bias_axes": "BK", "causal": True}),
    "bias-one-head": ([40], [70], TRAIN | {"bias_axes": "QK", "bias_dtype": FP16, "dtype": FP16}),
    "bias-paged": ([3, 3], [150, 20], {"bias_axes": "NK", "layout_kv": "PA_ND"}),
    "alibi": ([130], [150], TRAIN | {"alibi_axes": "N", "layout": "BNSD", "q_offset": 3}),
    "alibi-ragged": ([66, 1], [70, 140], TRAIN | {"alibi_axes": "BN", "layout": "TND"}),
    "alibi-decode": ([1, 1], [300, 17], {"alibi_axes": "N", "layout_kv": "PA_ND"}),
    "documents": ([270], [270], TRAIN | {"documents": 4, "causal": True}),
    "documents-shuffled": ([30, 9], [70, 140], TRAIN | {"documents": "shuffled"}),
    "dropout-key": ([70, 20], [140, 33], TRAIN | DROPOUT | {"causal": True}),
    "dropout-mask": ([40] * 2, [70] * 2, TRAIN | {"dropout_axes": "NQK"}),
    "all-of-training": (
        [70, 50],
        [140, 60],
        TRAIN
        | DROPOUT
        | {"bias_axes": "NQK", "alibi_axes": "BN", "documents": 2, "mask_axes": "BK"}
        | {"window": (90, 9), "softcap": 5.0, "with_sinks": True, "heads": (4, 2)},
    ),
    "bias-repeatable": (
        [70, 50],
        [140, 60],
        TRAIN
        | DROPOUT
        | {"bias_axes": "QK", "alibi_axes": "BN", "documents": 2, "mask_axes": "BK"}
        | {"window": (90, 9), "softcap": 5.0, "heads": (4, 2), "deterministic": True},
    ),
    "int8-channel": (
        [1, 1],
        [300, 17],
        {"kv_dtype": np.int8, "scale_by": ("channel",) * 2, "layout_kv": "PA_NZ", "heads": (8, 2)},
    ),
    "fp8-token": (
        [70, 1],
        [100, 150],
        {"kv_dtype": FP8, "scale_by": ("token",) * 2, "layout": "TND", "layout_kv": "PA_ND"}
        | {"causal": True, "heads": (4, 2), "dims": (128, 128)},
    ),
    "fp8-tensor-head": ([2, 2], [150, 9], {"kv_dtype": FP8, "scale_by": ("tensor", "head")}),
    "int8-mixed": (
        [40],
        [70],
        {"kv_dtype": np.int8, "scale_by": ("token", "channel"), "layout": "BNSD", "dtype": FP16},
    ),
    "fp8-head-wide": (
        [2],
        [140],
        {"kv_dtype": FP8, "scale_by": ("head", "tensor"), "dims": (128, 256)},
    ),
    "int8-channel-wide": (
        [1],
        [140],
        {"kv_dtype": np.int8, "scale_by": ("channel",) * 2, "dims": (128, 128)},
    ),
    "tree": ([5, 3], [130, 2], {"with_tree": True, "layout_kv": "PA_ND", "heads": (4, 2)}),
    "tree-ragged": ([40, 1, 6], [150, 9, 6], {"with_tree": True, "layout": "TND", "causal": True}),
    "latent-decode": ([1, 1], [150, 17], MLA | {"layout_kv": "PA_ND"}),
    "latent-mixed": (
        [9, 1, 3],
        [70, 140, 3],
        MLA | {"layout": "TND", "layout_kv": "PA_BNBD", "with_tree": True, "heads": (5, 1)},
    ),
    "latent-128-heads": ([1, 1], [530, 17], MLA | {"layout_kv": "PA_ND", "heads": (128, 1)}),
    "latent-drafts": ([3], [200], MLA | {"heads": (32, 1), "causal": True}),
    "latent-drafts-ragged": ([2, 0, 1], [70, 5, 140], MLA | {"heads": (128, 1), "layout": "TND"}),
    "latent-fp8": ([2], [140], MLA | {"kv_dtype": FP8, "scale_by": ("token",) * 2}),
    "latent-int8-nz": ([1], [40], MLA | {"kv_dtype": np.int8, "layout_kv": "PA_NZ"}),
}
# The interpreters take seconds a case. CI runs those that together reach every option.
QUICK = ("all-of-training", "fp8-token", "latent-mixed", "latent-128-heads")


def rows():
    for backend in BACKENDS:
        for name, row in OPTIONS.items():
            if not backend.takes(make_case(*row[:2], **row[2])):
                continue  # test_support.py holds each backend to what the docs say it takes
            param = backend.param(*row, id=name)
            slow = [pytest.mark.slow] * (backend.interpret and name not in QUICK)
            yield pytest.param(*param.values, id=param.id, marks=[*param.marks, *slow])


@pytest.mark.parametrize(("backend", "q_lengths", "kv_lengths", "options"), list(rows()))
def test_option_agrees_with_the_reference(backend, q_lengths, kv_lengths, options):
    growth = backend.size(1, 1, 9)
    lengths = ([n if n <= 8 else n * growth for n in side] for side in (q_lengths, kv_lengths))
    backend.check(make_case(*lengths, **options))


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.slow] * (n > 1)) for n in range(40)]
)
def test_random_options_on_compiled_backends(compiled, seed):
    rng = np.random.default_rng(seed)
    options = random_options(rng, compiled.size(None, 300, 1500), 3)
    compiled.check(make_case(seed=seed, **more_random_options(rng, options)))


def test_a_key_drops_the_same_weights_in_a_ragged_batch(backend):
    padded = make_case([20, 7], [30, 140], **DROPOUT)
    ragged = make_case([20, 7], [30, 140], layout="TND", **DROPOUT)
    out, unpacked = backend.run(ragged)["out"], np.zeros_like(padded.q)
    unpacked[0], unpacked[1, :7] = out[:20], out[20:]
    judge({"out": unpacked}, padded)


def test_keys_of_every_kind_drop_their_share_and_differ():
    q, v = np.zeros((2, 64, 2, 64), "f4"), np.tile(np.eye(64, dtype="f4")[:, None], (2, 1, 2, 1))
    keys = (
        jax.random.key(1),
        jax.random.PRNGKey(1),
        jax.random.key(2),
        jax.random.key(1, impl="rbg"),
    )
    typed, legacy, other, rbg = (
        np.asarray(Backend("xla").attend(q, q, v, dropout_rate=0.25, dropout_key=key)) > 0
        for key in keys
    )
    assert (typed == legacy).all()
    independent = 0.75**2 + 0.25**2
    for a, b in ((typed, other), (typed, rbg), typed, typed.transpose(2, 0, 1, 3)):
        assert abs(a.mean() - 0.75) < 0.02 and abs((a == b).mean() - independent) < 0.02
