"""The ops that a store may hold. docs/contribute/extending.md says how to add one.

An op's folder has its `Signature` in `__init__.py`, which needs only NumPy. Its other modules are
optional, and each is imported only by a process that needs it:

    pytorch          its PyTorch call; see `pytorch.calls`
    ascend, aclnn    its vendor calls; see `ascend.backend`
    recording        how a recording finds it; see `capture.recorder.Rule`
    formats          the store format of a case whose meaning has changed, and its migration
    function         how a user's function is called, if not as the signature says
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
from types import ModuleType

from npu_runner.core.signature import Signature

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

_FOUND = [
    (value, folder)
    for folder in FOLDERS
    for value in vars(importlib.import_module(f"{__name__}.{folder}")).values()
    if isinstance(value, Signature)
]
OPS = {signature.name: signature for signature, _ in _FOUND}
_FOLDER_OF = {signature.name: folder for signature, folder in _FOUND}


@functools.cache
def part(op: str, name: str) -> ModuleType | None:
    """The module `name` of the op's folder, if it has one."""
    if op not in _FOLDER_OF:
        return None
    path = f"{__name__}.{_FOLDER_OF[op]}.{name}"
    return importlib.import_module(path) if importlib.util.find_spec(path) else None
