"""Attention, as an op of the lab."""

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from lab.ops.attention import reference, sharp, shrinkers, sizing
from lab.ops.attention import verdict as rule
from lab.ops.attention.explain import places, precision, search
from lab.ops.op import Op, Shapes, refuse_unknown, without_head_axis
from lab.ops.shrinkers import Shrinker
from lab.ops.values import Normal, Random
from lab.verdicts.findings import Tensors
from lab.verdicts.judges import Call
from lab.verdicts.verdict import Verdict
from npu_runner.core.signature import Arguments
from npu_runner.ops.attention import ATTENTION, LATENT_ATTENTION
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.store import Run

# The backward pass has five matrix products to the forward's two.
WITH_BACKWARD_FLOPS = 3.5


@dataclasses.dataclass(frozen=True)
class Attention(Op):
    """Its axes depend on its layouts, and its reference may sample rows."""

    aliases: ClassVar[Mapping[str, str]] = {
        **{"query": "q", "key": "k", "value": "v", "sink": "sinks", "softmax_lse": "lse"},
        **{"cu_seqlens_k": "cu_seqlens_kv", "seqused_k": "seqused_kv"},
        **{"query_rope": "q_rope", "key_rope": "k_rope", "q_segment_ids": "segment_ids"},
        **{"kv_segment_ids": "segment_ids_kv", "do": "dout", "dsink": "dsinks"},
        **dict.fromkeys(("o", "output", "attn_out", "attn_output"), "out"),
    }
    most_interpreted = 2**19

    def shapes(self, stored: Arguments) -> Shapes:
        import jax  # only now: comparing must not load it

        from pallas_fa.attention import arguments, layouts, options

        signature, cotangents = self.signature, self.signature.cotangents
        tensors = {name: x for name, x in stored.items() if hasattr(x, "shape")}
        refuse_unknown(f"tensor of {self.name}", tensors, signature.tensors)
        if missing := [name for name in self.inputs if name not in tensors]:
            needed = ", ".join(self.inputs)
            raise ValueError(f"{self.name} needs the tensors {needed}; {missing[0]} is missing")
        params = {name: x for name, x in stored.items() if name not in tensors}
        known = signature.names("option", "layout", "hint")
        refuse_unknown(f"parameter of {self.name}", params, known)
        arrays = {
            name: x if isinstance(x, np.ndarray) else jax.ShapeDtypeStruct(x.shape, x.dtype)
            for name, x in tensors.items()
            if name not in cotangents.values()
        }
        call = AttentionCall({**params, **arrays})
        if call["latent"] and "scale" not in call:
            raise ValueError("latent attention needs scale: a model takes it from its own head dim")
        latent = arguments.renamed(k="kv", v="kv", k_scale="kv_scale")
        with latent if call["latent"] else contextlib.nullcontext():
            keywords = ATTENTION.keywords(call.arguments)
            q, k, v = map(keywords.pop, "qkv")
            spec, _ = arguments.check_arguments(q, k, v, options.Options(**keywords))
        for cache in (call[name].dtype for name in ("k", "k_rope") if name in call):
            if cache.itemsize == 1 and "dout" in tensors:
                raise ValueError(f"a cache of {cache} has no gradients; leave out dout")
        if spec.paged and "dout" in tensors:
            raise ValueError(
                f"layout_kv={spec.layout_kv!r} has no gradients; use an unpaged layout"
            )
        if not spec.batch:
            raise ValueError("the batch is empty; a case needs at least one sequence")
        shapes = {"out": layouts.out_shape(spec), "lse": layouts.lse_shape(spec)}
        for result, name in cotangents.items():
            wanted = tensors["q"].dtype if name == "dout" else np.dtype(np.float32), shapes[result]
            if name in tensors and (got := (tensors[name].dtype, tensors[name].shape)) != wanted:
                raise ValueError(f"{name} is {got[0]} {got[1]}; it must be {wanted[0]} {wanted[1]}")
        if "dlse" in tensors and "dout" not in tensors:
            raise ValueError("dlse was given without dout; give dout too, zeros if need be")
        return shapes

    expect, sharpen = staticmethod(sizing.expect), staticmethod(sharp.sharpen)
    explain, error_maps = staticmethod(search.explain), staticmethod(places.error_maps)
    honest_rows = staticmethod(precision.honest_rows)

    def verdict(self, outputs: Tensors, call: Call) -> Verdict:
        return rule.judge(outputs, call.expected, call.arguments["q"].dtype)

    def shrinkers(self) -> Sequence[Shrinker]:
        return shrinkers.SHRINKERS

    def work(self, arguments: Arguments, grad: bool) -> tuple[float, float]:
        """A mask that is a tensor is not discounted, nor is a bias or a scale counted."""
        call = AttentionCall(arguments)
        pairs, keys = call.visible_counts()
        rope = call.rope_dim
        dims = call.head_dim + rope + call.head_dim_v
        key_bytes = dims * call["k"].itemsize
        if call["latent"]:  # it is read once, as both key and value
            key_bytes = call.head_dim * call["k"].itemsize
            key_bytes += rope and rope * call["k_rope"].itemsize
        flops, traffic = 2.0 * pairs * call.heads * dims, keys * call.kv_heads * key_bytes
        traffic += int(call.queries.lengths.sum()) * call.heads * dims * call["q"].itemsize
        # The backward pass reads all four tensors again, and moves a gradient for each.
        return (flops * WITH_BACKWARD_FLOPS, 3 * traffic) if grad else (flops, traffic)

    def shown(self, params: Arguments) -> Arguments:
        same = [x for x in ("layout_kv", "layout_out") if params.get(x) == params.get("layout")]
        return {key: x for key, x in super().shown(params).items() if key not in same}

    def from_vendor(self, run: Run, outputs: Tensors) -> Tensors:
        empty = np.isposinf(outputs.get("lse", 0))
        if not (run.backend.lower().startswith("ascend") and empty.any()):
            return outputs
        run.notes.append("Ascend's LSE of +inf for a row with no key was stored as -inf")
        return {**outputs, "lse": np.where(empty, -np.inf, outputs["lse"])}

    def from_dump(self, stored: Arguments, values: np.ndarray) -> tuple[Arguments, Tensors] | None:
        """Huawei's example program writes `out` as BNSD, and only its first sequence."""
        call = AttentionCall(stored)
        if call.layout == "TND" or values.ndim != 4:
            return None
        out = values.swapaxes(1, 2) if call.layout_out == "BSND" else values
        if len(out) != call.batch:
            stored = shrinkers.keep_sequences(call, [0]).stored()
        return stored, {"out": out.astype(call["q"].dtype)}


