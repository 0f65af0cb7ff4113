"""Verdicts, differences and timings from what a store holds. Nothing here needs a device."""

from lab.compare.judging import Policy, judge, read_outputs
from lab.compare.rows import Row, compare_case, skipped_calls

__all__ = ["Policy", "Row", "compare_case", "judge", "read_outputs", "skipped_calls"]
