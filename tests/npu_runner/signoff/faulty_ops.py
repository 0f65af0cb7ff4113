"""Ports of tiny transformers models with a fault in an op of ours. Runs in the runner's Python."""

import sys
from pathlib import Path

import torch

import npu_runner
from experiments.planted_ports import BUGS, built, ported


def wrong_scale(attention):
    attention.scaling *= 2


def swap_gate_and_up(experts):
    experts.gate_up_proj.data = experts.gate_up_proj.roll(experts.gate_up_proj.shape[1] // 2, 1)


# A cause, the end of its module's class name, and how it is planted
FAULTS = {
    "qwen3_5_moe": {
        "wrong-scale": ("MoeAttention", wrong_scale),
        "gate-up-swapped": ("Experts", swap_gate_and_up),
        "wrong-decay": ("DeltaNet", lambda module: module.A_log.data.fill_(-100)),
    },
    "deepseek_v32": {
        "first-k": ("Indexer", BUGS["the indexer takes the first k"].plant),
        "bias-ignored": ("Router", BUGS["the router's bias ignored"].plant),
    },
}


def main(folder):
    torch.set_num_threads(1)
    for family, faults in FAULTS.items():
        model, inputs = built(family, 7)
        npu_runner.golden(folder / family, ported(model, "float32", False), **inputs)
        for cause, (ending, plant) in faults.items():
            port = ported(model, "bfloat16", False)
            plant(next(x for x in port.modules() if type(x).__name__.endswith(ending)))
            npu_runner.replay(folder / family, port, cause)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
