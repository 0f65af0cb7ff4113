"""How fast are the gated delta rule and KDA on a Hopper GPU?"""

import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_fa
from experiments import tables, timing
from experiments.tables import Row

NAME, TITLE = "delta_rule_speed", "The gated delta rule's and KDA's speed on a Hopper GPU"
HEAD_DIM = 128
BYTES_PER_US = 3.0e6  # what a copy moves on this card


class Case(NamedTuple):
    kind: str  # "gated" or "KDA"
    lengths: tuple[int, ...]  # ragged if they differ
    heads: tuple[int, int]
    # The best peer and its time in µs: forward, and with the backward pass.
    peers: tuple[tuple[str, float] | None, ...] = (None, None)

    @property
    def decodes(self) -> bool:
        return max(self.lengths) <= 4

    @property
    def ragged(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def name(self) -> str:
        tokens = f"{min(self.lengths)} to " * self.ragged + str(max(self.lengths))
        return f"{self.kind}, {len(self.lengths)} × {tokens}, {self.heads[0]}/{self.heads[1]}"


def _random_case(rng: np.random.Generator, kind: str) -> Case:
    heads, group = int(rng.integers(2, 25)), int(rng.integers(1, 4)) if kind == "gated" else 1
    lengths = (int(rng.integers(300, 6000)),) * int(rng.integers(1, 7))
    return Case(kind, lengths, (heads, heads * group))


_RNG = np.random.default_rng(0)
_SHORT = tuple(_RNG.integers(16, 512, 64).tolist())
CASES = [
    Case("gated", (8192,), (16, 32), (("FlashInfer*", 245), ("FlashQLA", 1255))),
    Case("gated", (4096,) * 8, (16, 32), (("FlashInfer*", 380), ("FlashQLA", 3564))),
    Case("gated", (32768,), (16, 64), (("FlashQLA*", 1347), ("FlashQLA", 8055))),
    Case("KDA", (8192,), (32, 32), (("FLA", 954), ("FLA", 3992))),
    Case("KDA", (4096,) * 8, (32, 32), (("FlashKDA", 1736), ("FLA", 14221))),
    Case("KDA", (8192,), (64, 64), (("FlashKDA", 1286), ("FLA", 6922))),
    Case("gated", (1,) * 128, (16, 32), (("FLA", 181.5),)),
    Case("gated", (1,), (16, 32), (("FLA", 2.56),)),
    Case("KDA", (1,) * 64, (64, 64), (("FLA", 181.5),)),
    Case("gated", (4,) * 32, (16, 32), (None,)),
    Case("gated", _SHORT, (16, 32)),
    Case("KDA", _SHORT, (32, 32)),
    *(_random_case(_RNG, kind) for kind in ("gated", "gated", "KDA")),
]
COLUMNS = {
    "case": "kind, sequences × tokens, key/value heads",
    "pass": "pass",
    "ours_us": "ours µs",
    "floor_us": "memory floor µs (estimated)",
    "peer": "best peer",
    "peer_us": "its µs (an earlier run)",
    "ratio": "peer ÷ ours",
}
METHOD = (
    f"Ours is measured: device time (CUPTI) of every kernel that the call launches, the median of "
    f"{timing.ROUNDS * timing.CALLS} calls, in bfloat16 at head dim {HEAD_DIM}. It includes the L2 "
    "norm of q and k, and for KDA the XLA kernels that make g and beta from their logits. Heads "
    "forget at rates from 0.0001 to 1 a token, and KDA's gate is -5·sigmoid. A decode reads and "
    "writes every state. **The peers were not in this run:** they were measured earlier by the "
    "same clock on another H100 80GB HBM3, and cards differ by about 3%. The floor moves each "
    "input and result once at 3.0 TB/s."
)
NOTES = [
    "Peers: flash-linear-attention (FLA) 0.6.2, FlashQLA 0.1.4, FlashInfer 0.7.8 and FlashKDA "
    "0.0.1.post20260526. Those marked * leave out the L2 norm."
]


def inputs(case: Case, noise: jax.Array) -> dict[str, jax.Array]:
    rows = (sum(case.lengths),) if case.ragged else (len(case.lengths), case.lengths[0])
    heads_v, kda = case.heads[1], case.kind == "KDA"
    keys, values = ((*rows, heads, HEAD_DIM) for heads in case.heads)
    shapes = {
        "q": keys,
        "k": keys,
        "v": values,
        "g": values[: len(rows) + 1 + kda],
        "beta": values[:-1],
    }
    if case.decodes:
        shapes["initial_state"] = len(case.lengths), heads_v, HEAD_DIM, HEAD_DIM
    arrays = {
        name: noise[(jnp.arange(np.prod(shape)) + 7919 * n) % len(noise)].reshape(shape)
        for n, (name, shape) in enumerate(shapes.items())
    }
    arrays |= {name: arrays[name].astype(jnp.bfloat16) for name in [*shapes][: 5 if kda else 3]}
    if kda:
        return arrays | {"bias": noise[: heads_v * HEAD_DIM].reshape(heads_v, -1) - 3}
    g = -jnp.logspace(-4, 0, heads_v) * jax.nn.softplus(arrays["g"])
    return arrays | {"g": g, "beta": jax.nn.sigmoid(arrays["beta"])}


def forward(case: Case, arrays: dict[str, jax.Array], cu_seqlens: np.ndarray) -> Any:
    given: dict[str, Any] = dict(arrays)
    if case.kind == "KDA":
        given["g"] = -5 * jax.nn.sigmoid(given["g"] + given.pop("bias"))
        given["beta"] = jax.nn.sigmoid(given["beta"].astype(jnp.float32))
    if case.ragged:
        given |= {"layout": "TND", "cu_seqlens_q": cu_seqlens}
    return pallas_fa.gated_delta_rule(
        **given, normalize_qk=True, return_state=case.decodes, backend="gpu"
    )


def with_backward(case: Case, arrays: dict[str, jax.Array], cu_seqlens: np.ndarray) -> Any:
    out, pull_back = jax.vjp(lambda x: forward(case, x, cu_seqlens), arrays)
    return out, pull_back(arrays["v"])


def compile_case(case: Case) -> Callable[[], list[Row]]:
    """Returns the function that measures it."""
    noise = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
    make = jax.jit(functools.partial(inputs, case)).lower(noise).compile()
    cu_seqlens = np.cumsum([0, *case.lengths], dtype=np.int32)
    calls = [
        jax.jit(functools.partial(function, case)).lower(make.out_info, cu_seqlens).compile()
        for function in (forward, with_backward)[: len(case.peers)]
    ]

    def measure() -> list[Row]:
        arguments, rows = (make(noise), jax.device_put(cu_seqlens)), []
        for name, call, peer in zip(("forward", "with backward"), calls, case.peers, strict=False):
            moved = sum(x.nbytes for x in jax.tree.leaves((arguments, call(*arguments))))
            times = timing.alternate({"ours": timing.jax_timer(call, *arguments)})["ours"]
            us = statistics.median(times)
            row = {"case": case.name, "pass": name, "ours_us": us, "floor_us": moved / BYTES_PER_US}
            if peer:
                row |= {"peer": peer[0], "peer_us": float(peer[1]), "ratio": peer[1] / us}
            rows.append(row)
        return rows

    return measure


def write(rows: list[Row]) -> None:
    tables.write(
        NAME, TITLE, rows, COLUMNS, device=jax.devices()[0].device_kind, method=METHOD, notes=NOTES
    )


def main() -> None:
    write([row for case in CASES for row in compile_case(case)()])
