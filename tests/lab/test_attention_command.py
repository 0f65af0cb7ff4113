import random
import re
import struct

import numpy as np
import pytest

from lab import cases
from lab.commands.attention.flags import AttentionFlags
from npu_runner.store import Store
from tests.lab.workbench import oplab, small, store_of

SHAPE = ("--B", 2, "--N1", 2, "--S1", 6, "--S2", 4, "--D", 16, "--mask", 1, "--name", "x")


def example_values(seed, count, low, high):
    """The example's arithmetic, one element at a time, on Python's own MT19937."""
    state = [seed]
    for i in range(1, 624):
        state.append((1812433253 * (state[-1] ^ state[-1] >> 30) + i) % 2**32)
    generator = random.Random()
    generator.setstate((3, (*state, 624), None))
    for _ in range(count):
        unit = np.float32(generator.getrandbits(32)) / np.float32(2**32)
        (bits,) = struct.unpack("I", unit * (np.float32(high) - np.float32(low)) + np.float32(low))
        exponent = (bits >> 23 & 255) - 112
        yield bits >> 16 & 0x8000 | (exponent << 10 | bits >> 13 & 1023 if exponent > 0 else 0)


def test_the_defaults_give_the_examples_inputs():
    inputs = AttentionFlags().recipe().inputs()
    assert [inputs[name].shape for name in "qv"] == [(1, 19, 640, 128), (1, 19, 1024, 128)]
    assert inputs["q"].ravel()[:3].tolist() == [-2.5078125, 5.9296875, 9.0078125]
    assert inputs["v"].ravel()[:3].tolist() == [2.740234375, 4.99609375, 8.9296875]


@pytest.mark.parametrize(("low", "high"), [(-1e-4, 1e-4), (0.1, 0.7), (-300, 5)])
def test_other_ranges_are_truncated_and_flushed_bit_for_bit(low, high):
    flags = AttentionFlags(
        heads=1, q_len="8", kv_len="8", head_dim=64, seed=7, k_min=low, k_max=high
    )
    bits = flags.recipe().inputs()["k"].view(np.uint16).ravel().tolist()
    assert bits == list(example_values(7, 1024, low, high))[512:]


@pytest.mark.parametrize(
    ("flags", "causal", "window"),
    [
        ({"mask_mode": 3}, True, None),
        ({"mask_mode": 2}, False, [0, None]),
        ({"mask_mode": 4, "left": 5}, False, [5, None]),
        ({"mask_mode": 4, "right": 0}, False, [None, 0]),
    ],
)
def test_mask_modes(flags, causal, window):
    params = AttentionFlags(**flags).recipe().params
    assert (params["causal"], params.get("window")) == (causal, window)


def test_seed_zero_is_random_and_recorded():
    assert len({AttentionFlags(seed=0).recipe().source["seed"] for _ in range(3)}) > 1


@pytest.fixture(scope="module")
def dumped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dumps")
    flags = ("--backends", "xla", "--dump", "--dump-dir", folder, "--store", folder / "s")
    return folder, oplab("attention", *SHAPE, *flags)


def with_dump(path, tmp_path, *flags):
    arguments = ("--npu-dump", path, "--backends", "reference", "--store", tmp_path / "s")
    return oplab("attention", *SHAPE, *arguments, *flags)


def test_the_report_covers_all_batches_and_the_dump_the_first(dumped):
    folder, finished = dumped
    assert finished.status == 0 and re.search(r"maxAbsErr=.* failElems=0/384 PASS", finished.out)
    store = Store(folder / "s")
    out = store.read_outputs(store.read_case("x"), store.read_run("x", "xla"))["out"]
    lines = (folder / "fa_npu_out_x.txt").read_text().splitlines()
    assert lines == [
        "# shape=[1,2,6,16]  case=x  elems=192",
        *(f"{x:.8f}" for x in out[0].ravel().tolist()),
    ]
    np.testing.assert_allclose(np.loadtxt(folder / "fa_cpu_ref_x.txt"), out[0].ravel(), atol=0.01)
    lines = (folder / "fa_prec_cmp_x.txt").read_text().splitlines()
    assert lines[0] == "case=x B=2 N_q=2 N_kv=2 S_q=6 S_kv=4 D=16 mask=1"
    assert lines[1].endswith("failElems=0/192 PASS") and len(lines) == 3 + 192


def test_a_cards_dump_is_judged_once_the_inputs_are_shown_to_be_the_same(dumped, tmp_path):
    dump = dumped[0] / "fa_npu_out_x.txt"
    finished = with_dump(dump, tmp_path, "--json")
    assert finished.status == 0 and "reproduce" in finished.by("backend")["npu-dump"]["notes"][0]
    for flags, said in ((("--seed", 1), "do not reproduce"), (("--S1", 7), "has shape")):
        refused = with_dump(dump, tmp_path, *flags)
        assert refused.status == 2 and said in refused.err
    assert with_dump(dump, tmp_path, "--dump", "--dump-dir", dumped[0]).status == 2


def test_a_wrong_dump_fails_and_verbose_lists_every_element(dumped, tmp_path):
    for name, value in (("npu_out", "55.5"), ("cpu_ref", "1.5")):
        # Rows 0 and 1 have no key. The example's reference gives them the mean of v, not 0.
        lines = (dumped[0] / f"fa_{name}_x.txt").read_text().splitlines()
        lines[1:33] = [value] * 32
        (tmp_path / f"fa_{name}_x.txt").write_text("\r\n".join(lines) + "\r\n")
    for flags, listed in (((), 10), (("--verbose",), 32)):
        finished = with_dump(tmp_path / "fa_npu_out_x.txt", tmp_path, *flags)
        assert finished.status == 1 and "failElems=32/192 FAIL" in finished.out
        assert finished.out.count("got=55.5") == listed


def test_flags_never_replace_tensors_that_came_from_outside(tmp_path):
    store = store_of(tmp_path, cases.from_tensors("test", "attention", small().inputs()))
    before = store.read_case("test")
    assert oplab("attention", "--store", tmp_path).status == 2 and store.read_case("test") == before
