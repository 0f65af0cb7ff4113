"""Bad arguments are refused by name, and good ones reduce to the right description."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_fa import flash_attention, latent_attention, plan_attention
from pallas_fa.attention import api, arguments
from pallas_fa.attention.arguments import check_arguments, describe
from pallas_fa.attention.options import Options
from pallas_fa.attention.problem import Spec


def zeros(*shape, dtype=np.float16):
    return np.zeros(shape, dtype)


def keys(*shape):
    return {"k": zeros(*shape), "v": zeros(*shape)}


PADDED = {"q": zeros(2, 5, 4, 32), **keys(2, 7, 2, 32)}
RAGGED = {"q": zeros(5, 4, 32), **keys(7, 2, 32), "layout": "TND"}
RAGGED |= {"cu_seqlens_q": [0, 2, 5], "cu_seqlens_kv": [0, 3, 7]}
PAGED = PADDED | keys(3, 16, 2, 32) | {"layout_kv": "PA_ND"}
PAGED |= {"block_table": [[0, 1], [2, -1]], "seqused_kv": [17, 16]}
INT8 = PADDED | {name: PADDED[name].astype(np.int8) for name in "kv"}

REFUSALS = [
    (PADDED, {"q": [1.0]}, "q is a list"),
    (PADDED, {"q": zeros(5, 4, 32)}, "q has shape (5, 4, 32); with layout='BSND' it must have 4"),
    (PADDED, {"q": zeros(2, 5, 4, 32, dtype=float)}, "q has dtype float64; it must be one of"),
    (PADDED, {"v": zeros(2, 7, 2, 32, dtype="f4")}, "v has dtype float32; it must be float16"),
    (PADDED, keys(2, 7, 3, 32), "q has 4 heads and k has 3"),
    (PADDED, keys(2, 7, 0, 32), "q has 4 heads and k has 0"),
    (PADDED, keys(3, 7, 2, 32), "k has batch size 3"),
    (PADDED, keys(2, 7, 2, 16), "k has head dim 16"),
    (PADDED, {"v": zeros(2, 8, 2, 32)}, "v has shape (2, 8, 2, 32); it must match k's"),
    (
        PADDED,
        {"v": zeros(2, 7, 2, 257), "backend": "tpu"},
        "head dim 257, and the kernels take from 1",
    ),
    (PADDED, {"layout": "BSH"}, "layout='BSH' must be one of BSND, BNSD, TND"),
    (PADDED, {"layout_kv": "TND"}, "layout_kv='TND' must be BSND or BNSD, or paged"),
    (RAGGED, {"layout_out": "BSND"}, "layout_out='BSND' must be TND"),
    (PADDED, {"scale": float("nan")}, "scale=nan must be a finite number"),
    (PADDED, {"scale": 1e39}, "scale=1e+39 must be a finite number in float32"),
    (PADDED, {"softcap": 1e-50}, "softcap=1e-50 must be above 0 in float32"),
    (PADDED, {"k": jax.ShapeDtypeStruct((2, 7, 2, 32), "f2")}, "must be an array with values"),
    (PADDED, {"softcap": 0}, "softcap=0 must be above 0"),
    (PADDED, {"causal": "no"}, "causal='no' must be True or False"),
    (PADDED, {"window": 3}, "window=3 must be (left, right)"),
    (PADDED, {"window": (-1, 0)}, "window=(-1, 0) must be (left, right), each 0 or more"),
    (PADDED, {"prefix": 2}, "prefix=2 needs causal=True"),
    (PADDED, {"prefix": -2, "causal": True}, "prefix=-2 must be 0 or more"),
    (PADDED, {"q_offset": 1.5}, "q_offset has dtype float64; it must be int32"),
    (PADDED, {"q_offset": [1, 2, 3]}, "q_offset has shape (3,); for a batch of 2"),
    (PADDED, {"mask": zeros(5, 7)}, "mask has dtype float16; it must be bool"),
    (PADDED, {"mask": zeros(2, 5, 7, dtype=bool)}, "(B, Nq, Sq, Skv) = (2, 4, 5, 7)"),
    (RAGGED, {"mask": zeros(5, 7, dtype=bool)}, "mask was given with layout='TND'"),
    (PADDED, {"sinks": zeros(4)}, "sinks has dtype float16; it must be float32"),
    (PADDED, {"sinks": [0.0, 0.0]}, "sinks has shape (2,); it must be (4,)"),
    (PADDED, {"seqused_q": [5, 6]}, "seqused_q[1]=6 must be from 0 to 5"),
    (PADDED, {"seqused_kv": jnp.array([-1, 0])}, "seqused_kv[0]=-1 must be from 0 to 7"),
    (PADDED, {"seqused_kv": [2**32 + 5, 0]}, "seqused_kv[0]=4294967301 must be from 0 to 7"),
    (PADDED, {"max_seqlen_q": 4}, "max_seqlen_q=4 must be at least 5"),
    (PADDED, {"max_seqlen_q": -1}, "max_seqlen_q=-1 must be an int, 0 or more"),
    (RAGGED, {"max_seqlen_kv": 3}, "max_seqlen_kv=3 must be at least 4"),
    (PADDED, {"cu_seqlens_q": [0, 5, 10]}, "cu_seqlens_q was given with layout='BSND'"),
    (RAGGED, {"cu_seqlens_kv": None}, "cu_seqlens_kv=None, but layout_kv='TND' needs it"),
    (RAGGED, {"cu_seqlens_q": []}, "cu_seqlens_q has shape (0,)"),
    (RAGGED, {"cu_seqlens_kv": [0, 7]}, "cu_seqlens_kv has shape (2,); for a batch of 2"),
    (RAGGED, {"cu_seqlens_q": [2, 3, 5]}, "cu_seqlens_q[0]=2 must be 0"),
    (RAGGED, {"cu_seqlens_q": [0, 4, 3]}, "cu_seqlens_q[2]=3 must be at least"),
    (RAGGED, {"cu_seqlens_q": [0, 4, 6]}, "cu_seqlens_q[2]=6 must be at most T=5"),
    (RAGGED, {"seqused_q": [3, 3]}, "seqused_q[0]=3 must be from 0 to 2"),
    (PAGED, {"layout_kv": None}, "block_table was given with layout_kv='BSND'"),
    (PAGED, {"block_table": None}, "block_table=None, but"),
    (PAGED, {"seqused_kv": None}, "seqused_kv=None, but"),
    (PAGED, {"seqused_kv": [33, 0]}, "seqused_kv[0]=33 must be from 0 to 32"),
    (PAGED, {"seqused_kv": [17, 17]}, "block_table[1, 1]=-1 must be from 0 to 2"),
    (PAGED, {"block_table": [[0, 1]]}, "block_table has shape (1, 2)"),
    (PAGED, {"block_table": [[0, 1], [2]]}, "block_table=[[0, 1], [2]] must be an array"),
    (PAGED, keys(3, 0, 2, 32), "k has block size 0"),
    (PAGED, keys(3, 2, 3, 16, 16) | {"layout_kv": "PA_NZ"}, "(blocks, N, D/16, block_size, 16) or"),
    (PAGED, {"block_table": [[2**32, 1], [2, 0]]}, "block_table[0, 0]=4294967296 must be"),
    (PAGED, {"block_table": [[-1, 1], [2, 0]], "window": (5, 0)}, "block_table[0, 0]=-1 must be"),
    (RAGGED, {"cu_seqlens_q": [0, 2, 2**32 + 5]}, "cu_seqlens_q[2]=4294967301 must be at most"),
    (PADDED, {"bias": zeros(5, 7, dtype="i4")}, "bias has dtype int32; it must be float32 or"),
    (PADDED, {"bias": zeros(5, 6)}, "bias has shape (5, 6); it must broadcast to (B, Nq, Sq, Skv)"),
    (RAGGED, {"bias": zeros(5, 7)}, "bias was given with layout='TND'"),
    (PADDED, {"alibi_slopes": [1.0]}, "alibi_slopes has shape (1,); it must be (Nq,) = (4,)"),
    (PADDED, {"segment_ids": zeros(2, 5, dtype="i4")}, "it must be a pair of (B, Sq) = (2, 5)"),
    (PADDED, {"segment_ids": zeros(2, 5)}, "segment_ids has dtype float16; it must be int32"),
    (PADDED, {"segment_ids": np.full((2, 5), 2**40)}, "=1099511627776 must fit in int32"),
    (PADDED, {"dropout_rate": 1}, "dropout_rate=1 must be a number from 0 to below 1"),
    (PADDED, {"dropout_rate": 0.1}, "needs exactly one of dropout_key and dropout_mask"),
    (PADDED, {"dropout_mask": True}, "dropout_mask was given with dropout_rate=0"),
    (PADDED, {"dropout_rate": 0.1, "dropout_key": 7}, "it must be one JAX key"),
    (PADDED, {"k_scale": 1.0}, "k_scale was given, but k has dtype float16"),
    (INT8, {"v": PADDED["v"]}, "v has dtype float16; it must be int8, like k"),
    (INT8, {"v_scale": [1.0, 2.0]}, "v_scale has shape (2,); it must broadcast to v's shape"),
    (INT8, {"k_scale": np.ones((7, 1, 32))}, "which varies by token and by channel"),
    (PADDED, {"tree_mask": zeros(2, 5, 4, dtype=bool)}, "it must be (2, M, M) or (M, M)"),
    (PADDED, {"tree_mask": zeros(4, 4, dtype=bool)}, "tree_mask's M=4 must be at least 5"),
    (PADDED, {"plan": zeros(8)}, "plan is a ndarray; it must come from plan_attention"),
    (PADDED, {"backend": "cuda"}, "backend='cuda' is not a backend of flash_attention"),
    ({n: x.astype("f4") for n, x in PADDED.items()}, {"backend": "gpu"}, "q has dtype float32"),
]


@pytest.mark.parametrize(("base", "change", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_refusal(base, change, message):
    with pytest.raises(ValueError) as refusal:
        flash_attention(**base | change)
    assert message in str(refusal.value)


@pytest.mark.parametrize("kind", [np.array, jnp.array])
def test_a_repeated_call_is_checked_once_and_a_changed_one_again(monkeypatch, kind):
    checks, check = [], arguments.check_block_table
    monkeypatch.setattr(arguments, "check_block_table", lambda *x: checks.append(1) or check(*x))
    given = PAGED | {"seqused_kv": kind([17, 13]), "scale": 1}
    for _ in range(3):
        describe(**given)
    assert len(checks) == 1
    with pytest.raises(ValueError, match="scale=True"):
        describe(**given | {"scale": True})
    if kind is np.array:
        given["seqused_kv"][1] = 17
    else:
        given["seqused_kv"] += 4
    with pytest.raises(ValueError, match=r"block_table\[1, 1\]=-1"):
        describe(**given)


@pytest.mark.parametrize("backend", ["auto", "gpu", "tpu", "xla"])
@pytest.mark.parametrize("option", ["temperature", "gates"])
def test_every_backend_refuses_a_made_up_option(monkeypatch, backend, option):
    wider = dataclasses.make_dataclass(
        "Wider", [("temperature", float, 1.0)], bases=(Spec,), frozen=True
    )
    spec, aux = check_arguments(*map(PADDED.get, "qkv"), Options())
    spec = wider(**vars(spec), temperature=2.0 if option == "temperature" else 1.0)
    if option == "gates":
        aux.arrays["gates"] = zeros(4)
    monkeypatch.setattr(api, "check_arguments", lambda *_: (spec, aux))
    with pytest.raises(ValueError, match=f"does not take {option}$"):
        flash_attention(**PADDED, backend=backend)


LATENT = {"q": PADDED["q"], "q_rope": zeros(2, 5, 4, 8), "kv": zeros(2, 7, 1, 32), "scale": 1.0}
LATENT |= {"k_rope": zeros(2, 7, 1, 8)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kv": zeros(2, 7, 2, 32)}, "kv has 2 heads"),
        ({"kv": zeros(2, 7, 1, 40)}, "kv has head dim 40"),
        ({"q_rope": zeros(2, 5, 2, 8)}, "q_rope has shape (2, 5, 2, 8); it must match q's"),
        ({"k_rope": zeros(2, 6, 1, 8)}, "k_rope has shape (2, 6, 1, 8)"),
        ({"kv_scale": 2.0}, "kv_scale was given, but kv has dtype float16"),
        ({"scale": None}, "scale=None, but latent_attention needs it"),
    ],
)
def test_refusal_of_a_latent_call(change, message):
    with pytest.raises(ValueError) as refusal:
        latent_attention(**LATENT | change)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "unseen",
    [
        {"seqused_q": [0, 5]},
        {"q_offset": [16, 0], "window": (0, 0)},
        {"mask": np.arange(32) >= [[[[16]]], [[[0]]]]},
        {"segment_ids": (zeros(2, 5, dtype="i4"), np.int32([[-1] * 16 + [0] * 16, [0] * 32]))},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_page_that_no_query_sees_is_not_checked(unseen):
    describe(**PAGED | {"block_table": [[-1, 1], [2, -1]]} | unseen)


def test_a_traced_scale_is_refused():
    with pytest.raises(ValueError, match="scale is traced"):
        jax.jit(lambda scale: flash_attention(**PADDED, scale=scale))(1.0)


def test_bad_arguments_for_a_plan_are_refused():
    with pytest.raises(ValueError, match="cores=0 must be an int, 1 or more"):
        plan_attention(**PADDED, cores=0)
    with pytest.raises(ValueError, match="backend='cuda' is not a backend of plan_attention"):
        plan_attention(**PADDED, backend="cuda")
    with pytest.raises(TypeError, match=r"plan_attention.*keyword argument 'is_causal'"):
        plan_attention(**PADDED, is_causal=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seqused_kv": [7, 6]}, "kv_len=7 in sequence 1, but this call has 6"),
        ({"q_offset": 0}, "offset=2 in sequence 0, but this call has 0"),
    ],
)
def test_a_stale_plan_is_refused(change, message):
    plan = plan_attention(**PADDED, causal=True)
    with pytest.raises(ValueError, match=message):
        flash_attention(**PADDED | change, causal=True, plan=plan)


def test_wide_traced_lengths_saturate():
    clamp = jax.jit(lambda used: describe(**PADDED, seqused_kv=used)[1].sequences.kv_len)
    assert clamp(np.uint32([2**32 - 1, 3])).tolist() == [7, 3]
    with jax.enable_x64(True):
        assert clamp(np.int64([2**32, 3 - 2**32])).tolist() == [7, 0]


@pytest.mark.parametrize(
    ("name", "shape", "layout", "page_size"),
    [
        ("pa_nz", (3, 2, 2, 48, 16), "PA_NZ", 48),
        ("PA_Nz", (3, 2, 3, 32, 16), "PA_NZ_TOKENS", 48),
        ("PA_NZ", (3, 2, 2, 32, 16), "PA_NZ", 32),
        ("PA_NZ_TOKENS", (3, 2, 2, 32, 16), "PA_NZ_TOKENS", 32),
    ],
)
def test_the_two_nz_layouts_are_told_apart(name, shape, layout, page_size):
    spec, _ = describe(**PAGED | keys(*shape) | {"layout_kv": name})
    assert (spec.layout_kv, spec.page_size, spec.extent_kv) == (layout, page_size, 2 * page_size)


def test_shapes_alone_describe_a_plain_call():
    shapes = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in PADDED.items()}
    spec, operands = describe(**shapes, causal=True, prefix=10**12, window=(10**12, None))
    assert (spec.left, spec.scale, operands.sequences.static) == (2**30, 32**-0.5, True)
    assert [field[0] for field in operands.sequences[:6]] == [0, 5, 0, 7, 2, 7]


def test_traced_lengths_are_clamped_to_the_arrays():
    names = ("cu_seqlens_q", "cu_seqlens_kv", "seqused_q", "seqused_kv", "q_offset", "prefix")
    clamp = jax.jit(lambda wild: describe(**RAGGED | wild, causal=True)[1].sequences)
    rng = np.random.default_rng(0)
    values = np.int32([-(2**31), -1, 0, 1, 3, 6, 8, 2**31 - 1])
    for _ in range(200):
        found = jax.device_get(clamp({n: rng.choice(values, 2 + ("cu_" in n)) for n in names}))
        for start, length, extent in ((*found[:2], 5), (*found[2:4], 7)):
            assert ((start >= 0) & (length >= 0) & (start + length <= extent)).all()
        assert (abs(found.offset) <= 2**29).all() and (found.prefix >= 0).all()
