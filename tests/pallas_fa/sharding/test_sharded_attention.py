"""Attention on 8 CPU devices: the results are right, and no shard fetches another's data."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

from pallas_fa import dot_product_attention, flash_attention, plan_attention
from tests.pallas_fa.attention.cases import Case, make_case
from tests.pallas_fa.attention.harness import Backend, judge
from tests.pallas_fa.sharding.meshes import (
    AUTO,
    BATCH,
    BOTH,
    EXPLICIT,
    HEADS,
    collectives,
    make_mesh,
    place,
    run,
    split_case,
    training_step,
)

on_xla = functools.partial(flash_attention, backend="xla")
ROWS = P("data", "model")
SPECS = {"q": BOTH, "k": BOTH, "v": BOTH, "dout": BOTH, "dlse": ROWS, "mask": ROWS}
SPECS |= {"sinks": P("model"), "seqused_kv": BATCH, "block_table": BATCH}
OUT_SPECS = {"out": BOTH, "lse": ROWS, "dq": BOTH, "dk": BOTH, "dv": BOTH, "dsinks": P("model")}
AXIS_TYPES = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)


def training_case(heads=(8, 4), **options):
    return make_case([6] * 4, [9, 3, 0, 5], heads=heads, dims=(8, 8), grad=True, **options)


def check(mesh, case, specs=SPECS, attend=on_xla, wrap=lambda step, _: step):
    """Judges the case on the mesh; gives its outputs and its collectives."""
    arrays, static = split_case(case)
    specs = {name: specs.get(name, P()) for name in arrays}
    outputs, used = run(wrap(training_step(attend, static), specs), place(mesh, arrays, specs))
    judge(outputs, case)
    return outputs, used


@pytest.mark.parametrize("kinds", [(AUTO, AUTO), (EXPLICIT, EXPLICIT), (EXPLICIT, AUTO)], ids=str)
def test_only_the_sinks_gradient_crosses_devices(kinds):
    mesh = make_mesh(*kinds)
    outputs, used = check(mesh, training_case(causal=True, with_sinks=True, mask_axes="BNQK"))
    assert used == {"all-reduce"}
    for name, x in outputs.items():
        assert x.sharding.is_equivalent_to(NamedSharding(mesh, OUT_SPECS[name]), x.ndim), name


@AXIS_TYPES
def test_the_options_of_training_are_sharded_and_drop_the_same_weights(kind):
    options = {"bias_axes": "NQK", "alibi_axes": "BN", "documents": 2, "dropout_rate": 0.4}
    options |= {"heads": (8, 4), "dims": (8, 8), "dropout_key": np.uint32([3, 4])}
    case = make_case([9] * 4, [9] * 4, grad=True, **options)
    specs = SPECS | {"bias": P(None, "model"), "alibi_slopes": ROWS, "segment_ids": BATCH}
    assert check(make_mesh(kind), case, specs)[1] == {"all-reduce"}  # the shared bias's gradient


@pytest.mark.parametrize(("kind", "heads"), [(AUTO, (8, 4)), (EXPLICIT, (12, 3))], ids=str)
def test_scales_follow_their_kv_heads(kind, heads):
    options = {"kv_dtype": np.int8, "scale_by": ("token", "channel"), "with_tree": True}
    case = make_case(
        [2] * 4, [20, 3, 2, 33], heads=heads, dims=(8, 8), layout_kv="PA_ND", **options
    )
    cache = dict.fromkeys(("k", "v", "k_scale", "v_scale"), HEADS if kind == AUTO else P())
    assert not check(make_mesh(kind), case, SPECS | cache | {"tree_mask": BATCH})[1]


@AXIS_TYPES
def test_latent_attention_shares_its_one_head(kind):
    case = make_case([1] * 4, [9, 3, 2, 5], heads=(8, 1), dims=(16, 16), rope_dim=8)
    specs = SPECS | {"q_rope": BOTH} | dict.fromkeys(("k", "v", "k_rope"), BATCH)
    assert not check(make_mesh(kind), case, specs, Backend("xla").attend)[1]


def test_under_shard_map_with_its_checks_on():
    mesh = make_mesh()

    def wrap(step, specs):
        return jax.shard_map(step, mesh=mesh, in_specs=(specs,), out_specs=OUT_SPECS)

    assert check(mesh, training_case(with_sinks=True), wrap=wrap)[1] == {"all-reduce"}


@pytest.mark.parametrize(("kind", "heads"), [(AUTO, (8, 2)), (EXPLICIT, (12, 3))], ids=str)
def test_more_devices_than_key_heads(kind, heads):
    specs = SPECS | {"k": BATCH, "v": BATCH}
    assert check(make_mesh(kind), training_case(heads), specs)[1] == {"all-reduce"}


@AXIS_TYPES
def test_a_paged_decode_with_a_plan(kind):
    def attend(q, k, v, **keywords):
        return on_xla(q, k, v, plan=plan_attention(q, k, v, cores=3, **keywords), **keywords)

    case = make_case([1] * 4, [20, 3, 0, 33], heads=(8, 4), dims=(8, 8), layout_kv="PA_ND")
    assert not check(make_mesh(kind), case, SPECS | {"k": HEADS, "v": HEADS}, attend)[1]


@AXIS_TYPES
def test_a_ragged_batch_is_cut_by_heads(kind):
    case = make_case([5, 2], [9, 3], heads=(8, 8), dims=(8, 8), layout="TND", causal=True)
    assert not check(make_mesh(kind), case, dict.fromkeys("qkv", P(None, ("model", "data"))))[1]


@AXIS_TYPES
def test_cut_tokens_are_gathered(kind):
    case = make_case([8, 8], [8, 8], dims=(8, 8), causal=True)
    assert "all-gather" in check(make_mesh(kind), case, dict.fromkeys("qkv", ROWS))[1]


@AXIS_TYPES
def test_vmap_over_a_cut_axis(kind):
    case = make_case([6] * 4, [9] * 4, heads=(8, 4), dims=(8, 8))
    tensors = [x[:, None] for x in (case.q, case.k, case.v)]
    specs = [P("data", None, None, "model")] * 3
    out, used = run(jax.vmap(on_xla), *place(make_mesh(kind), tensors, specs))
    judge({"out": np.asarray(out)[:, 0]}, case)
    assert not used


def test_heads_that_only_a_weight_cuts_inside_a_scan():
    def model(x, weights):
        def layer(x, weight):
            q = jnp.einsum("bse,end->bsnd", x, weight)
            return x, on_xla(q, q, q)

        return jax.lax.scan(layer, x, weights)[1]

    shapes = [np.zeros((8, 6, 16), "f4"), np.zeros((3, 16, 8, 4), "f4")]
    mesh = make_mesh()
    with jax.set_mesh(mesh):
        compiled = jax.jit(model).lower(*place(mesh, shapes, [P("model"), P(None, None, "data")]))
    assert not collectives(compiled.compile({"xla_backend_optimization_level": 0}))


def test_a_mesh_that_only_in_shardings_names():
    case = make_case([6] * 4, [9] * 4, heads=(8, 4), dims=(8, 8))
    shardings = NamedSharding(make_mesh(), BOTH)
    out, used = run(on_xla, case.q, case.k, case.v, in_shardings=shardings)
    judge({"out": out}, case)
    assert not used


@AXIS_TYPES
def test_the_drop_in_function(kind):
    def attend(q, k, v, lengths):
        return dot_product_attention(q, k, v, key_value_seq_lengths=lengths, backend="xla")

    case = make_case([6] * 4, [9] * 4, heads=(8, 2), dims=(8, 8))
    lengths = np.int32([9, 3, 1, 5])
    arrays = place(make_mesh(kind), [case.q, case.k, case.v, lengths], [BOTH, BATCH, BATCH, BATCH])
    out, used = run(attend, *arrays)
    judge({"out": out}, Case(case.q, case.k, case.v, {"seqused_kv": lengths}))
    assert not used
