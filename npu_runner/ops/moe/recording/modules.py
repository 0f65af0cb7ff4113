"""transformers' modules of experts, whether they loop, batch or call a grouped matmul."""

from __future__ import annotations

import functools
import itertools
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from npu_runner.capture.calls import Recorded, Values
from npu_runner.ops.moe import MOE
from npu_runner.ops.moe.pytorch import activate
from npu_runner.worker import Unsupported, require

_WEIGHTS = {"gate_up_proj": "w_in", "down_proj": "w_out"}
_BIASES = {"gate_up_proj_bias": "b_in", "down_proj_bias": "b_out"}
_DENSE = "Llama4TextExperts"


def holds_experts(module: Module) -> bool:
    is_routed = all(hasattr(module, name) for name in (*_WEIGHTS, "_apply_gate", "is_transposed"))
    return is_routed or type(module).__name__ == _DENSE


def _as_routed(module: Any, x: Tensor) -> tuple[Any, Sequence[Tensor], Tensor]:
    """Every expert gets every token, times a weight that is 0 unless the token chose it. Each
    other row becomes a token with one expert."""
    rows = x.any(1).nonzero()[:, 0]
    indices = rows[:, None] // (len(x) // len(module.gate_up_proj))

    def gated(self: Any, hidden: Tensor) -> Tensor:
        gate, up = hidden.chunk(2, -1)
        return self.act_fn(gate) * up

    flags = {"is_transposed": True, "is_concatenated": True, "has_bias": False}
    routed = type(_DENSE, (Module,), {"_apply_gate": gated, **flags})()
    for name in (*_WEIGHTS, "act_fn"):
        setattr(routed, name, getattr(module, name))
    return routed, (x[rows], indices, torch.ones_like(x[rows, :1])), rows


def read(module: Any, args: Sequence[Any], result: Any) -> Recorded:
    for name, _ in module.named_parameters():
        require(name in (*_WEIGHTS, *_BIASES), f"no case can express its {name}")
    source = {}
    if len(args) == 1 and type(module).__name__ == _DENSE:
        module, args, rows = _as_routed(module, args[0])
        result, source["rows"] = result[rows], rows.tolist()
    require(len(args) == 3, "its tokens, indices and weights were not given by position")
    x, indices, weights = (each.reshape(-1, each.shape[-1]) for each in args)
    dtype = module.gate_up_proj.dtype
    require(dtype.itemsize > 1 and dtype.is_floating_point, f"its weights are {dtype}")
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
    case = {"x": x.to(dtype), "weights": weights, "indices": indices}
    for name, ours in _WEIGHTS.items():
        w = getattr(module, name).to(dtype)
        case[ours] = w if module.is_transposed else w.mT
    case |= {ours: getattr(module, name) for name, ours in _BIASES.items() if module.has_bias}
    if not module.is_concatenated:
        case |= gate_first(case, interleaved=True)
    outputs = {"out": result.reshape(x.shape)}
    return Recorded("moe", case | _activation(module), outputs, source=source)


def gate_first(case: Values, interleaved: bool) -> Values:
    """From columns that alternate, or else that have up first."""
    columns = torch.arange(case["w_in"].shape[2], device=case["w_in"].device)
    order = columns.view(-1, 2).T.flatten() if interleaved else columns.roll(len(columns) // 2)
    names = ("w_in", "b_in", "w_in_scale")
    return {name: case[name][..., order] for name in names if case.get(name) is not None}


def _activation(module: Any) -> Values:
    """The named one that equals the module's own function on a grid, with the module's numbers."""
    parts = dict(module.named_modules())
    numbers = {
        "swiglu_alpha": getattr(module, "swiglu_alpha", getattr(module, "alpha", None)),
        "swiglu_limit": getattr(module, "swiglu_limit", getattr(module, "limit", None)),
        "gate_softcap": getattr(parts.get("act_fn.gate_softcap"), "softcap", None),
        "up_softcap": getattr(parts.get("act_fn.up_softcap"), "softcap", None),
    }
    numbers = {name: float(x) for name, x in numbers.items() if x and abs(x) < torch.inf}
    sizes = torch.logspace(-2, 3, 40, device="cpu")
    grid = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2)  # a gate and an up in each row
    own = type(module)._apply_gate(_without_hooks(module), grid)
    for name, up_bias in itertools.product(MOE.row("activation").choices, (0.0, 1.0)):
        form: Values = {**numbers, "activation": name, "up_bias": up_bias}
        if ((activate(grid, **form) - own).abs() <= 1e-6 * (1 + grid.abs()).prod(1, True)).all():
            return {key: form[key] for key in MOE.in_use(form)}
    raise Unsupported("its activation is none of those that a case can name")


def _without_hooks(module: Module) -> types.SimpleNamespace:
    """Stands for `self` in the module's methods, so that no hook sees its children being called."""
    children = {
        name: functools.partial(type(child).forward, _without_hooks(child))  # type: ignore[arg-type]
        for name, child in module.named_children()
    }
    return types.SimpleNamespace(**vars(module), **children)
