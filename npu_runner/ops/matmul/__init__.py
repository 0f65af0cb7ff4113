"""`a @ b`."""

from npu_runner.core.signature import Signature, tensor

MATMUL = Signature(
    "matmul",
    inputs=[tensor("a", "... M K"), tensor("b", "... K N")],
    results=[tensor("out", "... M N")],
    axes={"M": "row", "K": "term", "N": "column"},
)
