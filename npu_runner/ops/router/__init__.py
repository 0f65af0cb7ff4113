"""`pallas_fa.route`."""

from npu_runner.core.signature import Signature, parameter, tensor

ROUTER = Signature(
    "router",
    inputs=[
        tensor("logits", "T E+n_shared", differentiable=True),
        parameter("k", "int", help="Router and top_k: how many to keep.", alias="--top-k"),
    ],
    options=[
        tensor("bias", "E", "float32"),
        parameter("n_shared", "int", 0, help="Router: the last columns.", alias="--shared"),
        parameter("route_scale", "float", 1.0, help="Router: multiplies the weights."),
        parameter("global_scale", "float", 1.0, help="Router: and so does this."),
        parameter(
            "scoring",
            "str",
            "sigmoid",
            choices=("sigmoid", "softmax"),
            help="Router: sigmoid (default) or softmax.",
        ),
        parameter(
            "renormalize", "bool", True, help="Router: divide the weights by their sum (default)."
        ),
        parameter("n_groups", "int", 1, help="Router: groups of experts."),
        parameter("top_groups", "int", 1, help="Router: groups to choose from."),
    ],
    results=[
        tensor("routed_weights", "T k", cotangent="dout"),
        tensor("indices", "T k", "int32", indexes="E"),
        tensor("shared_weights", "T n_shared", cotangent="dshared"),
    ],
    axes={"T": "token", "E": "expert", "k": "place", "n_shared": "shared expert"},
    positional=("logits", "bias", "k"),
)
BASIC_ROUTER = (
    *("logits", "k", "bias", "dout", "dshared", "n_shared", "route_scale", "global_scale"),
    *("scoring", "renormalize", "n_groups", "top_groups"),
)
