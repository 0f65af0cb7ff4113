"""A PyTorch kernel or reference in the caller's own process, for `lab.check_*`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

from npu_runner.pytorch.convert import to_numpy, to_torch

Values = Mapping[str, Any]
_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)


def call(
    function: Callable[[Values], Values], given: Values, wrt: Sequence[str], cotangents: Values
) -> dict[str, Any]:
    """The results, and dX for each X in `wrt`. `cotangents` go by their results' names.

    NumPy arrays become tensors. The caller's tensors keep their `grad` and `requires_grad`.
    """
    given, cotangents = tree_map_only(np.ndarray, to_torch, (dict(given), dict(cotangents)))
    leaves = {name: given[name].detach().requires_grad_() for name in wrt}
    with torch.set_grad_enabled(bool(wrt) or torch.is_grad_enabled()):
        results = dict(function({**given, **{name: x.clone() for name, x in leaves.items()}}))
    pulled = [name for name in cotangents if getattr(results.get(name), "requires_grad", False)]
    if leaves and pulled:
        gradients = torch.autograd.grad(
            [results[name] for name in pulled],
            list(leaves.values()),
            [cotangents[name].to(results[name]) for name in pulled],
            allow_unused=True,
        )
        for (name, leaf), gradient in zip(leaves.items(), gradients):
            results[f"d{name}"] = torch.zeros_like(leaf) if gradient is None else gradient
    return results


def call_in_float64(
    function: Callable[[Values], Values], given: Values, wrt: Sequence[str], cotangents: Values
) -> dict[str, Any]:
    """As `call`, on the CPU and to NumPy, whatever dtypes the function names or holds."""

    def widened(arguments: Values) -> Values:
        with _InFloat64():
            return function(arguments)

    return tree_map_only(Tensor, to_numpy, call(widened, given, wrt, cotangents))


class _InFloat64(TorchFunctionMode):
    """Models write `.float()` for more precision, which here would give less.

    A cast to 8 bits stays, since it is what a quantising op computes.
    """

    def __torch_function__(
        self, func: Any, _: object, args: Sequence[Any] = (), kwargs: Values | None = None
    ) -> object:
        def is_narrow(dtype: object) -> bool:
            return dtype in (torch.float32, torch.float16, torch.bfloat16)

        def widen(x: Any) -> Any:
            if isinstance(x, Tensor):
                return x.to("cpu", torch.float64 if is_narrow(x.dtype) else x.dtype)
            return torch.float64 if isinstance(x, torch.dtype) and is_narrow(x) else x

        args, kwargs = tree_map(widen, (tuple(args), dict(kwargs or {})))
        result = (Tensor.double if func in _CASTS else func)(*args, **kwargs)
        return widen(result) if isinstance(result, Tensor) else result
