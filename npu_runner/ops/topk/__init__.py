"""`pallas_fa.top_k`."""

from npu_runner.core.signature import FLOATS, Signature, parameter, tensor

TOP_K = Signature(
    "top_k",
    inputs=[tensor("x", "... N"), parameter("k", "int", help="How many to keep.")],
    results=[tensor("values", "... k"), tensor("indices", "... k", "int32", indexes="N")],
    axes={"...": "row", "N": "column", "k": "place"},
    dtypes=(*FLOATS, "int32", "uint32", "int16", "uint16", "int8", "uint8"),
)
