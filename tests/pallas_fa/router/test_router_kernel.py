"""What the shared suite cannot see of the GPU kernel: its tilings, its launch and its guards."""

import dataclasses
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lab
from pallas_fa import backends, route
from pallas_fa._gpu import threads
from pallas_fa.router import gpu
from pallas_fa.router.gpu.tiling import choose_tiling
from pallas_fa.router.problem import Spec
from tests import jax_internals

SPECS = [
    Spec(256, 8, shared=1),
    Spec(130, 11, shared=2),
    Spec(256, 8, groups=8, top_groups=4),
    Spec(12, 2, scoring="softmax", renormalize=False),
]


def keywords(spec):
    return {
        "n_shared": spec.shared,
        "scoring": spec.scoring,
        "renormalize": spec.renormalize,
        "n_groups": spec.groups,
        "top_groups": spec.top_groups,
    }


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: f"{spec.experts}-{spec.groups}")
def test_large_batch_tilings_in_the_interpreter(awkward_rows, spec):
    rng = np.random.default_rng(2)
    tiling = choose_tiling(spec, 1 << 20)
    rows = awkward_rows(rng, spec.experts + spec.shared, np.float16)
    logits = np.resize(rows, (tiling.rows + 13, rows.shape[1]))
    bias = np.float32(rng.normal(size=spec.experts).round() / 4)
    outputs = jax.jit(lambda *args: gpu.forward(spec, *args, None, True, tiling))(logits, bias)
    lab.check_route(outputs, logits, bias, spec.k, **keywords(spec))
    assert not jax_internals.races_found("gpu")


@pytest.mark.parametrize(
    "spec",
    [
        Spec(256, 8, groups=8, top_groups=4),
        Spec(66, 5, 1, groups=3),
        Spec(64, 3, 2, groups=32, top_groups=7),
    ],
    ids=lambda spec: f"{spec.experts}-{spec.groups}",
)
def test_groups_in_registers_in_the_interpreter(awkward_rows, spec):
    logits = awkward_rows(np.random.default_rng(3), spec.experts + spec.shared, np.float16)
    assert choose_tiling(spec, len(logits)).group_lanes
    outputs = route(logits, None, spec.k, backend="gpu", interpret=True, **keywords(spec))
    lab.check_route(outputs, logits, None, spec.k, **keywords(spec))


def test_every_shape_gets_a_tiling_that_fits():
    for experts, shared, k, groups, tokens in itertools.product(
        range(1, 1025), (0, 1), (1, 32), (1, 2), (1, 3000, 10_000, 1 << 20)
    ):
        if experts % groups:
            continue
        tiling = choose_tiling(Spec(experts, k, shared, groups=groups), tokens)
        assert experts % tiling.vec_size == shared % tiling.vec_size == 0
        assert tiling.lanes <= tiling.score_lanes <= 32 and experts / tiling.lanes <= 64
        if tiling.chunk == 1:
            assert tiling.score_lanes == tiling.lanes and (groups > 1) == bool(tiling.group_lanes)
        else:
            assert tiling.chunk % tiling.lanes == tiling.chunk % threads.MAX_VEC_SIZE == 0
            assert tiling.rows * tiling.pitch(experts) * 4 <= 48 * 1024


@pytest.mark.parametrize("tokens", [1, 20_011])
@pytest.mark.parametrize(
    ("spec", "dtype"), list(zip(SPECS, ["float16", "bfloat16", "float32", "bfloat16"], strict=True))
)
def test_lowers_for_cuda_to_one_call_on_the_logits_as_given(spec, dtype, tokens):
    def call(logits, bias, scale):
        return route(logits, bias, spec.k, global_scale=scale, backend="gpu", **keywords(spec))

    shapes = [
        jax.ShapeDtypeStruct((tokens, spec.experts + spec.shared), dtype),
        jax.ShapeDtypeStruct((spec.experts,), "float32"),
        jax.ShapeDtypeStruct((1,), dtype),
    ]
    text = jax.jit(call).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
    # An empty shared_weights is a constant with no elements.
    work = [line for line in text.splitlines() if "x0x" not in line or "custom_call" in line]
    operations = re.findall(
        r"stablehlo\.(?!constant|optimization)\w+(?: @mosaic_gpu)?", "\n".join(work)
    )
    assert operations == ["stablehlo.custom_call @mosaic_gpu"]


@pytest.mark.gpu
@pytest.mark.skipif(not backends.available("gpu"), reason="no H100")
def test_rows_past_32_bit_offsets(normal_inputs):
    last, bias = normal_inputs(50, 1024, 1)
    logits = jnp.pad(last, ((2**22, 0), (0, 0)))
    outputs = route(logits, bias, 8, n_shared=1, backend="gpu")
    lab.check_route([x[2**22 :] for x in outputs], last, bias, 8, n_shared=1)


@dataclasses.dataclass(frozen=True)
class Copy:
    """Two blocks that each copy a row, `stride` rows apart and `shift` columns along."""

    stride: int
    shift: int

    def __call__(self, source, target):
        row = threads.constant([0]) + jax.lax.axis_index("block") * self.stride
        columns = threads.thread_index()
        values = threads.load(source, (row, columns + self.shift))
        threads.store(target, (row, columns), values, block_rows=1)

    def run(self):
        x = jnp.ones((2, threads.THREADS))
        return np.asarray(threads.kernel(self, "copy", True, 2, out_type=x)(x))


def test_the_interpreter_sees_blocks_that_collide():
    try:
        Copy(stride=0, shift=0).run()
    except jax.errors.JaxRuntimeError as error:  # jax 0.12 raises; 0.11 only records it
        assert "RACE DETECTED" in str(error)
        jax_internals.reset_interpreter("gpu")
    else:
        assert jax_internals.races_found("gpu")


def test_the_interpreter_sees_a_read_out_of_bounds():
    with pytest.raises(Exception, match="Out-of-bounds read"):
        Copy(stride=1, shift=1).run()
    jax_internals.reset_interpreter("gpu")
