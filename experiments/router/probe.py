"""What does the fused TPU router cost beside XLA's, by top-k method, tokens, experts and k?"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import lab
from experiments import probing
from experiments.tables import Row
from lab import cycles, output
from pallas_fa.router import tpu, xla
from pallas_fa.router.problem import Routing, Spec
from pallas_fa.topk.tpu import plans

TOKENS, EXPERTS, K = 128, 256, 8
# One change at a time from that base; last, DeepSeek-V3's groups.
CASES = [
    *((tokens, Spec(EXPERTS, K)) for tokens in (TOKENS, 8, 32, 512)),
    *((TOKENS, Spec(experts, K)) for experts in (64, 128, 1024)),
    *((TOKENS, Spec(EXPERTS, k)) for k in (1, 2, 4, 16)),
    (8, Spec(64, K)),
    (TOKENS, Spec(EXPERTS, K, groups=8, top_groups=4)),
]
XLA, TUNED_XLA = "xla backend", "tuned XLA"
RANK_MOST_EXPERTS = 256  # its cost grows as their square


def tuned_xla(spec: Spec, logits: jax.Array, bias: jax.Array) -> Routing:
    """The fastest plain JAX that we found: k rounds of argmax, careless of NaN and underflow."""
    gates = jax.nn.sigmoid(logits)
    scores, chosen, indices = gates + bias, [], []
    for _ in range(spec.k):
        indices.append(jnp.argmax(scores, 1))
        won = indices[-1][:, None] == jnp.arange(spec.experts)
        chosen.append(jnp.where(won, gates, 0).sum(1))
        scores = jnp.where(won, -jnp.inf, scores)
    weights = jnp.stack(chosen, 1)
    return weights / weights.sum(1, keepdims=True), jnp.stack(indices, 1), logits[:, :0]


def candidates(tokens: int, spec: Spec, interpret: bool) -> dict[str, Callable[..., Routing]]:
    found: dict[str, Any] = {XLA: functools.partial(xla.forward, spec, scale=None)}
    if spec.groups == 1:
        found[TUNED_XLA] = functools.partial(tuned_xla, spec)
    for name in plans.NAMES:
        if name != "rank" or spec.experts <= RANK_MOST_EXPERTS:
            plan = plans.make(name, tokens, spec.experts, spec.k)
            options: dict[str, Any] = {"scale": None, "interpret": interpret, "plan": plan}
            found[name] = functools.partial(tpu.forward, spec, **options)
    return found


def is_correct(function: Callable[..., Routing], tokens: int, spec: Spec) -> bool:
    compiled = jax.jit(function)
    for rng in map(np.random.default_rng, range(probing.INPUTS)):
        logits = 2 * rng.standard_normal((tokens, spec.experts), np.float32)
        bias = rng.standard_normal(spec.experts, np.float32) / 10
        groups = {"n_groups": spec.groups, "top_groups": spec.top_groups}
        try:
            lab.check_route(compiled(logits, bias), logits, bias, spec.k, **groups)
        except AssertionError:
            return False
    return True


def probe(tokens: int, spec: Spec) -> list[Row]:
    shapes = f"f32[{tokens},{spec.experts}]", f"f32[{spec.experts}]"
    runnable = candidates(tokens, spec, interpret=True)
    estimates = {
        name: cycles.estimate(function, *shapes)
        for name, function in candidates(tokens, spec, interpret=False).items()
    }
    best_xla = min(estimates[name].cycles or np.inf for name in {XLA, TUNED_XLA} & set(estimates))
    return [
        {
            **{"T": tokens, "N": spec.experts, "k": spec.k, "groups": spec.groups},
            "candidate": name,
            "default": name == tpu.choose_plan(spec, tokens).name or None,
            "correct": is_correct(runnable[name], tokens, spec),
            "speedup": round(best_xla / row.cycles, 2) if row.cycles else None,
            **probing.counts(row),
        }
        for name, row in estimates.items()
    ]


def main() -> int:
    rows = [row for case in output.track("probing", CASES) for row in probe(*case)]
    columns = {key: key for key in ("T", "N", "k", "groups", "candidate", "default", "correct")}
    columns |= {"cycles": "estimated cycles", "speedup": "speedup over the faster XLA"}
    probing.write(
        "router_probe",
        "The fused TPU router against XLA's",
        rows,
        columns | probing.COUNTS | {"reason": "failure"},
        method="Cycles on float32 logits with a bias are **estimated** for TPU v4 by `oplab "
        "cycles`, without waits for HBM. Each candidate also ran on the CPU (a kernel in the TPU "
        "interpreter) on four inputs, against the float64 reference.",
        notes=[
            f'"{XLA}" is `route(backend="xla")`, which keeps the whole contract. "{TUNED_XLA}" is '
            "plain JAX with k rounds of argmax in place of the sort, and no gather.",
            "The model's error on XLA programs is in [topk_probe.md](topk_probe.md).",
        ],
    )
    return int(not all(row["correct"] and row["cycles"] for row in rows))
