"""`pallas_fa.route`."""

from npu_runner.core.signature import Signature, parameter, tensor

NORM_TYPES = ("softmax", "sigmoid", "sqrtsoftplus")  # the gates, as Ascend's ops number them
ROUTER = Signature(
    "router",
    inputs=[
        tensor("logits", "T E+n_shared", differentiable=True),
        parameter("k", "int", help="How many to keep.", alias="--top-k"),
    ],
    options=[
        tensor("bias", "E", "float32"),
        parameter(
            "n_shared", "int", 0, help="Shared experts, in the last columns.", alias="--shared"
        ),
        parameter("route_scale", "float", 1.0, help="Multiplies the weights."),
        parameter("global_scale", "float", 1.0, help="So does this."),
        parameter(
            "scoring",
            "str",
            "sigmoid",
            choices=("sigmoid", "softmax", "sqrtsoftplus"),
            help="sigmoid, softmax or sqrtsoftplus.",
        ),
        parameter("renormalize", "bool", True, help="Divide the weights by their sum."),
        parameter("n_groups", "int", 1, help="Groups of experts."),
        parameter("top_groups", "int", 1, help="Groups to choose from."),
        parameter(
            "group_score",
            "str",
            "top2",
            choices=("top2", "max"),
            help="A group scores its best two (top2), or its best (max).",
            since=3,
        ),
    ],
    results=[
        tensor("routed_weights", "T k", cotangent="dout"),
        tensor("indices", "T k", "int32", indexes="E"),
        tensor("shared_weights", "T n_shared", cotangent="dshared", needs="n_shared"),
    ],
    axes={"T": "token", "E": "expert", "k": "slot", "n_shared": "shared expert"},
    positional=("logits", "bias", "k"),
)
