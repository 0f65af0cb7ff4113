"""jit, vmap and grad, in the orders in which people nest them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_fa import checkpoint_policy
from pallas_fa.attention import xla
from pallas_fa.attention.transforms import attention
from tests import jax_internals
from tests.pallas_fa.attention.cases import BF16, Case, make_case
from tests.pallas_fa.attention.harness import Backend, judge


def stacked(cases, *names):
    return [np.stack([(vars(c) | c.keywords)[name] for c in cases]) for name in names]


def judge_each(cases, **outputs):
    for i, case in enumerate(cases):
        judge({name: x[i] for name, x in outputs.items()}, case)


def through_a_scan(layer, case, **more):
    """The output and gradients of one layer, which takes q as its carry and the rest as slices."""
    operands = {"k": case.k, "v": case.v, **more}
    slices = [x[None] for x in operands.values()]
    out, pull_back = jax.vjp(lambda *x: jax.lax.scan(layer, *x)[0], case.q, slices)
    dq, others = pull_back(case.dout)
    return {"out": out, "dq": dq} | {f"d{n}": x[0] for n, x in zip(operands, others, strict=True)}


def training_cases(**options):
    cases = [
        make_case([20, 20], kv_lengths, causal=True, grad=True, seed=seed, **options)
        for seed, kv_lengths in enumerate([[40, 7], [0, 40]])
    ]
    for case in cases:
        case.dlse = None
    return cases


def test_vmap_of_grad(backend):
    cases = training_cases(mask_axes="QK")

    def loss(q, k, v, dout, seqused_kv, mask):
        out = backend.attend(q, k, v, causal=True, seqused_kv=seqused_kv, mask=mask)
        return jnp.vdot(out.astype(jnp.float32), dout.astype(jnp.float32)), out

    arguments = stacked(cases, "q", "k", "v", "dout", "seqused_kv", "mask")
    (dq, dk, dv), out = jax.jit(jax.vmap(jax.grad(loss, (0, 1, 2), has_aux=True)))(*arguments)
    judge_each(cases, out=out, dq=dq, dk=dk, dv=dv)


def test_grad_of_vmap_with_mapped_sinks(backend):
    cases = training_cases(with_sinks=True)
    *primals, dout, lengths = stacked(cases, "q", "k", "v", "sinks", "dout", "seqused_kv")

    def one(q, k, v, sinks, seqused_kv):
        return backend.attend(q, k, v, causal=True, sinks=sinks, seqused_kv=seqused_kv)

    out, pull_back = jax.vjp(lambda *primals: jax.vmap(one)(*primals, lengths), *primals)
    dq, dk, dv, dsinks = pull_back(dout)
    judge_each(cases, out=out, dq=dq, dk=dk, dv=dv, dsinks=dsinks)


def test_nested_vmap_over_queries_shares_one_cache(compiled):
    case = make_case([2], [50], layout_kv="PA_ND")
    queries = np.random.default_rng(1).standard_normal((2, 3, *case.q.shape)).astype(case.q.dtype)
    out = jax.vmap(jax.vmap(lambda q: compiled.attend(q, case.k, case.v, **case.keywords)))(queries)
    for index in np.ndindex(2, 3):
        judge({"out": out[index]}, Case(queries[index], case.k, case.v, case.keywords))


def test_vmap_over_an_inner_axis_and_a_scalar_offset(compiled):
    cases = [make_case([9, 9], [30, 30], causal=True, q_offset=n, seed=n) for n in (0, 5, 11)]
    q, k, v, offsets = stacked(cases, "q", "k", "v", "q_offset")
    call = jax.vmap(lambda *x: compiled.attend(*x[:3], causal=True, q_offset=x[3]), (2, 0, 0, 0))
    judge_each(cases, out=call(np.moveaxis(q, 0, 2), k, v, offsets))


def test_new_lengths_and_tables_cause_no_recompile(compiled):
    def case(seed, q_lengths, kv_lengths):
        options = {"layout": "TND", "layout_kv": "PA_ND", "causal": True, "prefix": seed}
        return make_case(q_lengths, kv_lengths, seed=seed, **options)

    compiled.check(case(0, [7, 1, 2], [60, 20, 3]))
    programs = jax_internals.compiled_programs(attention("flash_attention").compiled)
    compiled.check(case(1, [1, 1, 8], [9, 50, 31]))
    assert jax_internals.compiled_programs(attention("flash_attention").compiled) == programs


def test_a_plain_call_reaches_the_backend_with_static_sequences(monkeypatch):
    seen, choose_tiling = [], xla.tiles.choose_tiling

    def spy(spec, sequences, *rest):
        seen.append(sequences.static)
        return choose_tiling(spec, sequences, *rest)

    def loss(q):
        return Backend("xla").attend(q, q, q, causal=True, q_offset=1, prefix=2).sum()

    monkeypatch.setattr(xla.tiles, "choose_tiling", spy)
    jax.jit(jax.vmap(jax.grad(loss))).trace(np.zeros((3, 2, 13, 1, 8), np.float32))
    assert len(seen) >= 2 and all(seen)


def test_remat_in_a_scan_under_strict_rank_promotion():
    case = make_case([9], [12], with_sinks=True, grad=True)
    case.dlse = None

    @jax.checkpoint
    def layer(q, operands):
        k, v, sinks = operands
        return Backend("xla").attend(q, k, v, sinks=sinks), None

    with jax.numpy_rank_promotion("raise"):
        judge(through_a_scan(layer, case, sinks=case.keywords["sinks"]), case)


@pytest.mark.parametrize("in_axis", [0, None])
@pytest.mark.parametrize("bias_axes", ["BNK", "QK"])
def test_vmap_of_the_gradient_of_a_bias(in_axis, bias_axes):
    options = {"dropout_rate": 0.2, "dropout_key": np.uint32([0, 1])}
    cases = training_cases(bias_axes=bias_axes, dims=(8, 8), **options)
    *arguments, bias = stacked(cases, "q", "k", "v", "dout", "seqused_kv", "bias")
    if in_axis is None:
        bias = cases[1].keywords["bias"] = bias[0]

    def one(q, k, v, dout, seqused_kv, bias):
        keywords = options | {"causal": True, "seqused_kv": seqused_kv}
        out, pull_back = jax.vjp(
            lambda *x: Backend("xla").attend(*x[:3], bias=x[3], **keywords), q, k, v, bias
        )
        return dict(zip(("out", "dq", "dk", "dv", "dbias"), (out, *pull_back(dout)), strict=True))

    judge_each(cases, **jax.vmap(one, (0, 0, 0, 0, 0, in_axis))(*arguments, bias))


def test_vmap_gives_a_backend_the_ids_of_every_sequence(monkeypatch):
    shapes, forward = [], xla.forward

    def spy(spec, qkv, operands, *rest):
        shapes.append((spec.batch, len(operands.q_segment_ids), len(operands.bias)))
        return forward(spec, qkv, operands, *rest)

    monkeypatch.setattr(xla, "forward", spy)
    options = {"segment_ids": np.zeros((1, 7), np.int32), "bias": np.zeros((7, 7), np.float32)}
    attend = jax.vmap(lambda q: Backend("xla").attend(q, q, q, **options))
    jax.eval_shape(attend, np.zeros((3, 1, 7, 1, 8), np.float32))
    assert shapes[-1] == (3, 3, 1)


def test_a_constant_bias_costs_no_gradient(monkeypatch):
    asked, backward = [], xla.backward
    monkeypatch.setattr(xla, "backward", lambda *x: asked.append(x[0].bias_grad) or backward(*x))
    q, bias = np.zeros((1, 11, 1, 8), np.float32), np.zeros((11, 11), np.float32)
    for argnums in (0, 1):
        loss = jax.jit(lambda q, bias: Backend("xla").attend(q, q, q, bias=bias).sum())
        jax.eval_shape(jax.grad(loss, argnums), q, bias)
    assert asked == [False, True]


@pytest.mark.parametrize("policy", [None, checkpoint_policy], ids=["recompute", "save"])
def test_remat_in_a_scan(backend, policy):
    case = make_case([9], [12], grad=True)
    case.dlse = None
    layer = jax.checkpoint(lambda q, kv: (backend.attend(q, *kv), None), policy=policy)
    judge(through_a_scan(layer, case), case)


def test_the_checkpoint_policy_saves_a_forward_kernel():
    def launches(policy):
        layer = jax.checkpoint(lambda q: Backend("tpu").attend(q, q, q) ** 2, policy=policy)
        step = jax.jit(jax.value_and_grad(lambda q: layer(q).sum()))
        lowered = step.trace(np.zeros((1, 9, 1, 64), BF16)).lower(lowering_platforms=("tpu",))
        return lowered.as_text().count("@tpu_custom_call")

    both = jax.checkpoint_policies.save_from_both_policies(
        jax.checkpoint_policies.dots_saveable, checkpoint_policy
    )
    assert [launches(policy) for policy in (None, checkpoint_policy, both)] == [3, 2, 2]


def test_an_8_bit_cache_has_no_gradient():
    with pytest.raises(NotImplementedError, match="no gradient"):
        Backend("xla").run(make_case([1], [20], grad=True, kv_dtype=np.int8))


def test_pallas_backends_refuse_a_paged_gradient():
    case = make_case([1], [20], layout_kv="PA_ND")
    backend = Backend("gpu", interpret=True)
    with pytest.raises(NotImplementedError, match=r"no gradient for layout_kv='PA_BBND'.*'xla'"):
        jax.vjp(lambda q: backend.attend(q, case.k, case.v, **case.keywords), case.q)
