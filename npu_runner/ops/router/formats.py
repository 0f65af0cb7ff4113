"""Store format 3 has one more gate."""

from __future__ import annotations

from npu_runner.core.signature import Arguments
from npu_runner.core.tensors import Arrays


def version(given: Arguments) -> int:
    return 3 if given.get("scoring") == "sqrtsoftplus" else 1


def migrated(params: Arguments, inputs: Arrays) -> Arrays:
    return inputs
