"""Do the attention backends agree on the standard cases?"""

from experiments import agreement
from lab.ops.attention import standard

NAME = "attention_agreement"


def main(argv: list[str]) -> int:
    arguments = agreement.parser(NAME, "pallas-gpu,cudnn,torch-cuda,xla").parse_args(argv)
    recipes = [standard.attention(name) for name in standard.ATTENTION]
    return agreement.publish(
        NAME,
        "Attention: agreement on the standard cases",
        agreement.compare(recipes, arguments.backends, arguments.timeout),
        "The cases are the lab's standard ones, and their values are "
        "[sharp](../docs/check/verdicts.md#sharp-values); "
        "`default` is the call of Huawei's example.",
        argv,
    )
