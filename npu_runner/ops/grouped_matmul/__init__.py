"""`pallas_fa.grouped_matmul`."""

from __future__ import annotations

import numpy as np

from npu_runner.core.signature import FLOATS, Arguments, Signature, parameter, tensor
from npu_runner.core.tensors import dtype_name

GROUPED_MATMUL = Signature(
    "grouped_matmul",
    inputs=[
        tensor("x", "M K", differentiable=True),
        tensor("w", "E K N", differentiable=True, quantised=True),
        tensor("group_sizes", "E", "int32"),
    ],
    options=[
        tensor("w_scale", "E K N", "float", blocks=True),
        tensor("x_scale", "M 1", "float", needs="w_scale"),
        parameter(
            "out_dtype",
            "str",
            choices=FLOATS,
            needs="x_scale",
            help="Of the result for an 8-bit x, if it is not w_scale's.",
        ),
    ],
    results=[tensor("out", "M N", cotangent="dout")],
    axes={"M": "row", "K": "term", "N": "column", "E": "group"},
    dtypes=(*FLOATS, "int8", "float8_e4m3fn"),
)


def result_dtype(given: Arguments) -> str:
    own = dtype_name(given["x"])
    return own if own in FLOATS else given.get("out_dtype") or dtype_name(given["w_scale"])


def sizes_within(group_sizes: np.ndarray, rows: int) -> np.ndarray:
    """A negative size counts as 0, and the groups end at the last row."""
    return np.diff(group_sizes.astype(np.int64).clip(0).cumsum().clip(max=rows), prepend=0)
