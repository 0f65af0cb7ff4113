"""The standard cases, with sharp values, which the demo and the agreement tables share."""

from typing import Any

from lab.ops.attention import cases
from lab.ops.recipe import Recipe

_BF16_CAUSAL = {"dtype": "bfloat16", "causal": True}

# Name -> (B, Nq, Nkv, Sq, Skv, D), and the other arguments.
ATTENTION: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {
    # The call that Huawei's example program makes with no flags.
    "default": ((1, 19, 19, 640, 1024, 128), {"layout": "BNSD", "seed": 42}),
    "small-causal": ((4, 16, 4, 256, 256, 128), {"causal": True}),
    "small-decode": ((1, 8, 2, 1, 512, 128), {}),
    "causal-4k": ((1, 16, 16, 4096, 4096, 128), _BF16_CAUSAL),
    "odd-lengths-d64": ((2, 8, 2, 333, 1001, 64), _BF16_CAUSAL),
    "window-d256": ((1, 4, 2, 2048, 2048, 256), _BF16_CAUSAL | {"window": (512, 0)}),
    "paged-sinks": (
        (3, 16, 4, [300, 1, 1], [700, 2000, 33], 128),
        _BF16_CAUSAL | {"layout": "TND", "layout_kv": "PA_BBND", "block_size": 16, "sinks": True},
    ),
    "gradients": ((2, 8, 2, 512, 512, 128), _BF16_CAUSAL | {"grad": True}),
}


def attention(which: str, name: str | None = None) -> Recipe:
    sizes, options = ATTENTION[which]
    return cases.attention(name or which, *sizes, sharp=True, **options)


def demo(timed: bool) -> list[Recipe]:
    paged: dict[str, Any] = {"layout_kv": "PA_BNBD", "dtype": "bfloat16"}
    return [
        cases.attention("demo-causal-gqa", 1, 4, 2, 96, 160, 64, causal=True, sharp=True),
        cases.attention("demo-paged-decode", 2, 4, 1, 1, [200, 37], 128, sharp=True, **paged),
        *([attention("default", name="demo-default")] if timed else []),
    ]
