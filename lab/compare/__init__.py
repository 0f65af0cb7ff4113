"""Verdicts, differences and timings from what a store holds. Nothing here needs a device."""

from lab.compare.rows import Row, compare_case, judge, read_outputs

__all__ = ["Row", "compare_case", "judge", "read_outputs"]
