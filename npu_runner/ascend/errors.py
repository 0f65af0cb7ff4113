"""CANN's error text, without the stamps and source locations that would fill a table's cell."""

from __future__ import annotations

import re

_NOISE = re.compile(
    r"\S+:\d+ NPU function error:"
    r"|\[ERROR\] \S+ \(PID:.*"
    r"|\[(?:PID|FUNC|FILE|LINE):[^\]]*\]"
    r"|\d{4}-\d\d-\d\d-[\d:.]+"
    r"|TraceBack \(most recent call last\):"
)
# A bad argument or chip, a shape that tiling or the metadata op refuses, no kernel or binary for
# it, or an op that CANN lacks. cann_ops_transformer's errors give the op's name and no code.
_REFUSAL = re.compile(
    r"error code is (?:161001|161002|361001|561002|561003|561103)"
    r"|not in libopapi|aclnn\w+ failed, detail"
)
# With other values torch_npu reports a refusal only after the call, or without its code.
ERROR_SETTINGS = {"TASK_QUEUE_ENABLE": "1", "TORCH_NPU_COMPACT_ERROR_OUTPUT": "0"}


def cann_text(error: BaseException) -> str:
    return " ".join(_NOISE.sub("", str(error)).split())


def is_refusal(error: BaseException) -> bool:
    """Whether CANN turned a call down before running it. Older releases have tighter limits."""
    return bool(_REFUSAL.search(str(error)))