class LatentAttention(Attention):
    aliases: ClassVar[Mapping[str, str]] = {
        **Attention.aliases,
        **{"key": "kv", "kv_cache": "kv", "sparse_indices": "indices", "topk_indices": "indices"},
    }

    def from_files(self, tensors: Tensors) -> Tensors:
        return without_head_axis(tensors)


def _normal(**shapes: tuple[int, ...]) -> dict[str, object]:
    return {name: Random(x, np.dtype(np.float16), Normal()) for name, x in shapes.items()}


_GQA = _normal(q=(1, 24, 2, 64), k=(1, 40, 1, 64), v=(1, 40, 1, 64))
_LATENT = _normal(
    q=(2, 1, 16, 128), q_rope=(2, 1, 16, 64), kv=(2, 40, 1, 128), k_rope=(2, 40, 1, 64)
) | {"scale": 1 / math.sqrt(192)}
OP = Attention(
    ATTENTION,
    reference.attention,
    {
        "causal": {**_GQA, "causal": True, "return_lse": True},
        "gradients": {**_GQA, "dtype": "float16", "grad": True},
    },
    function="pallas_fa:flash_attention",
)
LATENT_OP = LatentAttention(
    LATENT_ATTENTION,
    reference.latent_attention,
    {
        "decode": {**_LATENT, "seqused_kv": [40, 17]},
        "shared-key": _normal(q=(1, 5, 4, 128), kv=(1, 40, 1, 128))
        | {"scale": 128**-0.5, "window": (9, 0), "sinks": np.arange(4.0)},
        "sparse": _LATENT
        | {"indices": lambda _, rng: rng.integers(-4, 44, (2, 1, 24))}
        | {"dtype": "float16", "grad": True},
    },
)
