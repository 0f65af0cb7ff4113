import dataclasses
import json

import pytest

from experiments.tpu import calls, contenders
from experiments.tpu.attention_probe import LENGTHS
from experiments.tpu.contenders import Setting
from experiments.tpu.steps import Steps, price


@pytest.mark.libtpu
def test_a_masked_step_takes_fewer_estimated_cycles_than_splash_with_no_mask():
    shapes = ["bf16[1,2,1024,128]"] * 3
    _, (ours,) = price(contenders.ours(Setting(256, 256, "causal")), *shapes)
    _, (splash,) = price(contenders.splash(Setting(256, 256, "none")), *shapes)
    matrix_units_alone = 256
    assert matrix_units_alone < ours.unmasked < ours.masked <= splash.unmasked == splash.masked


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (Setting(mask="none"), 4_04_12),
        (Setting(mask="causal"), 4_04_06),
        (Setting(1024, 512, "causal"), 2_04_02),
        (Setting(mask="window"), 4_06_03),
        (Setting(mask="none", backward=True), 4_00_16),
    ],
)
def test_tiles_masked_steps_and_unmasked_steps_are_counted(setting, expected):
    assert calls.head_cycles(setting, Steps(unmasked=1, masked=100, tile=10000), 2048) == expected


@pytest.mark.parametrize("length", LENGTHS)
def test_default_tiles_are_within_2_percent_of_the_best_in_the_table(repository, length):
    rows = json.loads((repository / "results/tpu_attention_probe.json").read_text())["rows"]
    costs = {
        Setting(*(row[field.name] for field in dataclasses.fields(Setting))): row[f"head_{length}"]
        for row in rows
    }
    for setting, cost in costs.items():
        rows, keys = calls.default_tile(setting, length)
        default = dataclasses.replace(setting, rows=rows, keys=keys)
        if setting.dtype == "bfloat16" and setting.head_dim == 128 and setting.mask != "dense":
            assert costs[default] <= 1.02 * cost, (default, setting)
