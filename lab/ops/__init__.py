"""The list of ops. docs/contribute/extending.md says how to add one.

An op's folder has its `Op` in the module `op`. These others are optional:

    standard       `demo(timed)`: its cases of `oplab demo`
    listed_case    `READER`: how a row of a case list describes one of its cases
    cudnn          `TAKES` and `prepare`: its cuDNN call
"""

import importlib
import importlib.util
from types import ModuleType

from lab.ops.op import Op

FOLDERS = (
    "attention",
    "router",
    "topk",
    "matmul",
    "grouped_matmul",
    "moe",
    "delta_rule",
    "indexer",
    "custom",
    "module",
)


def parts(name: str) -> list[ModuleType]:
    """The module `name` of each folder that has one."""
    paths = (f"{__name__}.{folder}.{name}" for folder in FOLDERS)
    return [importlib.import_module(path) for path in paths if importlib.util.find_spec(path)]


OPS = {x.name: x for module in parts("op") for x in vars(module).values() if isinstance(x, Op)}
