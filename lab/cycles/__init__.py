"""Prices a TPU program without a TPU: compile it offline, then replay the compiler's bundles."""

from lab.cycles.compiler import CHIPS, available, estimate, estimate_lowered, floor
from lab.cycles.programs import in_vmem
from lab.cycles.row import Loop, Row

__all__ = ["CHIPS", "Loop", "Row", "available", "estimate", "estimate_lowered", "floor", "in_vmem"]
