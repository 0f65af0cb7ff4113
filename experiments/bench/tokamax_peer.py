"""tokamax as a peer: importing it, and setting its tiles."""

import dataclasses
import importlib.util
import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import ModuleType
from typing import Any
from unittest import mock


def import_tokamax() -> ModuleType:
    if importlib.util.find_spec("xprof") is None:
        sys.modules.setdefault("xprof.cli.tools", mock.MagicMock())
    del sys.argv[1:]  # it would parse them as absl's flags
    logging.getLogger("absl").setLevel(logging.ERROR)  # it warns of each shape that is not tuned
    # Its labels for profiles make an executable that XLA cannot load from a file.
    vars(importlib.import_module("tokamax._src.ops.op"))["_tokamax_metadata"] = nullcontext
    return importlib.import_module("tokamax")


def ragged_dot_tiles(choose: Callable[..., Mapping[str, int]]) -> Any:
    """A patch under which `ragged_dot` takes the sizes `choose(x, w)` instead of its own."""
    from tokamax._src.ops.ragged_dot.pallas_mosaic_gpu import PallasMosaicGpuRaggedDot as Op

    untuned = Op._get_heuristics_config

    def tuned(op: object, call: Any) -> object:
        return dataclasses.replace(untuned(op, call), **choose(*call.args[:2]))

    return mock.patch.object(Op, "_get_heuristics_config", tuned)
