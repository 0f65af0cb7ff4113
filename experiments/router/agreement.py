"""Do the router's backends choose the same experts, with the same weights?"""

from experiments import agreement
from lab import cases
from lab.ops.router import standard

NAME = "router_agreement"


def main(argv: list[str]) -> int:
    arguments = agreement.parser(NAME, "pallas-gpu,torch-cuda,xla").parse_args(argv)
    recipes = [standard.router(*sizes) for sizes in (*standard.ROUTER, (4096, 256, 1, 8))]
    recipes += [
        cases.router(
            "groups-bf16", 512, 256, 8, dtype="bfloat16", n_groups=8, top_groups=4, sharp=True
        ),
        cases.router(
            "softmax-float32",
            512,
            64,
            2,
            dtype="float32",
            scoring="softmax",
            bias=False,
            sharp=True,
        ),
        cases.router("gradient", 512, 128, 8, n_shared=2, grad=True, sharp=True),
    ]
    return agreement.publish(
        NAME,
        "Router: agreement on the standard cases",
        agreement.compare(recipes, arguments.backends, arguments.timeout),
        "The values are [sharp](../docs/check/verdicts.md#sharp-values). "
        "The cases named by their sizes "
        "are float16, with route scale 1.5 and global scale 2. Indices must be exact, apart from "
        "near-ties. cuDNN has no router.",
        argv,
    )
