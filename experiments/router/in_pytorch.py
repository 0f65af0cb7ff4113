"""The runner's PyTorch router as a contender. It runs in the runner's Python."""

import functools
from types import SimpleNamespace

import torch

from experiments.bench.case import Entry
from experiments.bench.on_torch import Tensors
from npu_runner.ops.router.pytorch import router


def eager(call: SimpleNamespace, t: Tensors) -> Entry:
    return Entry(
        functools.partial(router, **call.params),
        (t["logits"], t["bias"]),
        lambda found: [found[i][call.checked] for i in (1, 0, 2)],
    )


def compiled(call: SimpleNamespace, t: Tensors) -> Entry:
    entry = eager(call, t)
    return entry._replace(call=torch.compile(entry.call, dynamic=False))
