"""Attention over a sequence that is cut along a mesh axis."""

import functools
import re

import jax
import numpy as np
import pytest
from jax import P

from pallas_fa import context_parallel_attention, zigzag_order
from pallas_fa.attention.parallel.context import ORDERS, Ring
from tests.pallas_fa.attention.cases import make_case
from tests.pallas_fa.attention.harness import BACKENDS, judge
from tests.pallas_fa.attention.test_large_lse import assert_like_jax, left_padded
from tests.pallas_fa.sharding.meshes import (
    AUTO,
    EXPLICIT,
    make_mesh,
    place,
    run,
    split_case,
    training_step,
)

ring_attention = functools.partial(context_parallel_attention, axis_name="model", backend="xla")
TOKENS, ROWS = P("data", "model"), P("data", None, "model")


def specs_of(names, tensor=TOKENS):
    others = {"lse": ROWS, "dlse": ROWS, "sinks": P(), "dsinks": P()}
    tensors = ("q", "k", "v", "out", "dq", "dk", "dv", "dout")
    return {n: tensor if n in tensors else others.get(n, P("data")) for n in names}


def ring_step(case):
    arrays, static = split_case(case)
    del static["layout_kv"], static["layout_out"]
    return arrays, functools.partial(training_step, static=static)


def test_every_option_on_whole_arrays():
    options = {"causal": True, "window": (20, None), "prefix": np.int32([5, 0]), "softcap": 5.0}
    case = make_case([24, 13], [32, 9], dims=(8, 4), with_sinks=True, grad=True, **options)
    arrays, step = ring_step(case)
    mesh = make_mesh(EXPLICIT)
    outputs, used = run(step(ring_attention), place(mesh, arrays, specs_of(arrays)))
    judge(outputs, case)
    assert used == {"collective-permute", "all-reduce"}  # the second for the sinks


@pytest.mark.parametrize(("order", "bias_axes"), [("contiguous", "BK"), ("zigzag", "NQK")])
def test_the_options_of_training(order, bias_axes):
    options = {"bias_axes": bias_axes, "alibi_axes": "N", "documents": 3, "mask_axes": "QK"}
    options |= {"dropout_rate": 0.3, "dropout_key": np.uint32([5, 6]), "with_sinks": True}
    case = make_case([16, 16], [16, 16], dims=(8, 8), causal=True, grad=True, **options)
    arrays, step = ring_step(case)
    step, mesh = step(functools.partial(ring_attention, order=order)), make_mesh(EXPLICIT)
    specs = specs_of(arrays) | dict.fromkeys(("bias", "mask", "alibi_slopes", "dropout_key"), P())
    specs["segment_ids"] = TOKENS
    places = zigzag_order(16, 4) if order == "zigzag" else np.arange(16)
    if order == "zigzag":  # and inside a shard_map, whose batch stays whole as the key's must
        mesh, by_rows = make_mesh(shape=(1, 4)), P(None, None, "model")
        specs |= {"bias": by_rows, "mask": by_rows}
        outputs = specs_of(("out", "lse", "dq", "dk", "dv", "dsinks")) | {"dbias": by_rows}
        step = jax.shard_map(step, mesh=mesh, in_specs=(specs,), out_specs=outputs)

    def reordered(arrays, places):
        def along_tokens(x):
            for axis in np.flatnonzero(np.array(x.shape) == 16):
                x = np.take(x, places, axis)
            return x

        return {name: along_tokens(np.asarray(x)) for name, x in arrays.items()}

    outputs, _ = run(step, place(mesh, reordered(arrays, places), specs))
    judge(reordered(outputs, np.argsort(places)), case)


@pytest.mark.parametrize("kind", [EXPLICIT, AUTO])
def test_rows_that_a_finite_bias_hides(kind):
    case = left_padded(32, -1e9, seqused_kv=np.int32([27]))
    arrays, step = ring_step(case)
    specs = specs_of(arrays) | {"bias": P()}
    outputs, _ = run(step(ring_attention), place(make_mesh(kind, shape=(1, 4)), arrays, specs))
    assert_like_jax(outputs, case)


def test_tied_huge_scores_on_different_devices():
    q, k, v = np.full((3, 1, 8, 1, 8), 2.0**14, np.float32)
    v = v / 2**14 * np.arange(8, dtype=np.float32)[:, None, None]
    with jax.set_mesh(make_mesh(AUTO, shape=(1, 2))):
        out, pull_back = jax.vjp(lambda v: ring_attention(q, k, v, seqused_kv=[5]), v)
        (dv,) = pull_back(np.ones_like(v))
    np.testing.assert_allclose(out, 2, rtol=1e-6)
    np.testing.assert_allclose(dv[0, :, 0, 0], [8 / 5] * 5 + [0] * 3, rtol=1e-6)


def test_an_8_bit_cache_goes_round_with_its_scales():
    options = {"kv_dtype": np.int8, "scale_by": ("token", "head")}
    case = make_case([8, 8], [16, 16], dims=(8, 8), causal=True, **options)
    arrays, step = ring_step(case)
    specs = specs_of(arrays) | {"k_scale": TOKENS, "v_scale": P()}
    judge(run(step(ring_attention), place(make_mesh(AUTO), arrays, specs))[0], case)


