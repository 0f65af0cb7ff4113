"""One pass through each part of JAX that changes between releases: `make test-newest-jax`.

With the pinned jax, the other tests cover all of this.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lab
import pallas_fa
from pallas_fa import _jax_compat
from tests import jax_internals
from tests.lab.workbench import oplab

pytestmark = pytest.mark.slow


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(jnp.bfloat16)


def cuda_launches(function, *arguments):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    return lowered.as_text().count("custom_call @mosaic_gpu")


def test_the_gpu_kernels_lower_for_cuda():
    attend = functools.partial(pallas_fa.flash_attention, backend="gpu", causal=True)
    q, kv = random(1, 256, 4, 64), random(1, 256, 2, 64)
    gradients = jax.grad(lambda *qkv: attend(*qkv).sum(dtype=jnp.float32), (0, 1, 2))
    assert cuda_launches(gradients, q, kv, kv) >= 2

    def decode(q, cache, table, lengths):
        return attend(q, cache, cache, layout_kv="PA_ND", block_table=table, seqused_kv=lengths)

    table, lengths = np.zeros((2, 64), np.int32), np.ones(2, np.int32)
    assert cuda_launches(decode, random(2, 1, 4, 64), random(9, 16, 2, 64), table, lengths) >= 1
    route = functools.partial(pallas_fa.route, k=4, backend="gpu")
    assert cuda_launches(route, random(32, 64), np.zeros(64, np.float32)) == 1


@pytest.mark.parametrize("backend", ["gpu", "tpu"])
def test_attention_in_the_interpreter(backend):
    q, k, v = random(1, 40, 2, 64), random(1, 70, 1, 64), -random(1, 70, 1, 64)
    out = pallas_fa.flash_attention(q, k, v, causal=True, backend=backend, interpret=True)
    lab.check_attention({"out": np.asarray(out)}, q, k, v, causal=True)
    assert not jax_internals.races_found(backend)


def test_a_call_over_automatic_mesh_axes_stays_sharded():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))
    x = random(2, 16, 2, 16)
    q = jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))
    out = jax.jit(functools.partial(pallas_fa.flash_attention, backend="xla"))(q, q, q)
    assert out.sharding.is_equivalent_to(q.sharding, 4)
    lab.check_attention({"out": np.asarray(out)}, x, x, x)


@pytest.mark.libtpu
def test_attention_compiles_for_a_tpu():
    done = oplab(
        "cycles", "attention", *["--arg", "bf16[1,256,2,128]"] * 3, "--chip", "v6e", "--json"
    )
    assert done.status == 0, done.out
    (row,) = done.rows
    assert 1 < row["microseconds"] < 20 and all(loop["length_known"] for loop in row["loops"]), row


@pytest.mark.libtpu
def test_oplab_cycles_reads_the_compilers_listings():
    (row,) = oplab("cycles", "top_k", "--set", "method=lifted", "--json").rows
    assert row["status"] == "ok" and row["xlu_ops"] >= 16 and row["cycles"] > 8 * 79, row


def test_cudnns_binding_is_where_the_lab_looks():
    assert _jax_compat.cudnn_attention().MaskType.CAUSAL
