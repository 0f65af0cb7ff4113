"""Our TPU kernel and the two that JAX bundles, as functions of BNSD arrays at a given tile."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import flash_attention as bundled_flash
from jax.experimental.pallas.ops.tpu import splash_attention as bundled_splash

from pallas_fa.attention import tpu
from pallas_fa.attention.arguments import describe
from pallas_fa.attention.problem import Saved
from pallas_fa.attention.tpu.tiling import Tiling
from pallas_fa.attention.transforms import row_deltas

WINDOW = 1023  # keys to the left

# Takes q, k, v and, for a backward pass, dout. Returns the outputs by name.
type Program = Callable[..., dict[str, jax.Array]]


@dataclasses.dataclass(frozen=True)
class Setting:
    rows: int = 512
    keys: int = 512
    mask: str = "causal"  # or "none", "window" or "dense"
    head_dim: int = 128
    dtype: str = "bfloat16"
    backward: bool = False

    def keywords(self, length: int) -> dict[str, Any]:
        """Those of `flash_attention`. The scale is 1, since splash has no other."""
        masks: dict[str, Callable[[], dict[str, Any]]] = {
            "none": dict,
            "causal": lambda: {"causal": True},
            "window": lambda: {"window": (WINDOW, 0)},
            "dense": lambda: {"mask": _dense(length)},
        }
        return {"layout": "BNSD", "scale": 1.0, **masks[self.mask]()}


def _dense(length: int) -> np.ndarray:
    return np.random.default_rng(0).random((length, length), np.float32) < 0.5


def ours(setting: Setting, interpret: bool = False) -> Program:
    tiling = Tiling(setting.rows, setting.keys)

    def program(
        q: jax.Array, k: jax.Array, v: jax.Array, dout: jax.Array | None = None
    ) -> dict[str, jax.Array]:
        keywords = setting.keywords(q.shape[2])
        spec, operands = describe(q, k, v, return_lse=setting.backward, **keywords)
        out, lse = tpu.forward(spec, (q, k, v), operands, None, interpret, tiling)
        if lse is None or dout is None:
            return {"out": out}
        saved = Saved(q, k, v, dout, lse, row_deltas(spec, out, lse, dout, None))
        dq, dk, dv = tpu.backward(spec, saved, operands, interpret, tiling)
        return {"dq": dq, "dk": dk, "dv": dv}

    return program


def splash(setting: Setting, substeps: int = 1, interpret: bool = False) -> Program:
    """It computes a block of keys in `substeps`. Its backward pass is the fused one, as ours is."""
    rows, keys = setting.rows, setting.keys
    sizes = bundled_splash.BlockSizes(
        *(rows, keys, keys // substeps) * 2, use_fused_bwd_kernel=True
    )

    def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        heads, length = q.shape[1:3]
        masks: dict[str, Callable[[tuple[int, int]], bundled_splash.Mask]] = {
            "none": bundled_splash.FullMask,
            "causal": bundled_splash.CausalMask,
            "window": lambda shape: bundled_splash.LocalMask(shape, (WINDOW, 0), 0),
            "dense": lambda _: bundled_splash.NumpyMask(_dense(length)),
        }
        mask = bundled_splash.MultiHeadMask([masks[setting.mask]((length, length))] * heads)
        kernel = bundled_splash.make_splash_mha_single_device(
            mask, block_sizes=sizes, interpret=interpret
        )
        return kernel(q[0], k[0], v[0])[None]

    def program(
        q: jax.Array, k: jax.Array, v: jax.Array, dout: jax.Array | None = None
    ) -> dict[str, jax.Array]:
        if dout is None:
            return {"out": attend(q, k, v)}
        return dict(zip(("dq", "dk", "dv"), jax.vjp(attend, q, k, v)[1](dout), strict=True))

    return program


def flash(setting: Setting, interpret: bool = False) -> Program | None:
    """None where it has no such mask, and for its backward pass, which is two kernels."""
    if setting.mask not in ("none", "causal") or setting.backward:
        return None
    sizes = bundled_flash.BlockSizes(setting.rows, setting.keys, setting.keys, 1)

    def program(q: jax.Array, k: jax.Array, v: jax.Array) -> dict[str, jax.Array]:
        with pltpu.force_tpu_interpret_mode() if interpret else contextlib.nullcontext():
            causal = setting.mask == "causal"
            return {"out": bundled_flash.flash_attention(q, k, v, causal=causal, block_sizes=sizes)}

    return program
