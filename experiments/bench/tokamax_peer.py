"""Importing tokamax without its profiler and its command line."""

import importlib.util
import logging
import sys
from contextlib import nullcontext
from types import ModuleType
from unittest import mock


def import_tokamax() -> ModuleType:
    if importlib.util.find_spec("xprof") is None:
        sys.modules.setdefault("xprof.cli.tools", mock.MagicMock())
    del sys.argv[1:]  # it would parse them as absl's flags
    logging.getLogger("absl").setLevel(logging.ERROR)  # it warns of each shape that is not tuned
    # Its labels for profiles make an executable that XLA cannot load from a file.
    vars(importlib.import_module("tokamax._src.ops.op"))["_tokamax_metadata"] = nullcontext
    return importlib.import_module("tokamax")
