"""What the xla backend promises beyond the shared suite."""

from unittest import mock

import jax
import numpy as np
import pytest

from pallas_fa.attention import layouts
from pallas_fa.attention.xla import blocks, softmax, tiles
from tests.pallas_fa.attention.cases import BF16, FP8, make_case, paginate
from tests.pallas_fa.attention.harness import Backend, judge

XLA = Backend("xla")


def scratch_bytes(function, *shapes):
    arguments = (jax.ShapeDtypeStruct(shape, BF16) for shape in shapes)
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def test_float32_keeps_its_precision():
    XLA.check(make_case([600, 600], [600, 600], dtype=np.float32, causal=True, grad=True))


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "with_sinks": True, "dtype": np.float16},
        {"window": (0, 0), "slack": 3},
        {"scale": 30.0, "mask_axes": "QK"},
        {"scale": 1e30, "causal": True, "q_offset": -5},
    ],
    ids=["sinks", "one-key", "sharp", "huge"],
)
@pytest.mark.parametrize("whole", [False, True])
def test_the_form_for_a_gpu_on_any_device(monkeypatch, options, whole):
    monkeypatch.setattr(tiles, "on_gpu", lambda: True)
    if not whole:
        monkeypatch.setattr(tiles, "_WHOLE_SCORES", 0)
        monkeypatch.setattr(softmax, "online", None)
    n = 43 + whole  # another shape is traced anew
    outputs = XLA.check(case := make_case([n] * 2, [n] * 2, **options))
    if "window" in options:
        np.testing.assert_array_equal(outputs["out"][:, :n, :1], case.v[:, :n])


def test_float32_keeps_its_precision_on_tensor_cores(monkeypatch):
    monkeypatch.setattr(blocks, "backends", mock.Mock())
    monkeypatch.setattr(blocks, "_SPLIT_ONCE", 32)
    XLA.check(make_case([45], [47], dtype=np.float32, scale=1.0, grad=True))


@pytest.mark.parametrize(
    ("options", "loops"),
    [
        ({"dtype": np.float32, "causal": True, "mask_axes": "QK", "layout": "BNSD"}, False),
        ({"window": (30, 2), "with_sinks": True, "heads": (4, 2)}, False),
        ({"window": (3, 0)}, True),  # the first keys, which no query sees, are not read
    ],
)
def test_a_small_call_on_a_gpu_is_one_tile(monkeypatch, options, loops):
    chosen, choose = [], tiles.choose_tiling
    monkeypatch.setattr(tiles, "on_gpu", lambda: True)
    monkeypatch.setattr(tiles, "choose_tiling", lambda *x: chosen.append(choose(*x)) or chosen[-1])
    XLA.check(make_case([21, 21], [39, 39], grad=True, **options))
    assert {tiling.whole for tiling in chosen} == {not loops}


@pytest.mark.parametrize(
    "options",
    [
        {"layout_kv": "PA_ND", "with_tree": True, "causal": True},
        {"layout": "TND", "window": (9, 0), "grad": True},
        {"bias_axes": "NQK", "window": (20, None), "mask_axes": "BK", "grad": True},
    ],
)
def test_decodes_of_unequal_length_share_their_steps(monkeypatch, options):
    monkeypatch.setattr(tiles, "choose_tiling", lambda *_: tiles.Tiling(2, 4, 16))
    XLA.check(make_case([3, 1, 0, 5, 2], [50, 7, 20, 33, 2], **options))


@pytest.mark.parametrize(
    "options", [{}, {"q_offset": -9}, {"window": (7, None)}, {"prefix": 30, "scale": 30.0}]
)
def test_the_diagonal_of_a_large_tile_is_halved(monkeypatch, options):
    monkeypatch.setattr(tiles, "on_gpu", lambda: True)
    monkeypatch.setattr(blocks, "_HALVED_QUERIES", 19)
    monkeypatch.setattr(tiles, "choose_tiling", lambda *_: tiles.Tiling(1, 19, 16))
    XLA.check(make_case([61, 44, 5], [61, 90, 0], causal=True, **options))


