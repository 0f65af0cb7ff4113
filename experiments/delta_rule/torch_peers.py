"""The delta rule's PyTorch peers. They run in the runner's Python."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from experiments.bench import on_torch
from experiments.bench.case import Entry
from experiments.bench.on_torch import Tensors

_LOWEST_GATE = -5.0
_NAMES = "q", "k", "v", "g", "beta", "log_rate", "bias"


def _entry(shape: SimpleNamespace, t: Tensors, call: Callable[..., Tensor]) -> Entry:
    def restore(results: list[Tensor]) -> list[Tensor]:
        return [
            x[:, :, shape.kept_heads[x.shape[2]]] if shape.for_error else x for x in results[:6]
        ]

    entry = Entry(call, [t[name] for name in _NAMES if name in t])
    if shape.grad:
        return on_torch.with_gradients(entry, t["dout"])._replace(restore=restore)
    return entry


def _normalised(t: Tensors) -> Tensors:
    unit = {name: torch.nn.functional.normalize(t[name].float(), dim=-1) for name in "qk"}
    return t | {name: x.to(t["v"].dtype) for name, x in unit.items()}


def _lengths(shape: SimpleNamespace, t: Tensors) -> dict[str, Any]:
    return {"cu_seqlens": t["cu_seqlens"].long()} if shape.ragged else {}


def flashinfer(shape: SimpleNamespace, t: Tensors) -> Entry:
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    t = _normalised(t) | {"g": t["g"].exp()}
    tensors = [t[name].flatten(0, 1) for name in _NAMES[:5]]
    lengths = {"cu_seqlens": t["cu_seqlens"].long(), "max_seqlen": max(shape.lengths)}
    return Entry(lambda: chunk_gated_delta_rule(*tensors, **lengths))


def flash_qla(shape: SimpleNamespace, t: Tensors) -> Entry:
    from flash_qla import chunk_gated_delta_rule

    options = _lengths(shape, t) | {"use_qk_l2norm_in_kernel": shape.grad}
    t = t if shape.grad else _normalised(t)
    return _entry(shape, t, lambda *tensors: chunk_gated_delta_rule(*tensors, **options)[0])


def flash_kda(shape: SimpleNamespace, t: Tensors) -> Entry:
    from flash_kda import fwd

    lengths, out, scale = _lengths(shape, t), torch.empty_like(t["v"]), t["q"].shape[-1] ** -0.5

    def call(*tensors: Tensor) -> Tensor:
        fwd(*tensors[:5], scale, out, *tensors[5:], _LOWEST_GATE, **lengths)
        return out

    return _entry(shape, t, call)


def fla(shape: SimpleNamespace, t: Tensors) -> Entry:
    on_torch.tune_triton_in_threads()
    from fla.ops import gated_delta_rule as gated
    from fla.ops import kda

    options = _lengths(shape, t) | {"use_qk_l2norm_in_kernel": True}
    function = gated.chunk_gated_delta_rule
    if shape.decodes:
        function = gated.fused_recurrent_gated_delta_rule
        options |= {"initial_state": t["state"].mT.contiguous(), "state_v_first": True}
        options["output_final_state"] = True
    if shape.kind == "KDA":
        function = kda.fused_recurrent_kda if shape.decodes else kda.chunk_kda
        options |= {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
        options |= {"lower_bound": _LOWEST_GATE} | ({} if shape.decodes else {"safe_gate": True})
        t = t | {"bias": t["bias"].flatten()}

    def call(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, *gate: Tensor) -> Any:
        named = dict(zip(("A_log", "dt_bias"), gate, strict=False))
        out, state = function(q, k, v, g, beta=beta, **named, **options)
        return (out, state.mT) if shape.decodes else out

    return _entry(shape, t, call)
