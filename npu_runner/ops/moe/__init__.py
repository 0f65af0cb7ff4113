"""`pallas_fa.moe`. A store holds no code, so the activation is a name and five numbers:

    g = min(gate, swiglu_limit); u = clip(up, -swiglu_limit, swiglu_limit)
    softcap(g, gate_softcap) * sigmoid(swiglu_alpha * g) * (softcap(u, up_softcap) + up_bias)

where softcap(x, c) = c * tanh(x / c), and a GELU has its own curve in place of the sigmoid.
"""

from __future__ import annotations

from npu_runner.core.signature import Option, Signature, parameter, tensor


def _number(name: str, default: float | None, help: str) -> Option:
    return parameter(name, "float", default, help=help, since=3)


ACTIVATION = [
    parameter(
        "activation",
        "str",
        "silu",
        choices=("silu", "gelu", "gelu_tanh"),
        help="Of the gate: silu, gelu or gelu_tanh.",
        since=3,
    ),
    _number("swiglu_alpha", 1.0, "Multiplies the gate inside the sigmoid."),
    _number("swiglu_limit", None, "Clips the gate from above, and up from both sides."),
    _number("up_bias", 0.0, "Is added to up."),
    _number("gate_softcap", None, "Bounds the gate outside the sigmoid, by a tanh."),
    _number("up_softcap", None, "Bounds up, by a tanh."),
]
MOE = Signature(
    "moe",
    inputs=[
        tensor("x", "T H", differentiable=True),
        tensor("w_in", "E H 2*I", differentiable=True, quantised=True),
        tensor("w_out", "E I H", differentiable=True, quantised=True),
        tensor("weights", "T k", "float", differentiable=True),
        tensor("indices", "T k", "int32", indexes="E"),
    ],
    options=[
        tensor("b_in", "E 2*I", "float", differentiable=True),
        tensor("b_out", "E H", "float", differentiable=True),
        *ACTIVATION,
        tensor("w_in_scale", "E H 2*I", "float", blocks=True),
        tensor("w_out_scale", "E I H", "float", blocks=True),
        parameter(
            "w8a8",
            "bool",
            role="hint",
            needs="w_in_scale",
            help="A backend may round each row of x and of the activation to int8.",
            since=3,
        ),
    ],
    results=[tensor("out", "T H", cotangent="dout")],
    axes={"T": "token", "H": "channel", "E": "expert", "I": "unit", "k": "slot"},
)
