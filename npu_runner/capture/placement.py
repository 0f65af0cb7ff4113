"""Where a model runs: `--device` and `--device-map`."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import sys

import torch

from npu_runner.ascend.device import load_torch_npu
from npu_runner.store import Json
from npu_runner.worker import Unavailable

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def device(name: str | None) -> torch.device:
    """By default an Ascend card, a GPU or the CPU, whichever is there first."""
    if name is None:
        with contextlib.suppress(ValueError):
            return device("npu")
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        if name.partition(":")[0] == "npu":
            load_torch_npu()
        found = torch.device(name)
    except (RuntimeError, Unavailable) as error:
        raise ValueError(f"cannot use the device {name}: {error}") from error
    if found.type != "cpu":
        backend = getattr(torch, found.type, None)
        count = getattr(backend, "device_count", lambda: 0)()
        if (found.index or 0) >= count:
            raise ValueError(f"cannot use the device {name}: this host has {count} of that kind")
    return found


def device_map(text: str) -> Json:
    """As transformers takes it."""
    try:
        places = text if text in _STRATEGIES else dict(json.loads(text))
    except (ValueError, TypeError):
        raise ValueError(
            f"--device-map is {text!r}; use {', '.join(_STRATEGIES)}, or JSON such as "
            '{"model": "npu:0", "lm_head": "npu:1"}'
        ) from None
    if importlib.util.find_spec("accelerate") is None:
        raise ValueError(f"--device-map needs accelerate; install it for {sys.executable}")
    device(None)  # which registers an Ascend card
    for place in places.values() if isinstance(places, dict) else ():
        if isinstance(place, str) and place != "disk":
            device(place)
    return places
