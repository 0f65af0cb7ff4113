"""What the shared suite's small inputs do not reach in the TPU kernels, and their pure parts."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from pallas_fa import _jax_compat
from pallas_fa.attention.arguments import describe
from pallas_fa.attention.tpu import matmul, prefetch, prefill, tiling
from pallas_fa.attention.tpu.operands import prepare
from pallas_fa.attention.tpu.schedule import WorkTile, list_work_tiles
from tests.pallas_fa.attention.cases import (
    FP16,
    Case,
    make_case,
    more_random_options,
    random_options,
)
from tests.pallas_fa.attention.harness import BACKENDS, assert_same_bits

on_tpu = pytest.mark.parametrize("backend", [b.param() for b in BACKENDS if b.name == "tpu"])


@pytest.fixture(autouse=True)
def general_kernel(monkeypatch):
    """test_tpu_prefill.py has the other one."""
    monkeypatch.setattr(prefill, "takes", lambda *_: False)


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles of 128 by 128 on a chip with two cores, so that small inputs take many steps."""
    largest = tiling._largest
    monkeypatch.setattr(tiling, "_largest", lambda *x: tuple(min(n, 128) for n in largest(*x)))
    two_cores = functools.partial(pltpu.InterpretParams, num_cores_or_threads=2)
    monkeypatch.setattr(pltpu, "InterpretParams", two_cores)
    _jax_compat.patch_interpreter_threads()


@on_tpu
def test_many_blocks_with_a_score_far_above_the_first_maximum(backend, small_tiles):
    case = make_case([140], [600], heads=(1, 1), causal=True, grad=True)
    case.k[0, 200] = 16 * case.q[0, 70]  # a weight of about e^128, unless its step is redone
    backend.check(case)


@on_tpu
def test_whole_blocks_that_need_no_mask_beside_padding_rows(backend, small_tiles):
    backend.check(make_case([150], [256], heads=(1, 1), grad=True))


@on_tpu
def test_a_long_block_is_masked_in_parts(backend, monkeypatch):
    monkeypatch.setattr(tiling, "_largest", lambda *_: (128, 1024))
    backend.check(make_case([130], [2700], heads=(1, 1), window=(2500, 0)))


@on_tpu
def test_ragged_sequences_share_tiles_and_blocks(backend, small_tiles):
    options = {"layout": "TND", "heads": (2, 2), "dtype": FP16, "window": (300, 0), "slack": 3}
    backend.check(make_case([1, 150, 0, 9], [70, 400, 5, 9], grad=True, **options))


@on_tpu
def test_token_major_pages_with_tables_too_large_to_prefetch(backend, small_tiles, monkeypatch):
    monkeypatch.setattr(prefetch, "PREFETCHED_WORDS", 0)
    monkeypatch.setattr(prefetch, "CHUNK_ROWS", 2)
    options = {"layout": "TND", "layout_kv": "PA_ND", "heads": (4, 2), "dims": (128, 128)}
    backend.check(make_case([70, 1, 1], [270, 130, 3], page_size=64, causal=True, **options))


@on_tpu
@pytest.mark.slow
def test_a_ragged_sequence_has_the_same_bits_beside_others(backend):
    options = {"layout": "TND", "causal": True, "deterministic": True}
    crowd = make_case([37, 150], [90, 400], grad=True, **options)
    lengths = {"cu_seqlens_q": [0, 150], "cu_seqlens_kv": [0, 400]}
    tensors = crowd.q[37:], crowd.k[90:], crowd.v[90:]
    alone = Case(*tensors, options | lengths, crowd.dout[37:], crowd.dlse[:, 37:])
    expected, outputs = backend.check(alone), backend.run(crowd)
    assert_same_bits(outputs.pop("lse")[:, 37:], expected["lse"])
    for name, x in outputs.items():
        assert_same_bits(x[-len(expected[name]) :], expected[name])


@on_tpu
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1040))
def test_random_options_over_many_tiles(backend, small_tiles, seed):
    options = random_options(np.random.default_rng(seed), 420, 3)
    heads_q, heads_kv = options["heads"]
    options["heads"] = min(heads_q // heads_kv, 3) * min(heads_kv, 2), min(heads_kv, 2)
    backend.check(make_case(seed=seed, **options))


@on_tpu
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2000, 2030))
def test_random_options_of_training_and_serving(backend, small_tiles, seed):
    rng = np.random.default_rng(seed)
    options = more_random_options(rng, random_options(rng, 300, 2))
    heads_q, heads_kv = options["heads"]
    options["heads"] = min(heads_q // heads_kv, 3) * min(heads_kv, 2), min(heads_kv, 2)
    backend.check(make_case(seed=seed, **options))


@on_tpu
@pytest.mark.parametrize(
    "bias_axes", ["QK", *(pytest.param(x, marks=pytest.mark.slow) for x in ("NQ", "K"))]
)
def test_two_cores_add_to_a_shared_bias_across_documents(backend, small_tiles, bias_axes):
    ids = np.repeat(np.int32([[4, 1, 4]]), [128, 128, 140], 1)
    options = {"segment_ids": (ids[:, :140], ids), "bias_axes": bias_axes}
    backend.check(make_case([140], [396], heads=(2, 2), grad=True, **options))


@pytest.mark.parametrize("as_mask", [False, True])
def test_blocks_that_documents_leave_empty_or_full_are_known(as_mask):
    ids = np.repeat(np.int32([[9, 0, 5, 9, -1]]), [256, 200, 56, 128, 128], 1)
    sees = (ids == ids.T) & (ids >= 0)
    x, tiles = jax.ShapeDtypeStruct((1, 768, 1, 64), jnp.bfloat16), tiling.Tiling(128, 128)
    spec, operands = describe(x, x, x, **({"mask": sees} if as_mask else {"segment_ids": ids}))
    grid = prepare(spec, operands, operands.sequences, tiles, False).grid
    blocks = sees.reshape(6, 128, 6, 128)
    np.testing.assert_array_equal(grid.kinds[0], 1 * blocks.any((1, 3)) + blocks.all((1, 3)))
    assert grid.work_tiles.first_key.tolist() == [0, 0, 256, 256, 0, 0]
    assert grid.work_tiles.stop_key.tolist() == [640, 640, 512, 512, 640, 0]


def test_every_float16_is_widened_exactly_and_is_the_sum_of_two_bfloat16():
    bits = np.arange(1 << 16).astype(np.int16)
    values = bits.view(FP16).astype(np.float32)
    np.testing.assert_array_equal(jax.jit(matmul.widen)(bits), values)
    high, low = (np.asarray(x, np.float32) for x in jax.jit(matmul.hi_lo)(bits))
    finite = np.isfinite(values)
    np.testing.assert_array_equal(high[finite] + low[finite], values[finite])


@pytest.mark.parametrize("seed", range(20))
def test_items_hold_exactly_the_keys_that_their_rows_see(seed):
    rng = np.random.default_rng(seed)
    q_len, kv_len = rng.integers(0, 101, (2, 3))
    left, right = (int(n) for n in rng.integers(0, 80, 2))
    x = jax.ShapeDtypeStruct((3, 100, 1, 64), jnp.bfloat16)
    spec, operands = describe(x, x, x, window=(left, right), seqused_q=q_len, seqused_kv=kv_len)
    sequences = jax.tree.map(np.asarray, operands.sequences)
    work_tiles = list_work_tiles(spec, sequences, tiling.Tiling(32, 128))
    for work in map(WorkTile._make, zip(*np.broadcast_arrays(*work_tiles), strict=True)):
        rows = np.arange(q_len[work.sequence])[32 * work.tile :][:32]
        assert work.stop_row - work.first_row == len(rows)
        keys = np.arange(kv_len[work.sequence])
        distance = keys - (rows + len(keys) - q_len[work.sequence])[:, None]
        sees = (distance >= -left) & (distance <= right)
        assert list(range(work.first_key, work.stop_key)) == list(keys[sees.any(0)])
        shared = keys[sees.all(0) & sees.any(0)]
        assert list(range(work.first_full, work.stop_full)) == list(shared)
