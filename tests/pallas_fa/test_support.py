"""Keeps the table of docs/kernels/support.md true. The calls are traced, not run."""

import functools
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_fa import (
    dot_product_attention,
    gated_delta_rule,
    grouped_matmul,
    latent_attention,
    lightning_indexer,
    moe,
    plan_attention,
    route,
    top_k,
)
from tests.pallas_fa.attention.cases import BF16, FP8, FP16, PAGED, make_case
from tests.pallas_fa.attention.harness import Backend
from tests.pallas_fa.moe import layers

PAGE = Path(__file__).parents[2] / "docs/kernels/support.md"
PLATFORMS = {"gpu": "cuda", "tpu": "tpu", "xla": "cpu"}


def attention(transform=lambda function: function, planned=False, **options):
    def call(backend):
        case = make_case([8, 8], [16, 16], **options)
        keywords = {
            name: jnp.asarray(x) if isinstance(x, np.ndarray) else x
            for name, x in case.keywords.items()
        }
        learned = {name: keywords.pop(name) for name in ("sinks", "bias") if name in keywords}

        def attend(q, k, v, learned):
            plan = plan_attention(q, k, v, cores=2, **keywords) if planned else None
            return Backend(backend).attend(q, k, v, plan=plan, **learned, **keywords)

        return transform(attend)(case.q, case.k, case.v, learned)

    return call


def router(transform=lambda function: function, width=16, k=2, dtype=FP16, **options):
    def call(**kernel):
        function = transform(lambda logits: route(logits, None, k, **options, **kernel)[0])
        return function(np.zeros((8, width), dtype))

    return call


def experts(transform=lambda function: function, count=2, width=16, **options):
    def call(**kernel):
        layer = layers.make_layer(4, 16, width, count, 2, **options)
        return transform(lambda x: moe(**layer | {"x": x}, **kernel))(layer["x"])

    return call


def grouped(transform=lambda function: function, **options):
    def call(**kernel):
        product = layers.make_product([1, 3], 4, 16, 16, **options)
        if product["x"].itemsize == 1:
            product["x_scale"] = np.ones((4, 1), np.float32)
        return transform(lambda x: grouped_matmul(**product | {"x": x}, **kernel))(product["x"])

    return call


def delta_rule(transform=lambda function: function, tokens=9, dims=(16, 32), dtype=BF16):
    def call(**kernel):
        q, v = (np.zeros((1, tokens, 1, dim), dtype) for dim in dims)
        return transform(lambda v: gated_delta_rule(q, q, v, q[..., 0], q[..., 0], **kernel))(v)

    return call


def drop_in(**options):
    return functools.partial(dot_product_attention, *np.zeros((3, 1, 8, 1, 64), BF16), **options)


def selection(width, k, dtype):
    return functools.partial(top_k, np.zeros((8, width), dtype), k)


def latent(transform=lambda function: function, dtype=BF16, **options):
    def call(backend):
        def attend(q):
            kv = np.zeros((1, 16, 1, 512), dtype)
            return latent_attention(q, None, kv, None, scale=1.0, **options, backend=backend)

        return transform(attend)(np.zeros((1, 1, 2, 512), BF16))

    return call


def indexer(dtype, heads=2, dim=8, top_k=4, keys=16):
    def call(backend):
        q, k = jnp.zeros((1, 2, heads, dim), dtype), jnp.zeros((1, keys, 1, dim), dtype)
        return lightning_indexer(q, k, q[..., 0], top_k, backend=backend)

    return call


def reverse(function):
    def gradients(*primals):
        out, pull_back = jax.vjp(function, *primals)
        return pull_back(out)

    return gradients


def forward(function):
    return lambda *primals: jax.jvp(function, primals, primals)[1]


def mapped(function):
    return lambda *arguments: jax.vmap(function)(*jax.tree.map(lambda x: x[None], arguments))