def test_memory_is_linear_with_gradients():
    gradients = jax.grad(lambda *x: XLA.attend(*x).astype(np.float32).sum(), (0, 1, 2))
    assert scratch_bytes(gradients, *[(1, 32768, 1, 128)] * 3) < 2**28


@pytest.mark.parametrize(
    ("layout_kv", "cache"), [("PA_BNBD", (8192, 8, 16, 128)), ("PA_NZ", (8192, 8, 8, 16, 16))]
)
def test_a_cache_is_read_in_place(layout_kv, cache):
    keywords = {"layout_kv": layout_kv, "block_table": np.zeros((1, 512), int), "seqused_kv": [99]}
    scratch = scratch_bytes(lambda *x: XLA.attend(*x, **keywords), (1, 1, 8, 128), cache, cache)
    assert scratch < np.prod(cache) / 4


@pytest.mark.parametrize("dtype", [np.int8, FP8])
def test_an_8_bit_cache_is_not_dequantised(dtype):
    cache, scale = jax.ShapeDtypeStruct((8192, 8, 16, 128), dtype), np.ones((8, 1, 128), "f4")
    keywords = {"layout_kv": "PA_BNBD", "block_table": np.zeros((1, 512), int), "seqused_kv": [99]}
    attend = jax.jit(lambda *x: XLA.attend(*x, k_scale=scale, v_scale=scale, **keywords))
    compiled = attend.lower(np.zeros((1, 1, 8, 128), BF16), cache, cache).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache.size / 4


def test_a_broadcast_bias_and_dropout_keep_memory_linear():
    def loss(q, bias):
        options = {"dropout_rate": 0.1, "dropout_key": np.uint32([0, 1])}
        return XLA.attend(q, q, q, bias=bias, **options).astype(np.float32).sum()

    assert scratch_bytes(jax.grad(loss, (0, 1)), (1, 32768, 1, 128), (32768,)) < 2**28


def test_tiles_that_masks_and_lengths_empty_are_skipped(monkeypatch):
    visits, scores = [], blocks.Block.scores

    def counted(*arguments):
        jax.debug.callback(lambda: visits.append(1))
        return scores(*arguments)

    monkeypatch.setattr(blocks.Block, "scores", counted)
    monkeypatch.setattr(tiles, "choose_tiling", lambda *_: tiles.Tiling(1, 16, 32))
    XLA.check(make_case([160, 1, 0], [160, 99, 50], window=(16, 0), dims=(8, 8)))
    jax.effects_barrier()
    assert len(visits) == 10 + 1


@pytest.mark.parametrize("layout_kv", ["PA_ND", "PA_NZ_TOKENS"])
def test_a_paged_gradient_lands_in_the_pages(layout_kv):
    paged = make_case([5], [40], layout_kv=layout_kv, grad=True)
    table, pages = paged.keywords["block_table"], len(paged.k)
    dense = make_case([5], [40], grad=True)
    paged.q, paged.dout, paged.dlse = dense.q, dense.dout, dense.dlse
    paged.k, paged.v = (
        paginate(layout_kv, x, table, pages, 16).astype(BF16) for x in (dense.k, dense.v)
    )
    outputs = XLA.run(paged)
    for name in ("dk", "dv"):
        cache = outputs[name]
        if layout_kv != "PA_ND":
            cache = layouts.nz_to_bnbd(layout_kv, cache).swapaxes(1, 2)
        outputs[name] = cache[table[0, :3]].reshape(1, 48, 1, 64)[:, :40]
        assert np.count_nonzero(cache) == np.count_nonzero(outputs[name])
    judge(outputs, dense)


@pytest.mark.parametrize("layout", ["PA_NZ", "PA_NZ_TOKENS"])
def test_nz_conversion(layout):
    arguments = [np.random.default_rng(0).random((64, 3, 48))], np.array([[1, 0]]), 2, 32
    converted = layouts.nz_to_bnbd(layout, paginate(layout, *arguments))
    np.testing.assert_array_equal(converted, paginate("PA_BNBD", *arguments))
