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
# A bad argument, a shape that tiling refuses, no kernel for it, or an op that this CANN lacks.
_REFUSAL = re.compile(r"error code is (?:161002|561002|561003)|not in libopapi")


def cann_text(error: BaseException) -> str:
    return " ".join(_NOISE.sub("", str(error)).split())


def is_refusal(error: BaseException) -> bool:
    """Whether CANN turned a call down before running it. Older releases have tighter limits."""
    return bool(_REFUSAL.search(str(error)))
