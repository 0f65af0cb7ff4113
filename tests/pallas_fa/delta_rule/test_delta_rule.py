"""`gated_delta_rule` on every backend, against the float64 recurrence."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_fa import gated_delta_rule
from pallas_fa.delta_rule import problem
from tests import jax_internals
from tests.pallas_fa.delta_rule import recurrence
from tests.pallas_fa.delta_rule.recurrence import (
    TOKEN_ARRAYS,
    Case,
    check,
    draw,
    errors,
    expected,
    program,
)

WIDE = (128, 128)
CASES = {
    "gated": Case((330, 330), (2, 4), WIDE),
    "kda": Case((330,), (2, 2), WIDE, kda=True),
    "padded": Case((70, 0, 3), (1, 2), padding=70, decay="mixed", layout="BNSD"),
    "ragged": Case((65, 0, 1, 128, 700), (1, 3), (96, 128), layout="TND", decay="steep"),
    "ragged-kda": Case((70, 0, 5), (1, 2), (72, 40), True, "TND", padding=3, decay="mixed"),
    "steep-kda": Case((200,), (1, 1), WIDE, kda=True, decay="steep", layout="BNSD"),
    "bounded-kda": Case((130, 200), (32, 32), WIDE, True, decay="bounded", g_dtype="bfloat16"),
    "large-kda": Case((70,), kda=True, decay="bounded", size=1e4, gradients=False),
    "small-kda": Case((70,), kda=True, decay="bounded", size=1e-4, gradients=False),
    "like-keys": Case((130,), (1, 1), WIDE, decay="none", beta=1.45, gradients=False),
    "plain": Case((100,), (1, 1), normalize_qk=False, state=False, decay="none"),
    "plain-kda": Case((100,), (1, 1), kda=True, normalize_qk=False, state=False),
    "many-heads": Case((130, 64, 200), (12, 36), WIDE, padding=1),
    "many-heads-kda": Case((130, 64, 200), (36, 36), WIDE, kda=True, decay="mixed"),
    "wide-values": Case((70,) * 2, (1, 24), (96, 192), gradients=False),
    "pooled": Case((70, 9, 2), (1, 2), layout="TND", slots=(3, -1, 0), gradients=False),
    "decode": Case((1,) * 3, (2, 4), WIDE, gradients=False),
    "decode-many": Case((1,) * 40, (16, 32), WIDE, gradients=False),
    "decode-pooled": Case((2, 3, 0, 1), (1, 2), (32, 32), slots=(2, -1, 0, 4), gradients=False),
    "decode-kda": Case((1, 3), (1, 1), (48, 64), True, "TND", 1, "mixed", gradients=False),
    "decode-float32": Case((4,), dims=(256, 32), layout="BNSD", dtype="float32", gradients=False),
    "decode-float16": Case((2, 2), kda=True, state=False, dtype="float16", gradients=False),
    "decode-gradients": Case((1, 2), (1, 2), WIDE),
}
# Nearly one key for a whole sequence, and little decay: the triangular system is at its worst.
REPEATED = [(1.0, 0, "none"), (1.9, 0, "none"), (2.0, 0, "none"), (2.0, 0.01, "none")]
REPEATED += [(1.99, 0.003, "none"), (2.0, 0, "faint"), (2.0, 0.1, "faint")]
ON_GPU = pytest.param("gpu", marks=pytest.mark.gpu)


def quick(names, *chosen):
    return [pytest.param(n, marks=[] if n in chosen else pytest.mark.slow) for n in names]


def run(case, **options):
    function, arguments = program(case, **options)
    return jax.jit(function)(*arguments)


@pytest.mark.parametrize("name", quick(CASES, "padded", "ragged-kda", "decode-pooled"))
def test_xla_is_exact_in_float32(name):
    case = dataclasses.replace(CASES[name], dtype="float32")
    check(case, run(case, backend="xla"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gated", "ragged-kda", "decode-float16"])
def test_xla_in_16_bits(name):
    check(CASES[name], run(CASES[name], backend="xla"))


@pytest.mark.slow
def test_xla_differentiates_through_a_pool():
    case = dataclasses.replace(CASES["pooled"], gradients=True, dtype="float32")
    check(case, run(case, backend="xla"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", quick(CASES, *CASES.keys() - {"large-kda", "small-kda"}))
def test_the_kernels_agree(name):
    check(CASES[name], run(CASES[name], backend="gpu"))


INTERPRETED = {n: case for n, case in CASES.items() if case.heads[1] < 4} | {
    "tiny": Case((66,), (1, 2), (16, 72), padding=1),
    "tiny-kda": Case((20,), (1, 1), (16, 16), kda=True, decay="mixed"),
}


@pytest.mark.parametrize("name", quick(INTERPRETED, "tiny", "tiny-kda", "decode-kda"))
def test_the_interpreted_kernels_agree_and_have_no_race(name, monkeypatch):
    records = jax_internals.record_races("gpu", monkeypatch)
    check(INTERPRETED[name], run(INTERPRETED[name], backend="gpu", interpret=True))
    assert records
    assert not any(record.races_found for record in records)


@pytest.mark.parametrize("backend", ["xla", ON_GPU])
@pytest.mark.parametrize("kda", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("length", quick([128, 2048], 128))
def test_repeated_keys_lose_only_what_16_bit_updates_must(length, kda, backend):
    gradients = backend == "gpu"
    base = Case((length,), kda=kda, gradients=gradients)
    function = jax.jit(program(base, backend=backend)[0])
    for beta, spread, decay in REPEATED:
        case = dataclasses.replace(base, beta=beta, spread=spread, decay=decay)
        found = errors(function(*program(case)[1]), expected(case))
        allowed = 5e-3 if backend == "xla" else 3e-2 + 1.5 * recurrence.rounding_error(case)
        # The gates' gradients are dot products of two such results, in which most terms cancel.
        limits = dict.fromkeys(found, allowed) | dict.fromkeys(("g", "beta"), 3 * allowed)
        assert {name: e for name, e in found.items() if not e < limits[name]} == {}, case


@pytest.mark.parametrize(
    ("case", "interpret"),
    [
        pytest.param(Case((129,), dims=(8, 8), state=False), True, marks=pytest.mark.slow),
        pytest.param(Case((70, 200), (1, 1), (8, 8), True, "TND", 1), True, marks=pytest.mark.slow),
        pytest.param(Case((331, 0, 700), (1, 2), WIDE, False, "TND", 3), False, marks=ON_GPU.marks),
        pytest.param(Case((331, 90), (1, 2), WIDE, True, padding=70), False, marks=ON_GPU.marks),
    ],
)
def test_gradients_resume_from_checkpoints(case, interpret, monkeypatch):
    monkeypatch.setattr(problem, "_SEGMENT_CHUNKS", (1 if interpret else 2, 1))
    check(case, run(case, backend="gpu", interpret=interpret))


@pytest.mark.gpu
@pytest.mark.parametrize("kda", [False, True])
def test_error_does_not_grow_over_32k_tokens(kda):
    case = Case((32768,), (1, 1), WIDE, kda=kda, decay="none", gradients=False)
    check(case, run(case, backend="gpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", quick(range(12), 0, 1, 2))
def test_random_calls_agree(seed):
    rng = np.random.default_rng(seed)
    heads, group = rng.integers(1, 5, 2).tolist()
    case = Case(
        tuple(rng.integers(1, 400, rng.integers(1, 7)).tolist()),
        (heads, heads * group),
        tuple((8 * rng.integers(1, 17, 2)).tolist()),
        kda=bool(seed % 2),
        layout=str(rng.choice(["BSND", "BNSD", "TND"])),
        padding=int(rng.choice([0, 5, 150])),
        decay=str(rng.choice(["gentle", "steep", "mixed"])),
    )
    check(case, run(case, backend="gpu"))


@pytest.mark.parametrize("backend", [pytest.param("xla", marks=pytest.mark.slow), ON_GPU])
def test_a_prefill_can_be_cut_anywhere(backend):
    case = Case((150,), (1, 2), gradients=False)
    inputs, outs = draw(case)[0], []
    state = inputs["initial_state"]
    for part in (slice(77), slice(77, 78), slice(78, None)):
        tokens = (inputs[name][:, part] for name in TOKEN_ARRAYS)
        out, state = gated_delta_rule(
            *tokens, normalize_qk=True, initial_state=state, return_state=True, backend=backend
        )
        outs.append(out)
    check(case, {"out": jnp.concatenate(outs, 1), "state": state})


@pytest.mark.parametrize("backend", ["xla", ON_GPU])
def test_a_donated_pool_is_updated_in_place(backend):
    case = Case((1, 1), dims=(32, 32), slots=(200, 1), gradients=False)
    inputs = draw(case)[0]
    pool = jnp.array(inputs.pop("initial_state"))
    options = {"normalize_qk": True, "backend": backend, **case.integers()}
    step = jax.jit(
        lambda x, pool: gated_delta_rule(**x, initial_state=pool, **options), donate_argnums=1
    )
    compiled = step.lower(inputs, pool).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < pool.nbytes // 4
    assert memory.alias_size_in_bytes == pool.nbytes
    check(case, dict(zip(("out", "state"), compiled(inputs, pool), strict=True)))


@pytest.mark.parametrize("backend", ["xla", ON_GPU])
def test_vmap_of_gradients(backend):
    case = Case((5, 2), (1, 2), (8, 8), dtype="float32" if backend == "xla" else "bfloat16")
    function, (inputs, *rest) = program(case, backend=backend)
    stacked = np.stack([0 * inputs["v"], inputs["v"]])
    results = jax.jit(jax.vmap(lambda v: function(inputs | {"v": v}, *rest)))(stacked)
    check(case, {name: x[1] for name, x in results.items()})


def long_call(backend):
    """Its `vjp`, its arguments' shapes, and the bytes of one float32 state for each chunk."""
    x = jax.ShapeDtypeStruct((1, 32768, 32, 128), jnp.bfloat16)
    gate = jax.ShapeDtypeStruct(x.shape[:3], jnp.float32)
    call = functools.partial(gated_delta_rule, backend=backend)
    return functools.partial(jax.vjp, call), (x, x, x, gate, gate), x.size // 64 * 128 * 4


