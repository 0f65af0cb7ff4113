"""Any other ATen or torch_npu op that the user names, as a case of a custom op."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode

from npu_runner.ascend.repack import require
from npu_runner.capture.calls import Recorded, Values
from npu_runner.core import custom
from npu_runner.ops.custom import ATEN_OP, CUSTOM_OP
from npu_runner.pytorch import aten
from npu_runner.pytorch.convert import to_numpy, to_torch

_PLACEMENT = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_EPS_NAMES = ("variance_epsilon", "eps", "epsilon")


def checked_names(names: str | Iterable[str]) -> list[str]:
    """From a list, or "rms_norm,aten.silu". ValueError for one that names no op."""
    found = []
    for given in filter(str.strip, names.split(",")) if isinstance(names, str) else names:
        name = re.sub(r"^(torch\.ops\.)?(aten|npu|torch_npu)(\.|::?)", "", str(given).strip())
        spaces = (torch.ops.aten, torch.ops.npu)
        if not any(hasattr(getattr(space, name, None), "overloads") for space in spaces):
            known = {re.split(r"::|\.", op)[1] for op in torch._C._dispatch_get_all_op_names()}
            close = ", ".join(difflib.get_close_matches(name, known)) or "rms_norm, silu"
            raise ValueError(
                f"{given!r} is no ATen op, nor one of an imported torch_npu; name ops like {close}"
            )
        found.append(name.rstrip("_"))
    return found


def name_of(op: OpOverload) -> str:
    return str(op.overloadpacket.__name__).rstrip("_")


class Watcher(TorchDispatchMode):
    """Hands each op that a torch function dispatches to `handle`, which must run it."""

    def __init__(self, handle: Callable[[OpOverload, Sequence[object], Values], object]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Values | None = None,
    ) -> object:
        return self._handle(op, args, kwargs or {})


class _Stop(Exception):
    pass


def resolved(
    name: str, function: Callable[..., object], args: Sequence[object], kwargs: Values
) -> tuple[OpOverload, Sequence[object], Values] | None:
    """The call of the op `name` that this function would make. Nothing is written.

    Only in inference mode does an op such as `linear` reach a dispatch mode before it decomposes.
    """
    found = []

    def handle(op: OpOverload, args: Sequence[object], kwargs: Values) -> object:
        if name_of(op) == name:
            found.append((op, args, kwargs))
        if found or op._schema.is_mutable:
            raise _Stop
        return op(*args, **kwargs)

    with contextlib.suppress(_Stop), torch.inference_mode(), Watcher(handle):
        function(*args, **kwargs)
    return found[0] if found else None


class OpCall:
    """Copies the arguments at once, since the op may write into them."""

    def __init__(self, op: OpOverload, args: Sequence[object], kwargs: Values) -> None:
        if op.overloadpacket.__name__.endswith("_"):
            op = getattr(getattr(getattr(torch.ops, op.namespace), name_of(op)), op._overloadname)
        require(not op._schema.is_mutable, "it writes its results into its arguments")
        self.op, self._given = op, {}
        for name, value in aten.named(op, args, kwargs).items():
            if isinstance(value, Tensor):
                self._given[name], self.device = to_numpy(value).copy(), value.device
            elif value is not None and not isinstance(value, _PLACEMENT):
                self._given[name] = value
        if name_of(op) == "rms_norm":  # its default follows the dtype, so float64 has another
            self._given.setdefault("eps", torch.finfo(torch.float32).eps)

    def read(self, result: object) -> Recorded:
        is_aten = self.op.namespace == "aten"
        device, dtype = ("cpu", torch.float64) if is_aten else (self.device, torch.float32)

        def on_device(value: object) -> object:
            if not isinstance(value, np.ndarray):
                return value
            tensor = to_torch(value)
            return (tensor.to(dtype) if tensor.is_floating_point() else tensor).to(device)

        def reference(**given: object) -> list[np.ndarray]:
            with torch.autocast(self.device.type, enabled=False):
                return _arrays(aten.call(self.op, {n: on_device(x) for n, x in given.items()}))

        params, tensors = custom.describe(
            reference, self._given, widen=lambda x: to_torch(x).double().numpy()
        )
        params[ATEN_OP] = str(self.op)
        outputs = custom.named_results(_arrays(result), list(custom.outputs(params)))
        notes = () if is_aten else ("the reference is this op in float32 on the same device",)
        return Recorded(params | tensors, dict(outputs), notes, CUSTOM_OP)


def is_rms_norm(module: Module) -> bool:
    return type(module).__name__.lower().endswith("rmsnorm")


def as_rms_norm(module: Module, args: Sequence[object]) -> OpCall:
    """Models write RMSNorm out, and scale by `weight` or by 1 + `weight`. Ones tell which."""
    x, weight = args[0] if args else None, getattr(module, "weight", None)
    eps = next((getattr(module, name) for name in _EPS_NAMES if hasattr(module, name)), None)
    require(isinstance(x, Tensor) and len(args) == 1, "its module takes more than one tensor")
    require(isinstance(eps, float), f"its module has none of {', '.join(_EPS_NAMES)}")
    assert isinstance(x, Tensor)
    width = x.shape[-1]
    if weight is not None:
        require(weight.shape == (width,), "its weight is not one number for each channel")
        with torch.no_grad():
            gain = module.forward(x.new_ones(*[1] * (x.ndim - 1), width))
            weight = min((weight, 1 + weight.float()), key=lambda w: (gain - w).abs().max())
            is_plain = torch.allclose(gain.float(), weight.float(), rtol=0.02, atol=1e-3)
        require(is_plain, "its module scales by neither its weight nor 1 + its weight")
    return OpCall(torch.ops.aten.rms_norm.default, (x, [width], weight, eps), {})


def _arrays(result: object) -> list[np.ndarray]:
    results = result if isinstance(result, (list, tuple)) else [result]
    return [to_numpy(x) for x in results if isinstance(x, Tensor)]
