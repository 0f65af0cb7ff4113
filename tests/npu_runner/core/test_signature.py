import numpy as np
import pytest

from npu_runner.core.signature import Signature, parameter, tensor
from npu_runner.ops import OPS

GATED = Signature(
    "gated",
    inputs=[tensor("x", "... H", differentiable=True), tensor("w", "H 2*I"), parameter("k", "int")],
    options=[
        tensor("bias", "H I+k", "float32", broadcasts=True),
        parameter("act", "str", "silu", choices=("silu", "gelu")),
    ],
    results=[tensor("out", "... I", cotangent="dout"), tensor("aux", "k+1", cotangent="daux")],
)
GOOD = {"x": np.zeros((2, 3, 4), np.float16), "w": np.zeros((4, 10), np.float16), "k": 2}


def test_sizes_and_shapes_follow_from_the_axes():
    sizes = GATED.check(GOOD | {"bias": np.zeros(7, np.float32)})
    assert sizes == {"...": (2, 3), "H": 4, "I": 5, "k": 2}
    shapes = [GATED.shape(name, sizes) for name in ("out", "dout", "aux", "dx", "bias")]
    assert shapes == [(2, 3, 5), (2, 3, 5), (3,), (2, 3, 4), (4, 7)]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": None}, "needs k"),
        ({"k": True}, "type int"),
        ({"act": "relu"}, "silu, gelu"),
        ({"eps": 1.0}, "has no 'eps'"),
        ({"w": np.zeros((4, 9), np.float16)}, r"\(H, 2\*I\), where H = 4"),
        ({"w": np.zeros(10, np.float16)}, r"w has shape \(10,\)"),
        ({"w": np.zeros((4, 10), np.float32)}, "use float16"),
        ({"x": np.zeros(4)}, "dtype float64"),
        ({"bias": np.zeros(6, np.float32)}, "I = 5, k = 2"),
        ({"daux": np.zeros(3, np.float16)}, "without dout"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        GATED.check(GOOD | changes)


def test_leading_axes_broadcast_between_tensors():
    a, b = np.zeros((5, 1, 2, 3), np.float32), np.zeros((6, 3, 4), np.float32)
    assert OPS["matmul"].shape("out", OPS["matmul"].check({"a": a, "b": b})) == (5, 6, 2, 4)


def test_only_a_quantised_tensor_may_have_8_bits():
    rows = [tensor("x", "M K"), tensor("w", "K N", quantised=True), tensor("bias", "N")]
    op, half = Signature("linear", rows), np.ones((2, 2), np.float16)
    given = {"x": half, "w": half.astype(np.int8), "bias": half[0]}
    assert op.check(given)["N"] == 2
    with pytest.raises(ValueError, match="bias has dtype int8"):
        op.check(given | {"bias": given["w"][0]})
