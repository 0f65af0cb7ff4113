"""The expert layer's PyTorch peers. They run in the runner's Python."""

import functools
import math
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from experiments.bench import on_torch
from experiments.bench.case import Entry
from experiments.bench.on_torch import Tensors

_TILE = 128  # DeepGEMM's rows of a group, and the block of its scales
# Tile rows and columns, ping-pong, cluster rows and columns. All of its own take too long to tune.
_SONIC_TILINGS = [
    (128, 256, False, 2, 1),
    (256, 128, False, 2, 1),
    (128, 192, True, 2, 1),
    (128, 128, True, 2, 1),
    (128, 256, False, 1, 2),
]


def _fastest_tiling(gemm: Callable[..., Any]) -> Callable[..., Any]:
    from quack.gemm_config import GemmConfig

    names, best = ("tile_m", "tile_n", "pingpong", "cluster_m", "cluster_n"), {}
    configs = [
        GemmConfig(**dict(zip(names, tiling, strict=True)), is_dynamic_persistent=False)
        for tiling in _SONIC_TILINGS
    ]
    first = os.getpid() % len(configs)  # so that workers do not wait for the same compile

    def tuned(*arguments: Any, **keywords: Any) -> Any:
        call, given = functools.partial(gemm, *arguments, **keywords), keywords.values()
        key = str(
            [(x.shape, x.stride()) if torch.is_tensor(x) else x for x in (*arguments, *given)]
        )
        if key not in best:
            times = {}
            for config in configs[first:] + configs[:first]:
                if config.cluster_n == 1 or keywords.get("A_idx") is None:  # else it cannot gather
                    try:
                        candidate = functools.partial(call, config=config)
                        times[config] = on_torch.time_candidate(candidate)
                    except torch.OutOfMemoryError:
                        raise
                    except Exception as error:  # a tiling that this epilogue refuses
                        refusal = error
            if not times:
                raise refusal
            best[key] = min(times, key=times.__getitem__)
        return call(config=best[key])

    return tuned


@functools.cache
def _sonic() -> Any:
    from quack import gemm_interface as quack
    from sonicmoe import functional

    on_torch.tune_triton_in_threads()
    functional.forward.gemm = functional.backward.gemm = _fastest_tiling(quack.gemm_tuned.fn)
    functional.forward.gemm_gated = _fastest_tiling(quack.gemm_gated)
    functional.backward.gemm_dgated = _fastest_tiling(quack.gemm_dgated)
    return functional


def sonic_moe(layer: SimpleNamespace, t: Tensors) -> Entry:
    """What its `moe_TC_softmax_topk_layer` does after the router."""
    sonic, training, pairs = _sonic(), layer.kind == "training", layer.tokens * layer.k
    swiglu = sonic.ActivationType.SWIGLU

    def call(x: Tensor, w_in: Tensor, w_out: Tensor, weights: Tensor, indices: Tensor) -> Tensor:
        sizes = layer.experts, layer.experts + 1, pairs, pairs, pairs
        counts, starts, *orders = (indices.new_empty(size) for size in sizes)
        sonic.TC_topk_router_metadata_triton(indices, layer.experts, counts, starts, *orders)
        shared = layer.k, *orders, None, False, swiglu
        w_in, w_out = w_in.permute(1, 2, 0), w_out.permute(1, 2, 0)
        hidden = sonic._UpProjection.apply(
            x, w_in, None, starts, pairs, *shared, not training, False
        )
        return sonic._DownProjection.apply(*hidden, w_out, None, weights, starts, len(x), *shared)

    def restore(results: list[Tensor]) -> list[Tensor]:
        out, dx, dw_in, dw_out, dweights = results
        dw_in = dw_in.unflatten(1, (-1, 2)).permute(0, 3, 2, 1).flatten(2)
        return [out, dx, dw_in, dw_out.mT, dweights]

    # Its gate and up alternate.
    w_in = t["w_in"].unflatten(2, (2, -1)).permute(0, 3, 2, 1).flatten(1, 2).contiguous()
    tensors = t["x"], w_in, t["w_out"].mT.contiguous(), t["weights"]
    entry = Entry(call, tensors, cycle=list(t["routings"]))
    if training:
        return on_torch.with_gradients(entry, t["dout"])._replace(restore=restore)
    return entry


def liger(layer: SimpleNamespace, t: Tensors) -> Entry:
    on_torch.tune_triton_in_threads()
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    tensors = t["x"], t["w_in"].mT.contiguous(), t["w_out"].mT.contiguous()
    weights, routings = t["weights"], [each.clone() for each in t["routings"]]  # aligned alike
    return Entry(lambda *a: LigerFusedMoEFunction.apply(*a, weights), tensors, cycle=routings)


def deep_gemm(layer: SimpleNamespace, t: Tensors) -> Entry:
    return _masked_fp8(layer, t) if layer.kind == "fp8" else _contiguous(t)


def _contiguous(t: Tensors) -> Entry:
    from deep_gemm import m_grouped_bf16_gemm_nt_contiguous as gemm

    sizes = t["group_sizes"].long()
    padded = sizes + -sizes % _TILE
    experts = torch.repeat_interleave(padded)
    real = torch.arange(len(experts)).to(experts) < (padded.cumsum(0) - padded + sizes)[experts]
    layout, operands = torch.where(real, experts, -1).int(), []
    for x, w in (t["x"], t["w_in"]), (t["activations"], t["w_out"]):
        rows = x.new_zeros(len(real), x.shape[1])
        rows[real] = x
        operands.append((rows, w.mT.contiguous(), x.new_empty(len(real), w.shape[2])))

    def call() -> None:
        for each in operands:
            gemm(*each, layout)

    return Entry(call, restore=lambda _: [out[real] for _, _, out in operands])


def _masked_fp8(layer: SimpleNamespace, t: Tensors) -> Entry:
    """Its operands are those of the first routing, so that the layer's result can be checked."""
    from deep_gemm import m_grouped_fp8_gemm_nt_masked as gemm

    x, indices, weights = t["x"], t["routings"][0].long(), t["weights"]
    counts = [each.flatten().bincount(minlength=layer.experts).int() for each in t["routings"]]
    chosen = torch.nn.functional.one_hot(indices, layer.experts).sum(1)
    slots, expected = chosen.cumsum(0).gather(1, indices) - 1, indices.numel() / layer.experts

    def operands(rows: Tensor, name: str) -> tuple[Any, ...]:
        ones = weights.new_ones(layer.experts, rows.shape[2] // _TILE, _TILE).mT
        w, scale = (t[each].mT.contiguous() for each in (name, f"{name}_scale"))
        return (rows.to(w.dtype), ones), (w, scale), x.new_zeros(*rows.shape[:2], w.shape[1])

    rows = x.new_zeros(layer.experts, _TILE, layer.hidden)
    rows[indices, slots] = x[:, None]
    first = operands(rows, "w_in")
    gemm(*first, counts[0], math.ceil(expected))
    gate, up = first[2].chunk(2, dim=2)
    second = operands(torch.nn.functional.silu(gate) * up, "w_out")

    def call(counts: Tensor) -> Tensor:
        for each in first, second:
            gemm(*each, counts, math.ceil(expected))
        return second[2]

    return Entry(call, (), lambda y: (y[indices, slots] * weights[..., None]).sum(1), counts)
