"""How much faster is the fused router than XLA, torch.compile and PyTorch eager on a Hopper GPU?"""

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp

import pallas_fa
from experiments.bench import contest, report
from experiments.bench.case import Case, Contender, Entry, Normal, share_not_chosen
from experiments.tables import Row
from lab import cases, check_route

NAME, TITLE = "router_speed", "The router's speed on a Hopper GPU"
type Results = Sequence[jax.Array]  # routed weights, indices, shared weights

SHAPES = [  # tokens, experts, shared experts, k
    (1, 64, 1, 8),
    (128, 256, 1, 6),
    (4096, 256, 1, 8),
    (16384, 256, 1, 8),
    (65536, 128, 2, 8),
]
SCALES: dict[str, Any] = {"route_scale": 1.5, "global_scale": 2.0}
CHECKED_ROWS = 4096  # spread over a larger case
COPIED = (2**18, 2**10)  # 1 GiB of float32
METHOD = (
    f"{report.METHOD} Logits are float16. Calls reuse their buffers, so every case runs from the "
    "L2 cache. GB/s counts the inputs and outputs once. Every contender's outputs agree with the "
    f"reference (on {CHECKED_ROWS} evenly spaced rows, where there are more)."
)


def plain_jax(logits: jax.Array, bias: jax.Array, k: int, **options: float) -> Results:
    """The router as a JAX user would write it, with no care for NaN or underflow."""
    gates, experts = jax.nn.sigmoid(logits.astype(jnp.float32)), len(bias)
    indices = jax.lax.top_k(gates[:, :experts] + bias, k)[1]
    chosen = jnp.hstack([jnp.take_along_axis(gates, indices, 1), gates[:, experts:]])
    scale = options["route_scale"] * options["global_scale"]
    weights = (chosen / chosen.sum(1, keepdims=True) * scale).astype(logits.dtype)
    return weights[:, :k], indices, weights[:, k:]


def in_jax(route: Callable[..., Results], call: SimpleNamespace, arrays: dict[str, Any]) -> Entry:
    return Entry(
        functools.partial(route, **call.params),
        (arrays["logits"], arrays["bias"]),
        lambda found: [found[i][call.checked] for i in (1, 0, 2)],  # the indices are compared
    )


def case(tokens: int, experts: int, shared: int, k: int) -> Case:
    name = f"{tokens}, {experts}, {shared}, {k}"
    recipe: Any = cases.router(name, tokens, experts, k, n_shared=shared, **SCALES)
    routes: dict[str, Callable[..., Results]] = {
        "ours": functools.partial(pallas_fa.route, backend="gpu"),
        "our xla backend": functools.partial(pallas_fa.route, backend="xla"),
        "plain JAX": plain_jax,
    }
    entered = {key: Contender(functools.partial(in_jax, x)) for key, x in routes.items()}
    entered["torch.compile"] = Contender("experiments.router.in_pytorch:compiled", process=name)
    entered["eager"] = Contender("experiments.router.in_pytorch:eager")
    checked = slice(None, None, max(tokens // CHECKED_ROWS, 1))
    call = SimpleNamespace(params=recipe.params, checked=checked)
    return Case(name, call, recipe.inputs, entered, difference=share_not_chosen)


def _add_one(_: None, arrays: dict[str, jax.Array]) -> Entry:
    return Entry(lambda x: x + 1, [arrays["x"]])


def _probe(shape: tuple[int, ...]) -> Case:
    return Case(
        f"copy {shape}",
        None,
        lambda: {"x": Normal(shape, "float32")},
        {"ours": Contender(_add_one)},
    )


def row(outcome: contest.Outcome, copy_gb_per_s: float) -> Row:
    found, call = report.row(outcome), outcome.case.options
    given: Any = outcome.case.inputs()
    for name, us in outcome.us.items():
        indices, *weights = (facts := outcome.facts[name])["results"]
        routed, shared = (x.astype(jnp.float16) for x in weights)
        options = call.params | {"ordered_ties": name.startswith("our")}
        logits = given["logits"][call.checked]
        check_route((routed, indices, shared), logits, given["bias"], **options)
        if name == "ours":
            found["gb_per_s"] = (facts["input_bytes"] + facts["output_bytes"]) / us / 1e3
            found["percent_of_copy"] = 100 * found["gb_per_s"] / copy_gb_per_s
            found["compile_s"] = facts["compile_s"]
    return found


def main(argv: Sequence[str]) -> int:
    chosen = report.choose(NAME, [case(*shape) for shape in SHAPES], argv)
    (copy, least, *outcomes), device = contest.run([_probe(COPIED), _probe((1,)), *chosen])
    copy_gb_per_s = 2 * copy.facts["ours"]["input_bytes"] / copy.us["ours"] / 1e3
    rows = [row(outcome, copy_gb_per_s) for outcome in outcomes]
    columns = {"case": "T, N, shared, k", **report.times(rows, list(chosen[0].contenders)[1:])}
    columns |= {"gb_per_s": "GB/s", "percent_of_copy": "% of copy", "compile_s": "compile s"}
    notes = [
        f"In the same run a copy of 1 GiB moved {copy_gb_per_s:.0f} GB/s, and the smallest kernel "
        f"took {least.us['ours']:.2f} µs. The compile time is taken while the others compile."
    ]
    about = {"device": device, "versions": report.versions(outcomes), "method": METHOD}
    return report.finish(NAME, TITLE, rows, columns, keep_table=bool(argv), notes=notes, **about)
