"""Refusing a case that this machine's memory cannot hold."""

from lab.output import size
from npu_runner.core.room import memory_bytes


def require_memory(name: str, input_bytes: int, result_elements: int = 0) -> None:
    # A backend holds the inputs twice (as read, and on its device); the reference is float64.
    needed, have = 2 * input_bytes + 8 * result_elements, memory_bytes()
    if needed > have:
        raise ValueError(
            f"case {name!r} is too large: its inputs take {size(input_bytes)}, checking it needs "
            f"{size(needed)} of memory, and this machine has {size(have)}; use a smaller batch, "
            "fewer heads or shorter sequences"
        )
