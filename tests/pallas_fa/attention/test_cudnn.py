"""The cudnn backend agrees with the reference, or refuses by name."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

from pallas_fa import _jax_compat, backends, flash_attention
from tests.pallas_fa.attention.cases import FP16, make_case, random_options
from tests.pallas_fa.attention.harness import judge

on_gpu = pytest.mark.skipif(not backends.available("cudnn"), reason="no NVIDIA GPU")
TAKEN = {
    "gqa": ([201] * 2, [334] * 2, {"heads": (8, 2), "dims": (128, 128)}),
    "causal-odd": ([333], [333], {"causal": True, "dims": (72, 72), "dtype": FP16}),
    "window": ([300] * 2, [300] * 2, {"window": (70, 0), "layout": "BNSD", "layout_kv": "BSND"}),
    "diagonal": ([65], [65], {"window": (0, 0), "layout_out": "BNSD"}),
    "wide-window": ([64], [64], {"causal": True, "window": (500, None), "q_offset": 0}),
    "decode": ([1] * 3, [778] * 3, {"causal": True, "heads": (4, 4)}),
    "two-keys": ([1], [2], {}),
    "sharp": ([130], [130], {"scale": 30.0, "causal": True}),
}


def attend(case):
    def forward(*qkv):
        return flash_attention(*qkv, backend="cudnn", **case.keywords)

    if case.dout is None:
        return {"out": forward(case.q, case.k, case.v)}
    case.dlse = None
    out, pull_back = jax.vjp(forward, case.q, case.k, case.v)
    return dict(zip(("out", "dq", "dk", "dv"), (out, *pull_back(case.dout)), strict=True))


@on_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("name", TAKEN)
def test_agrees_with_the_reference(name):
    *lengths, options = TAKEN[name]
    case = make_case(*lengths, grad=True, **options)
    judge(attend(case), case)


@on_gpu
@pytest.mark.gpu
def test_a_row_whose_lse_is_too_large_to_keep_gives_nan_gradients():
    case = make_case([4], [4], grad=True)
    case.q[0, 0], case.k[:] = 2**12, 2**12
    case.q[0, 1:] = 0
    dq = np.float32(attend(case)["dq"])
    assert np.isnan(dq[0, 0]).all()
    assert np.isfinite(dq[0, 1:]).all()


@on_gpu
@pytest.mark.gpu
def test_the_shared_random_cases_agree_or_are_refused():
    taken = 0
    for seed in range(160):
        options = random_options(np.random.default_rng(seed), 200, 2)
        if seed % 2:  # few would be taken otherwise
            options |= dict.fromkeys(("softcap", "with_sinks", "mask_axes", "prefix", "q_offset"))
            options |= {"deterministic": False, "slack": 0, "max_seqlen_kv": None}
            options["q_lengths"] = options["kv_lengths"] = [max(options["q_lengths"])]
        case = make_case(**options)
        try:
            outputs = attend(case)
        except ValueError as error:
            assert "backend='cudnn' cannot run" in str(error)
        else:
            judge(outputs, case)
            taken += 1
    assert taken


@pytest.mark.parametrize(
    ("queries", "options", "reason"),
    [
        (8, {"return_lse": True}, "return_lse"),
        (8, {"softcap": 5.0}, "softcap"),
        (8, {"slack": 2}, "seqused_q"),
        (8, {"causal": True, "q_offset": 1}, "q_offset"),
        (8, {"causal": True, "prefix": 3}, "prefix"),
        (4, {"causal": True}, "as many queries as keys"),
        (1, {"causal": True, "window": (2, None)}, "as many queries as keys"),
        (1, {"causal": True, "q_offset": 0}, "q_offset"),
        (8, {"window": (2, None)}, "ends at the query"),
        (8, {"layout": "TND"}, "layout_kv='TND'"),
        (8, {"dims": (64, 32)}, "one head dim"),
        (8, {"scale": -1.0}, "scale=-1.0"),
        (8, {"dtype": np.float32}, "float32"),
    ],
)
def test_refuses_by_name(queries, options, reason):
    with pytest.raises(ValueError, match=f"backend='cudnn' cannot run .*{reason}"):
        attend(make_case([queries], [8], **options))


@pytest.mark.parametrize("return_lse", [False, True])
def test_auto_trains_on_cudnn_on_an_a100_unless_the_lse_is_wanted(monkeypatch, return_lse):
    a100 = SimpleNamespace(platform="gpu", device_kind="A100", compute_capability="8.0")
    monkeypatch.setattr(backends, "_default_device", lambda: a100)
    monkeypatch.setattr(backends, "_warn_once", lambda *_: None)
    monkeypatch.setattr(_jax_compat.cudnn_attention(), "check_cudnn_version", lambda: 91900)

    def loss(x):
        results = flash_attention(x, x, x, causal=True, return_lse=return_lse)
        return sum(each.sum() for each in jax.tree.leaves(results))

    x = jax.ShapeDtypeStruct((1, 22, 2, 24), "bfloat16")
    traced = jax.jit(jax.value_and_grad(loss)).trace(x)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("__cudnn$fmhaSoftmaxBackward" in text) != return_lse
    assert ("stablehlo.while" in text) == return_lse  # the xla backend's loops


@pytest.mark.parametrize(
    ("capability", "version", "reason"),
    [
        ("10.3", 91002, "10.3 needs cuDNN 9.11, and 9.10 is installed"),
        ("10.0", 90501, "10.0 needs cuDNN 9.7, and 9.5 is installed"),
        ("8.0", None, "cuDNN is not installed"),
    ],
)
def test_auto_falls_back_from_an_old_cudnn(monkeypatch, capability, version, reason):
    def installed():
        if version is None:
            raise RuntimeError("cuDNN is not detected.")
        return version

    card = SimpleNamespace(platform="gpu", device_kind="card", compute_capability=capability)
    monkeypatch.setattr(backends, "_default_device", lambda: card)
    monkeypatch.setattr(_jax_compat.cudnn_attention(), "check_cudnn_version", installed)
    x = np.ones((1, 6, 1, 8), FP16)
    with pytest.raises(ValueError, match=f"backend='cudnn' cannot run .*{reason}"):
        flash_attention(x, x, x, backend="cudnn")
    with pytest.warns(UserWarning, match=reason):
        traced = jax.jit(lambda x: flash_attention(x, x, x)).trace(x)
    assert "cudnn$" not in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.skipif(backends.available("cudnn"), reason="there is an NVIDIA GPU")
@pytest.mark.parametrize("name", TAKEN)
def test_a_call_that_it_takes_asks_for_the_device(name):
    *lengths, options = TAKEN[name]
    with pytest.raises(RuntimeError, match="needs an NVIDIA GPU of compute capability 8"):
        attend(make_case(*lengths, **options))
