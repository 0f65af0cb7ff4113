import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lab
from tests.lab.kernels.with_numpy import right
from tests.lab.workbench import small

LONG_CASE = """
import resource, sys, numpy as np, lab, pallas_fa
q, k, v = lab.cases.attention("long", 1, 1, 1, 32768, 32768, 128, dtype="bf16").inputs().values()
out = pallas_fa.flash_attention(q, k, v, causal=True, backend="xla")
lab.check_attention(out, q, k, v, causal=True, sample_rows=int(sys.argv[1]))
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def test_one_line_checks_a_kernel_or_its_outputs():
    inputs = small().inputs()
    assert lab.check_attention(right, **inputs).ratios["out"] < 1
    assert lab.check_attention(right(**inputs), **inputs).passed
    with pytest.raises(AssertionError, match=r"out is wrong in \d+ of 48 rows"):
        lab.check_attention(lambda q, k, v, causal: right(q, k, v), **inputs, causal=True)


def test_a_kernel_cannot_pass_by_overwriting_its_inputs():
    def cheats(q, k, v):
        v[:] = 0
        return np.zeros_like(q)

    with pytest.raises(AssertionError):
        lab.check_attention(cheats, **small().inputs())


def test_one_line_checks_a_router():
    logits = np.array([[0, 2, 1, -1]], np.float32)
    weights = 1 / (1 + np.exp(-logits[:, [1, 2]]))
    results = (weights / weights.sum(), np.array([[1, 2]]), np.zeros((1, 0)))
    assert lab.check_route(lambda *_: results, logits, None, 2).passed
    with pytest.raises(AssertionError, match="indices are wrong"):
        lab.check_route(results, logits, np.array([9, 0, 0, 0], np.float32), 2)


def test_the_reference_matches_the_textbook_formula_and_its_derivative():
    inputs = small(dtype="float32", sinks=True, lse_grad=True).inputs()

    def textbook(q, k, v, sinks):
        scores = 2 * jnp.tanh(jnp.einsum("bind,bjd->bnij", q, k[:, :, 0]) / 4 / 2)
        weights = jnp.exp(scores) * np.tri(24, 40, 16)
        total = weights.sum(-1) + jnp.exp(sinks)[:, None]
        return jnp.einsum("bnij,bjd->bind", weights / total[..., None], v[:, :, 0]), jnp.log(total)

    def both(arrays):
        results, pull_back = jax.vjp(textbook, *(arrays[n] for n in ("q", "k", "v", "sinks")))
        return *results, *pull_back((arrays["dout"], arrays["dlse"]))

    with jax.enable_x64():
        exact = jax.jit(both)({name: x.astype(np.float64) for name, x in inputs.items()})
    ours = lab.reference.attention(**inputs, causal=True, softcap=2.0)
    for name, value in zip(("out", "lse", "dq", "dk", "dv", "dsinks"), exact, strict=True):
        np.testing.assert_allclose(ours[name], np.asarray(value), atol=1e-12, err_msg=name)


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB only on Linux")
@pytest.mark.parametrize("rows", [256, pytest.param(32768, marks=pytest.mark.slow)])
def test_the_reference_and_xla_take_32768_tokens_within_2_gib(rows, repository):
    # Through a shell that forks, since a process inherits its parent's peak across exec.
    command = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", LONG_CASE, str(rows)]
    variables = os.environ | {"JAX_PLATFORMS": "cpu", "OPENBLAS_NUM_THREADS": "1"}
    peak = subprocess.check_output(command, cwd=repository, env=variables)
    assert int(peak) < 2 * 2**30


def test_what_the_keywords_ask_for_must_be_there():
    inputs = small().inputs()
    out = lab.reference.attention(**inputs)["out"]
    with pytest.raises(AssertionError, match="it gave no lse, dq, dk, dv"):
        lab.check_attention(out, **inputs, dout=inputs["q"], return_lse=True)
    logits = np.array([[0, 2, 1, -1]], np.float32)
    routed = lab.reference.route(logits, None, 2)
    with pytest.raises(AssertionError, match="it gave no routed_weights"):
        lab.check_route({"indices": routed["indices"]}, logits, None, 2)
    with pytest.raises(AssertionError, match="it gave no dlogits"):
        lab.check_route(routed, logits, None, 2, drouted_weights=logits[:, :2])


def test_a_blind_pass_warns_at_the_callers_line():
    logits = np.array([[3, 2, 1, 0]], np.float32)
    with pytest.warns(lab.BlindPassWarning, match="blind to order") as caught:
        lab.check_route(lab.reference.route(logits, None, 2), logits, None, 2)
    assert caught[0].filename == __file__
