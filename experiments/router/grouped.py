"""How fast is DeepSeek-V3's grouped router on a Hopper GPU, beside XLA and FlashInfer?"""

import functools
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_fa
from experiments import tables
from experiments.bench import contest, report
from experiments.bench.case import Case, Contender, Entry, Inputs, share_not_chosen
from lab import check_route

NAME, TITLE = "router_grouped", "The grouped router's speed on a Hopper GPU"
EXPERTS, TOKENS = 256, (1, 16, 128, 1024, 4096, 16384)
OPTIONS: dict[str, Any] = {"k": 8, "n_groups": 8, "top_groups": 4, "route_scale": 2.5}
_CHECKED_ROWS = 1024


def inputs(tokens: int) -> Inputs:
    """Values of bfloat16, since FlashInfer takes the bias in the logits' dtype."""
    rng = np.random.default_rng(0)
    drawn = {"logits": rng.normal(size=(tokens, EXPERTS)), "bias": 0.1 * rng.normal(size=EXPERTS)}
    return {name: x.astype(jnp.bfloat16).astype(np.float32) for name, x in drawn.items()}


def route(backend: str, _: object, arrays: dict[str, jax.Array]) -> Entry:
    call = functools.partial(pallas_fa.route, backend=backend, **OPTIONS)
    arguments = arrays["logits"].astype(jnp.bfloat16), arrays["bias"]
    return Entry(call, arguments, restore=lambda found: (found[1], found[0], found[2]))


def main(argv: list[str]) -> int:
    parser = tables.parser(NAME)
    parser.add_argument("--flashinfer", action="store_true", help="it compiles for a minute or two")
    wanted = parser.parse_args(argv).flashinfer
    tables.require(NAME)
    entered = {
        name: Contender(functools.partial(route, backend))
        for name, backend in (("ours", "gpu"), ("our xla backend", "xla"))
    }
    if wanted:  # its sigmoid is a fast approximation, so near ties may fall the other way
        make = "experiments.router.torch_peers:flashinfer"
        entered["FlashInfer"] = Contender(make, "flashinfer-python")
    options = SimpleNamespace(**OPTIONS)
    cases = [
        Case(str(n), options, functools.partial(inputs, n), entered, difference=share_not_chosen)
        for n in TOKENS
    ]
    outcomes, device = contest.run(cases)
    for outcome in filter(lambda each: each.us, outcomes):
        given: Any = outcome.case.inputs()
        indices, *weights = (x[:_CHECKED_ROWS] for x in outcome.facts["ours"]["results"])
        routed, shared = (x.astype(jnp.bfloat16) for x in weights)
        logits = given["logits"][:_CHECKED_ROWS].astype(jnp.bfloat16)
        check_route((routed, indices, shared), logits, given["bias"], **OPTIONS)
    rows = [report.row(outcome) for outcome in outcomes]
    return report.finish(
        NAME,
        TITLE,
        rows,
        {"case": "tokens", **report.times(rows, list(entered)[1:])},
        device=device,
        versions=report.versions(outcomes),
        flags=["--flashinfer"] * wanted,
        method=f"{report.METHOD} Logits are bfloat16, with {EXPERTS} experts, 4 of 8 groups and "
        f"k = 8. Our first {_CHECKED_ROWS} rows agree with the reference.",
    )
