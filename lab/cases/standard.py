"""The built-in cases of every op."""

from lab import cases, devices
from lab.ops.attention.standard import ATTENTION, attention
from lab.ops.router.cases import STANDARD as ROUTER
from lab.ops.router.cases import standard as router

__all__ = ["ATTENTION", "ROUTER", "attention", "demo", "router"]


def demo() -> list[cases.Recipe]:
    """Small enough for the interpreters; with an accelerator, also some worth timing."""
    recipes = [
        cases.attention("demo-causal-gqa", 1, 4, 2, 96, 160, 64, causal=True, sharp=True),
        cases.attention(
            "demo-paged-decode",
            2,
            4,
            1,
            1,
            [200, 37],
            128,
            layout_kv="PA_BNBD",
            dtype="bfloat16",
            sharp=True,
        ),
        router(8, 64, 1, 8, name="demo-router"),
    ]
    if not all(map(devices.absent, ("cuda", "tpu", "ascend"))):
        recipes += [
            attention("default", name="demo-default"),
            router(4096, 256, 1, 8, name="demo-router-4096"),
        ]
    return recipes
