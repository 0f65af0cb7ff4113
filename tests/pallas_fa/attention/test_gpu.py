"""The Hopper kernels' device code, which the interpreter replaces, lowers for CUDA on any host."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import pallas_fa


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def lowered(q, k, v, traced=None, grad=False, **keywords):
    def attend(q, k, v, traced):
        return pallas_fa.flash_attention(q, k, v, backend="gpu", **keywords, **traced)

    function = jax.grad(lambda *x: attend(*x).sum(dtype=jnp.float32), (0, 1, 2)) if grad else attend
    return jax.jit(function).trace(q, k, v, traced or {}).lower(lowering_platforms=("cuda",))


def launches(program):
    return len(re.findall(r"custom_call @mosaic_gpu", program.as_text()))


def test_a_prefill_with_static_lengths_is_one_launch_and_nothing_else():
    q, kv = shaped(4, 1000, 16, 128), shaped(4, 1000, 4, 128)
    program = lowered(q, kv, kv, causal=True)
    assert launches(program) == 1
    operations = set(re.findall(r"stablehlo\.(\w+)", program.as_text()))
    assert operations <= {"constant", "custom_call", "optimization_barrier"}


@pytest.mark.parametrize("dims", [(256, 256), (256, 128), (192, 192), (256, 192)])
def test_cut_gradients_of_wide_heads_fit_in_shared_memory(dims):
    q, k, v = shaped(1, 2048, 16, dims[0]), *(shaped(1, 2048, 1, d) for d in dims)
    program = lowered(q, k, v, grad=True)
    assert f"<1x2048x1x{sum(dims)}xf32>" in program.as_text()  # the sums of dK and dV


def test_a_paged_decode_reads_the_cache_in_place():
    cache = shaped(4099, 16, 8, 128, dtype=jnp.float16)
    traced = {
        "block_table": shaped(3, 999, dtype=jnp.int32),
        "seqused_kv": shaped(3, dtype=jnp.int32),
    }
    q = shaped(3, 1, 32, 128, dtype=jnp.float16)
    program = lowered(q, cache, cache, traced, layout_kv="PA_ND", window=(5000, 0))
    assert launches(program) == 2  # the second merges the rows that were cut
    on_cache = [line for line in program.as_text().splitlines() if "4099x" in line]
    assert set(re.findall(r"stablehlo\.(\w+)", "".join(on_cache))) == {"custom_call"}


@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (64, 64), (64, 2111)])
def test_a_traced_serving_batch_launches_nothing_for_its_plan(batch, tokens):
    q, cache = shaped(tokens, 32, 128), shaped(4099, 16, 8, 128)
    shapes = {"block_table": (batch, 999), "seqused_kv": (batch,), "cu_seqlens_q": (batch + 1,)}
    traced = {name: shaped(*shape, dtype=jnp.int32) for name, shape in shapes.items()}
    program = lowered(q, cache, cache, traced, layout="TND", layout_kv="PA_ND")
    assert launches(program) == 2
    operations = set(re.findall(r"stablehlo\.(\w+)", program.as_text()))
    unused_clamps = {"slice", "convert", "subtract", "minimum", "maximum"}  # XLA removes them
    free = {"constant", "custom_call", "output_operand_alias", "reshape", "broadcast_in_dim"}
    assert operations <= free | {"optimization_barrier"} | unused_clamps


@pytest.mark.parametrize(
    ("dims", "deterministic", "expected"), [((72, 72), False, 2), ((192, 128), True, 3)]
)
def test_gradients_with_every_mask(dims, deterministic, expected):
    q, k, v = (shaped(2, 2, 200, d) for d in (dims[0], *dims))
    traced = {"mask": shaped(2, 1, 200, 200, dtype=bool), "sinks": shaped(2, dtype=jnp.float32)}
    keywords = {"causal": True, "window": (99, None), "prefix": 7, "softcap": 30.0}
    program = lowered(q, k, v, traced, True, layout="BNSD", deterministic=deterministic, **keywords)
    assert launches(program) == expected


def test_gradients_with_every_option_of_training():
    q, kv = shaped(2, 600, 4, 64), shaped(2, 600, 2, 64)
    traced = {
        "bias": shaped(4, 600, 600),
        "alibi_slopes": shaped(4, dtype=jnp.float32),
        "segment_ids": shaped(2, 600, dtype=jnp.int32),
        "dropout_key": shaped(2, dtype=jnp.uint32),
    }
    program = lowered(q, kv, kv, traced, grad=True, dropout_rate=0.1)
    assert launches(program) == 2
    assert "2x4x600x600" not in program.as_text()  # neither the bias nor a mask is expanded


def test_an_8_bit_nz_cache_is_read_in_place():
    cache = shaped(4099, 2, 4, 16, 32, dtype=jnp.int8)
    traced = {
        "block_table": shaped(3, 99, dtype=jnp.int32),
        "seqused_kv": shaped(3, dtype=jnp.int32),
        "k_scale": shaped(2, 4, 1, 32, dtype=jnp.float32),
        "tree_mask": shaped(3, 4, 4, dtype=bool),
    }
    program = lowered(shaped(3, 4, 8, 128), cache, cache, traced, layout_kv="PA_NZ")
    on_cache = [line for line in program.as_text().splitlines() if "4099x" in line]
    assert set(re.findall(r"stablehlo\.(\w+)", "".join(on_cache))) == {"reshape", "custom_call"}


def test_a_latent_decode_that_fills_the_gpu_is_one_launch():
    attend = functools.partial(pallas_fa.latent_attention, scale=0.07, backend="gpu")
    tensors = (shaped(64, *rows, dim) for rows in ((1, 128), (4096, 1)) for dim in (512, 64))
    assert launches(jax.jit(attend).trace(*tensors).lower(lowering_platforms=("cuda",))) == 1