EVERY_MASK = {"causal": True, "window": (5, 0), "q_offset": 2, "prefix": 3, "mask_axes": "QK"}
DROPOUT = {"dropout_rate": 0.1, "dropout_key": np.uint32([0, 1])}
LATENT = {"dims": (512, 512), "rope_dim": 64, "layout_kv": "PA_ND"}
CALLS = {
    "flash_attention": {
        "float16, bfloat16": [attention(dtype=FP16)],  # every other row is bfloat16
        "float32": [attention(dtype=np.float32)],
        "BSND, BNSD, grouped heads, head dims to 256, another for v": [
            attention(layout="BNSD", layout_kv="BSND", dims=(256, 21))
        ],
        "head dims to 512, with causal, window, sinks, softcap, tree_mask": [
            attention(dims=(512, 264), causal=True, window=(5, 0), softcap=2.0, with_sinks=True),
            attention(dims=(264, 512), layout_kv="PA_ND", with_tree=True),
        ],
        "head dims of exactly 512, also with 8-bit keys, PA_NZ or pages of any size": [
            attention(dims=(512, 512), layout_kv="PA_ND", page_size=1, kv_dtype=FP8),
            attention(dims=(512, 512), layout_kv="PA_NZ"),
        ],
        "head dims over 256 with other options or grad; over 512": [
            attention(dims=(264, 264), mask_axes="K"),
            attention(reverse, dims=(264, 264)),
            attention(dims=(520, 64)),
            attention(dims=(512, 264), kv_dtype=FP8),
        ],
        "TND, traced lengths, a traced window, a plan": [
            attention(layout="TND", slack=1, planned=True),
            attention(window=np.int32([3, 0])),
        ],
        "paged keys in PA_ND, PA_BNBD, PA_NZ, PA_NZ_TOKENS": [
            attention(layout_kv=layout) for layout in PAGED
        ],
        "pages that are no multiple of 16 (head dims to 256), or over 1024": [
            attention(layout_kv="PA_ND", page_size=1),
            attention(layout_kv="PA_ND", page_size=2048),
        ],
        "causal, window, offset, prefix, dense mask, sinks, softcap, LSE": [
            attention(with_sinks=True, softcap=9.0, return_lse=True, **EVERY_MASK)
        ],
        "grad of q, k, v and sinks; vmap; deterministic": [
            attention(lambda f: mapped(reverse(f)), with_sinks=True, deterministic=True)
        ],
        "bias, alibi_slopes, segment_ids, dropout; grad with them, and of bias": [
            attention(reverse, bias_axes="NQK", alibi_axes="N", documents=2, **DROPOUT),
            attention(dropout_axes="QK"),
        ],
        "int8 and float8_e4m3fn keys and values": [
            attention(kv_dtype=FP8, layout_kv="PA_ND", scale_by=("token", "tensor")),
            attention(kv_dtype=np.int8, scale_by=("channel", "head")),
        ],
        "grad with 8-bit keys": [attention(reverse, kv_dtype=FP8)],
        "tree_mask": [attention(with_tree=True, layout_kv="PA_ND")],
        "grad with tree_mask": [attention(reverse, with_tree=True)],
        "grad with paged keys": [attention(reverse, layout_kv="PA_ND")],
        "forward mode": [attention(forward, dtype=FP16)],
        "second derivatives": [attention(lambda f: reverse(reverse(f)), dtype=FP16)],
    },
    "latent_attention": {
        "512 latent and 64 rotary dims": [attention(causal=True, **LATENT)],
        "an 8-bit cache; tree_mask": [attention(kv_dtype=FP8, with_tree=True, **LATENT)],
        "no rotary part, sinks, window": [latent(sinks=np.zeros(2), window=(4, 0))],
        "indices; a scale for each block of channels": [
            latent(indices=[[[0]]]),
            latent(dtype=FP8, kv_scale=np.ones((1, 16, 1, 4))),
        ],
        "grad, with or without indices": [latent(reverse), latent(reverse, indices=[[[0]]])],
        "grad with paged keys": [attention(reverse, **LATENT)],
        "grad with an 8-bit cache": [latent(reverse, FP8)],
    },
    "dot_product_attention": {
        "bias, dropout": [
            drop_in(bias=np.zeros((8, 8), BF16), dropout_rate=0.1, dropout_rng=np.uint32([0, 1]))
        ],
        "sown weights": [drop_in(module=SimpleNamespace(sow=lambda *_: None))],
    },
    "route": {
        "float16, bfloat16, float32": [router(dtype=dtype) for dtype in (FP16, BF16, np.float32)],
        "softmax, sqrtsoftplus, groups, no renormalising": [
            router(scoring="sqrtsoftplus", n_groups=4, top_groups=2, group_score="max"),
            router(scoring="softmax", n_groups=4, top_groups=2, renormalize=False),
        ],
        "vmap, derivatives in both modes": [router(lambda f: mapped(forward(reverse(f))))],
        "1024 experts, 32 chosen, 32 shared": [router(width=1056, k=32, n_shared=32)],
        "more experts, chosen or shared than that": [
            router(width=1025),
            router(width=64, k=33),
            router(width=64, n_shared=33),
        ],
    },
    "moe": {
        "float16, bfloat16; biases, grad, vmap": [
            experts(lambda f: mapped(reverse(f)), dtype=FP16, bias=True)
        ],
        "int8 and float8_e4m3fn weights": [experts(w_dtype=FP8, blocks=layers.by_channel)],
        "float32; over 1024 experts; widths that are no multiple of 8": [
            experts(dtype=np.float32),
            experts(count=1025),
            experts(width=12),
        ],
    },
    "grouped_matmul": {
        "float16, bfloat16, grad; 8-bit weights; an 8-bit x with scales by column": [
            grouped(reverse, dtype=FP16),
            grouped(w_dtype=np.int8, blocks=(2, 1, 16)),
            grouped(dtype=FP8, blocks=(2, 1, 16)),
        ],
        "float32": [grouped(dtype=np.float32)],
    },
    "gated_delta_rule": {
        "bfloat16, grad, vmap; a decode in any dtype": [
            delta_rule(lambda f: mapped(reverse(f))),
            delta_rule(tokens=8, dtype=np.float32),
        ],
        "a prefill in float16 or float32, or with Dk over 128; grad with Dv over 128": [
            delta_rule(dtype=FP16),
            delta_rule(dims=(136, 32)),
            delta_rule(reverse, dims=(16, 136)),
        ],
    },
    "top_k": {
        "floats and integers of up to 32 bits, any width": [
            selection(3000, 2, np.float32),
            selection(5, 2, np.int8),
        ],
        "k from 257 to 4096": [selection(300, 257, np.float32), selection(4096, 4096, BF16)],
        "k over 4096": [selection(5000, 4097, np.float32)],
    },
    "lightning_indexer": {
        "float16, bfloat16, float8_e4m3fn; up to 128 heads of 256, 4096 chosen of 524,288": [
            indexer(FP8, 128, 256, 4096),
            indexer(FP16, keys=524_288),
        ],
        "float32, more than that, or pages that are no multiple of 16": [
            indexer(np.float32),
            indexer(BF16, heads=129),
        ],
    },
}
# Not any error: each of these is a refusal in words.
REFUSAL = "use backend='xla'|no gradient|no second derivative|forward-mode|not supported|from 1 to"
REFUSAL += "|is not a backend of"


def cells():
    section = PAGE.read_text("utf-8").split("## Support")[1].replace("`", "")
    lines = (line for line in section.splitlines() if line.startswith("|"))
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [
        (call, feature, backend, answer)
        for call, feature, *answers in rows
        for backend, answer in zip(header[2:], answers, strict=True)
    ]


def test_the_table_has_a_cell_for_every_call_on_every_backend():
    assert [cell[:3] for cell in cells()] == [
        (call, feature, backend)
        for call, features in CALLS.items()
        for feature in features
        for backend in PLATFORMS
    ]


@pytest.mark.parametrize(("call", "feature", "backend", "answer"), cells())
def test_cell(call, feature, backend, answer):
    for function in CALLS[call][feature]:
        trace = jax.jit(functools.partial(function, backend=backend)).trace
        if {"yes": True, "no": False}[answer]:
            assert has_kernel(trace().jaxpr) == (backend != "xla")
        else:
            with pytest.raises((ValueError, TypeError, NotImplementedError), match=REFUSAL):
                trace().lower(lowering_platforms=(PLATFORMS[backend],))


def has_kernel(jaxpr):
    return any(
        equation.primitive.name in ("pallas_call", "mpmd_map", "core_map")
        or any(map(has_kernel, jax.extend.core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )
