"""Mosaic and the TPU compiler take every kernel. The interpreter accepts some that they do not."""

import concurrent.futures
import itertools
import multiprocessing
import re

import numpy as np
import pytest

from lab import cycles
from tests.pallas_fa.attention import offline
from tests.pallas_fa.attention.cases import BF16, FP8, FP16, PAGED, random_options
from tests.pallas_fa.attention.test_options import OPTIONS
from tests.tpu_lowering import lowered_text

UNPAGED = ("BSND", "BNSD", "TND")
DIMS = ((64, 64), (72, 72), (128, 128), (192, 128), (256, 256))
DTYPES = (BF16, FP16)
FEATURES = (
    {"causal": True},
    {"window": (300, 5), "with_sinks": True},
    {"causal": True, "prefix": 9, "softcap": 30.0},
    {"mask_axes": "BNQK"},
)


@pytest.fixture(scope="module")
def compile_for():
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, offline.set_up) as child:

        def compile_for(chip, options, **more):
            hlo = child.submit(offline.compiled_hlo, chip, options, **more).result()
            assert hlo.count('"tpu_custom_call"') == (2 if options.get("grad") else 1)
            return hlo

        yield compile_for


def lower_for(chip, options):
    program, arrays = offline.program_of(options)
    text = lowered_text(program, *arrays, chip=chip)
    assert text.count("@tpu_custom_call") == (2 if options.get("grad") else 1)
    return text


@pytest.fixture(params=["lowered", pytest.param("compiled", marks=pytest.mark.libtpu)])
def build_for(request):
    return lower_for if request.param == "lowered" else request.getfixturevalue("compile_for")


def call(layout_kv, dims, dtype, turn):
    """Training on keys that are not paged; on pages, a decode or a mixed batch."""
    options = {"kv_lengths": [260, 7], "heads": (4, 2), "dims": dims, "dtype": dtype}
    if layout_kv in UNPAGED:
        options |= {"q_lengths": [40, 7], "layout": layout_kv, "grad": True}
    elif turn % 2:
        options |= {"q_lengths": [1, 1], "layout": "BSND"}
    else:
        options |= {"q_lengths": [40, 1], "layout": "TND"}
    features = FEATURES[turn % (3 if options["layout"] == "TND" else 4)]
    return options | features | {"layout_kv": layout_kv, "page_size": 32}


def param(chip, layout, dims, dtype, turn, marks=()):
    name = f"{chip}-{layout}-{dims[0]}-{np.dtype(dtype).name}-{turn}"
    return pytest.param(chip, call(layout, dims, dtype, turn), id=name, marks=marks)


def covering():
    """On each family of chips, both kernels meet each of their layouts, head dims and dtypes."""
    for shift, chips in enumerate([("v4",), ("v5e", "v5p"), ("v6e", "v7x")]):
        for turn, dims in enumerate(DIMS, shift):
            yield param(chips[turn % len(chips)], UNPAGED[turn % 3], dims, DTYPES[turn % 2], turn)
        for turn, layout in enumerate(PAGED, shift):
            dims = DIMS[2 if layout == "PA_NZ" else (turn + 2) % 5]
            yield param(chips[turn % len(chips)], layout, dims, DTYPES[turn // 2 % 2], turn + 8)


def every_combination():
    product = itertools.product(cycles.CHIPS, UNPAGED + PAGED, DIMS, DTYPES)
    for turn, (chip, layout, dims, dtype) in enumerate(product):
        if layout != "PA_NZ" or dims[0] % 16 == 0:
            yield param(chip, layout, dims, dtype, turn // 2 + 20, pytest.mark.slow)


@pytest.mark.parametrize(("chip", "options"), [*covering(), *every_combination()])
def test_layouts_and_head_dims(build_for, chip, options):
    build_for(chip, options)


def options_on_chips():
    for shift, chip in enumerate(cycles.CHIPS):
        for name, (q_lengths, kv_lengths, options) in OPTIONS.items():
            quick = list(OPTIONS).index(name) % len(cycles.CHIPS) == shift
            options = options | {"q_lengths": q_lengths, "kv_lengths": kv_lengths}
            marks = () if quick else pytest.mark.slow
            yield pytest.param(chip, options, id=f"{chip}-{name}", marks=marks)


@pytest.mark.parametrize(("chip", "options"), list(options_on_chips()))
def test_options_of_training_and_serving(build_for, chip, options):
    build_for(chip, options)


@pytest.mark.libtpu
@pytest.mark.parametrize(
    ("chip", "layout", "heads", "dims", "features"),
    [
        ("v4", "TND", (2, 2), (128, 128), FEATURES[0]),
        ("v5e", "BNSD", (2, 1), (128, 128), FEATURES[2]),
        ("v5p", "BSND", (4, 2), (192, 128), FEATURES[1]),
        ("v6e", "TND", (2, 1), (64, 64), {}),
        ("v7x", "BSND", (2, 2), (256, 256), {}),
    ],
)
def test_a_prefill_copies_no_tensor(compile_for, chip, layout, heads, dims, features):
    options = {"q_lengths": [128, 128], "kv_lengths": [128, 128], "heads": heads, "dims": dims}
    hlo = compile_for(chip, options | features | {"layout": layout})
    ops = set(re.findall(r"= bf16\[\S+ ([\w-]+)\(", hlo))
    assert "flash_attention_prefill" in hlo and not ops & {"copy", "fusion", "transpose", "pad"}


@pytest.mark.libtpu
@pytest.mark.parametrize(
    ("chip", "layout", "dtype", "dim"),
    [("v4", "PA_ND", BF16, 128), ("v6e", "PA_BNBD", FP16, 128), ("v5p", "PA_ND", BF16, 64)],
)
def test_a_cache_of_bfloat16_or_of_bits_is_read_in_place(compile_for, chip, layout, dtype, dim):
    options = {"q_lengths": [1, 1], "kv_lengths": [2100, 1], "heads": (32, 8), "dims": (dim, dim)}
    options |= {"layout_kv": layout, "dtype": dtype}
    hlo = compile_for(chip, options, keys_as_bits=dtype == FP16, row_major=dim == 64)
    pages = 2100 // 16 + 4
    assert set(re.findall(rf"= \w+\[{pages},\S+ ([\w-]+)\(", hlo)) == {"parameter"}


@pytest.mark.slow
@pytest.mark.libtpu
@pytest.mark.parametrize("chip", ["v4", "v6e"])
@pytest.mark.parametrize(
    "options",
    [
        {"kv_dtype": np.int8, "layout_kv": "PA_BNBD", "heads": (32, 8), "dims": (128, 128)},
        {"kv_dtype": FP8, "layout_kv": "PA_ND", "heads": (32, 8), "dims": (128, 128)},
        {"rope_dim": 64, "layout_kv": "PA_ND", "heads": (128, 1), "dims": (512, 512)},
    ],
    ids=["int8", "fp8", "latent"],
)
def test_an_8_bit_or_latent_cache_is_read_in_place(compile_for, chip, options):
    hlo = compile_for(chip, options | {"q_lengths": [1, 1], "kv_lengths": [2100, 1]})
    # XLA may prefetch so small a cache into another memory space, S(n). That is no copy in HBM.
    cache = rf"= \w+\[{2100 // 16 + 4},[\d,]+,{options['dims'][0]}\][^S ]* ([\w-]+)\("
    assert set(re.findall(cache, hlo)) - {"bitcast"} == {"parameter"}


@pytest.mark.slow
@pytest.mark.libtpu
@pytest.mark.parametrize("chip", ["v4", "v6e"])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("all-of-training", {"window": None, "dims": (128, 128)}),
        ("all-of-training", {"window": None, "dims": (256, 256), "dtype": FP16}),
        ("documents", {"dims": (128, 128)}),
        ("fp8-token", {"heads": (32, 8), "with_tree": True, "alibi_axes": "N"}),
        ("latent-mixed", {}),
    ],
)
def test_the_largest_tiles_of_the_options_fit_in_vmem(compile_for, chip, name, change):
    compile_for(chip, OPTIONS[name][2] | {"q_lengths": [2048], "kv_lengths": [4096]} | change)


@pytest.mark.slow
@pytest.mark.libtpu
@pytest.mark.parametrize("chip", cycles.CHIPS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dims", [(128, 128), (256, 256)])
@pytest.mark.parametrize(
    "options",
    [
        {"layout": "BNSD", "heads": (1, 1), "grad": True},
        {"layout": "BSND", "heads": (4, 1), "grad": True, "mask_axes": "K", "with_sinks": True},
        {"layout": "TND", "layout_kv": "PA_ND", "heads": (16, 8), "window": (3000, 0)},
    ],
    ids=["plain", "dense-mask", "serving"],
)
def test_the_largest_tiles_fit_in_vmem(compile_for, chip, dtype, dims, options):
    lengths = {"q_lengths": [4096], "kv_lengths": [8192]}
    compile_for(chip, options | lengths | {"dims": dims, "dtype": dtype})


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_random_options(build_for, seed):
    options = random_options(np.random.default_rng(seed), 700, 3)
    build_for(cycles.CHIPS[seed % 5], options)


@pytest.mark.parametrize(
    ("chip", "layout", "heads", "dims"),
    [
        ("v5p", "BSND", (4, 2), (192, 128)),
        ("v4", "BSND", (4, 4), (80, 80)),
        ("v4", "TND", (8, 4), (128, 128)),
        ("v5e", "TND", (3, 3), (16, 48)),
        ("v5p", "BNSD", (2, 1), (96, 256)),
        ("v6e", "BSND", (8, 1), (128, 128)),
        ("v6e", "TND", (4, 4), (144, 240)),
        ("v7x", "TND", (6, 2), (256, 32)),
    ],
)
@pytest.mark.parametrize(
    "features", [{}, FEATURES[1], FEATURES[2]], ids=["full", "window", "prefix"]
)
def test_prefills_of_odd_shapes(build_for, chip, layout, heads, dims, features):
    options = {"q_lengths": [150, 120], "kv_lengths": [100, 37], "heads": heads, "dims": dims}
    assert "flash_attention_prefill" in build_for(chip, options | features | {"layout": layout})