def nbytes(tree):
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


@pytest.mark.parametrize("backend", ["xla", "gpu"])
def test_a_gradient_keeps_little_besides_the_inputs(backend):
    vjp, inputs, all_states = long_call(backend)
    assert nbytes(jax.eval_shape(vjp, *inputs)[1]) <= nbytes(inputs) + all_states // 32


@pytest.mark.gpu
def test_the_backward_pass_holds_few_states_at_a_time():
    vjp, inputs, all_states = long_call("gpu")
    step = jax.jit(lambda *x: (lambda out, pull_back: (out, pull_back(x[2])))(*vjp(*x)))
    assert step.lower(*inputs).compile().memory_analysis().temp_size_in_bytes < all_states // 4


@pytest.mark.parametrize("lengths", [(0, 0), ()])
def test_no_tokens_leave_the_state_as_it_is(lengths):
    x, state = np.ones((len(lengths), 0, 1, 8), np.float32), np.ones((len(lengths), 1, 8, 8), "f")
    out, last = gated_delta_rule(x, x, x, x, x[..., 0], initial_state=state, return_state=True)
    assert out.shape == x.shape
    np.testing.assert_array_equal(last, state)


@pytest.mark.parametrize(
    ("name", "backend", "platform", "kernels"),
    [
        ("ragged", "gpu", "cuda", 3),
        ("ragged-kda", "gpu", "cuda", 5),
        ("bounded-kda", "gpu", "cuda", 3),
        ("decode-pooled", "gpu", "cuda", 1),
        ("padded", "auto", "tpu", 0),
        ("ragged-kda", "auto", "tpu", 0),
    ],
)
@pytest.mark.filterwarnings("ignore:.*slower xla path")
def test_lowers(name, backend, platform, kernels):
    function, arguments = program(CASES[name], backend=backend)
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=(platform,)).as_text()
    assert text.count("@mosaic_gpu") == kernels


def test_the_check_sees_a_lost_state():
    case = Case((5, 2), (1, 2), (8, 8), dtype="float32")
    with pytest.raises(AssertionError):
        check(case, expected(case) | {"state": draw(case)[0]["initial_state"]})
