"""Checks a case with the library's own checks, from shapes alone and without touching a device."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lab.cases.values import Random
from lab.ops import OPS
from lab.ops.op import refuse_unknown

type Tensor = Random | np.ndarray

COTANGENTS = ("dout", "dlse", "dshared")


def result_shapes(
    op: str, params: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> dict[str, tuple[int, ...]]:
    """The shapes that cotangents must have. ValueError if the library would refuse the call."""
    refuse_unknown(f"tensor of {op}", tensors, OPS[op].tensors)
    required = OPS[op].inputs
    if missing := [name for name in required if name not in tensors]:
        raise ValueError(f"{op} needs the tensors {', '.join(required)}; {missing[0]} is missing")
    shapes = OPS[op].check(params, tensors)
    for name, shape in shapes.items():
        if name not in tensors:
            continue
        dtype = np.dtype(np.float32) if name == "dlse" else tensors[required[0]].dtype
        if (tensors[name].shape, tensors[name].dtype) != (shape, dtype):
            raise ValueError(
                f"{name} is {tensors[name].dtype} {tensors[name].shape}; it must be {dtype} {shape}"
            )
        if "dout" not in tensors:
            raise ValueError(f"{name} was given without dout; give dout too, zeros if need be")
    return shapes
