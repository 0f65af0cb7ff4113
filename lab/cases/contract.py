"""Checks a case with the library's own checks, from shapes alone and without touching a device."""

from collections.abc import Mapping

import numpy as np

from lab.cases.values import Random
from lab.ops import OPS
from lab.ops.op import Arguments, Shapes, refuse_unknown

type Tensor = Random | np.ndarray


def result_shapes(op: str, params: Arguments, tensors: Mapping[str, Tensor]) -> Shapes:
    """The shapes of the outputs and cotangents. ValueError if the library would refuse the call."""
    refuse_unknown(f"tensor of {op}", tensors, OPS[op].tensors)
    required = OPS[op].inputs
    if missing := [name for name in required if name not in tensors]:
        raise ValueError(f"{op} needs the tensors {', '.join(required)}; {missing[0]} is missing")
    shapes = OPS[op].check(params, tensors)
    for name, shape in shapes.items():
        if name not in tensors:
            continue
        row = OPS[op].signature.options[name]
        dtype = tensors[required[0]].dtype if row.kind == "input" else np.dtype(row.kind)
        if (tensors[name].shape, tensors[name].dtype) != (shape, dtype):
            raise ValueError(
                f"{name} is {tensors[name].dtype} {tensors[name].shape}; it must be {dtype} {shape}"
            )
        if "dout" not in tensors:
            raise ValueError(f"{name} was given without dout; give dout too, zeros if need be")
    return shapes