def test_zigzag_shards_inside_shard_map_on_eight_devices():
    case = make_case([32], [32], dims=(8, 8), layout="BNSD", causal=True, grad=True)
    arrays, step = ring_step(case)
    mesh, order = make_mesh(shape=(1, 8)), zigzag_order(32, 8)
    step = step(functools.partial(ring_attention, order="zigzag"))
    step = jax.shard_map(step, mesh=mesh, in_specs=ROWS, out_specs=ROWS)
    outputs, used = run(step, place(mesh, {n: x[:, :, order] for n, x in arrays.items()}, ROWS))
    judge({name: np.asarray(x)[:, :, np.argsort(order)] for name, x in outputs.items()}, case)
    assert used == {"collective-permute"}


def test_no_mask_on_automatic_axes_with_the_batch_cut_too():
    case = make_case([12, 12], [20, 20], heads=(4, 2), dims=(8, 8))
    arrays, step = ring_step(case)
    outputs, used = run(step(ring_attention), place(make_mesh(AUTO), arrays, TOKENS))
    judge(outputs, case)
    assert used == {"collective-permute"}


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param(each, id=each.id, marks=[*each.param().marks, pytest.mark.slow])
        for each in BACKENDS
        if each.name != "xla"
    ],
)
def test_on_the_pallas_kernels(backend):
    devices = jax.devices("cpu" if backend.interpret else backend.name)[:2]
    tokens = backend.size(64, None, 2048)
    case = make_case([tokens], [tokens], causal=True, with_sinks=True, grad=True)
    arrays, step = ring_step(case)
    attend = functools.partial(ring_attention, backend=backend.name, interpret=backend.interpret)
    mesh = make_mesh(EXPLICIT, shape=(1, len(devices)), devices=devices)
    judge(jax.jit(step(attend))(place(mesh, arrays, specs_of(arrays))), case)
    case = left_padded(backend.size(64, None, 512), -1e9)
    arrays, step = ring_step(case)
    arrays = place(mesh, arrays, specs_of(arrays) | {"bias": P()})
    assert_like_jax(jax.jit(step(attend))(arrays), case)


def test_the_backward_pass_keeps_only_a_device_s_own_keys():
    mesh = make_mesh(EXPLICIT, shape=(1, 8))
    x = place(mesh, np.zeros((1, 64, 1, 32), "f4"), TOKENS)

    def saved(q, k, v):
        return jax.vjp(functools.partial(ring_attention, causal=True), q, k, v)[1]

    kept = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(saved, x, x, x)))
    assert kept < 5 * x.size  # q, k, v, the output, and small change


def bytes_sent(jaxpr):
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "ppermute":
            total += sum(x.aval.size * x.aval.dtype.itemsize for x in equation.invars)
        inner = sum(map(bytes_sent, jax.extend.core.jaxprs_in_params(equation.params)))
        total += equation.params.get("length", 1) * inner
    return total


@pytest.mark.parametrize("order", ORDERS)
def test_the_ring_sends_the_bytes_that_the_docs_state(order):
    n, e = 4, 2
    shapes = [(2, 16, 6, 8), (2, 32, 3, 8), (2, 32, 3, 4)]
    tensors = place(make_mesh(EXPLICIT), [np.zeros(x, "f2") for x in shapes], TOKENS)
    attend = functools.partial(ring_attention, causal=True, order=order)

    def both_passes(*tensors):
        out, pull_back = jax.vjp(attend, *tensors)
        return pull_back(out)

    kv, qo = 32 * 3 * (8 + 4) // n, 16 * 6 * (8 + 4) // n
    dealing = e * (qo + kv) if order == "contiguous" else 0
    forward, both = (bytes_sent(jax.make_jaxpr(f)(*tensors).jaxpr) for f in (attend, both_passes))
    assert forward == (n - 1) * e * kv + dealing
    assert both - forward == (n - 1) * e * kv + n * 4 * kv + dealing


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("devices", [1, 2, 3, 8])
def test_causal_work_is_the_same_on_every_device_at_every_step(devices, order):
    tokens = np.arange(6 * devices).reshape(2 * devices, -1)
    held = tokens[Ring("", devices, 2, order).chunk_ids()].reshape(devices, -1)
    assert sorted(held.ravel()) == list(range(6 * devices))
    for step in range(devices):
        visible = np.roll(held, step, 0)[:, None, :] <= held[:, :, None]
        assert len(set(visible.sum((1, 2)))) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"axis_name": "seq"}, "axis_name='seq' must be one of the mesh's axes, ('data', 'model')"),
        ({"order": "striped"}, "order='striped' must be 'contiguous' or 'zigzag'"),
        ({"layout": "TND"}, "layout='TND' must be one of BSND, BNSD"),
        ({"causal": True}, "q has 12 tokens in all; on 4 devices it must have a positive multiple"),
        ({"seqused_kv": [13, 0]}, "seqused_kv[0]=13 must be from 0 to 12"),
    ],
)
def test_refusal(change, message):
    x = place(make_mesh(), np.zeros((2, 12, 1, 8), "f4"), TOKENS)
    with pytest.raises(ValueError, match=re.escape(message)):
        ring_attention(x, x, x, **change)


def test_zigzag_order():
    assert zigzag_order(8, 2).tolist() == [0, 1, 6, 7, 2, 3, 4, 5]
    with pytest.raises(ValueError, match="length=6 must be a positive multiple of 4"):
        zigzag_order(6, 2)
