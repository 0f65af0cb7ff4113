"""A case as a PyTorch call on any device, from the `pytorch` module of its op's folder.

That module has a function that is named as the op and called as the library's is, and may name
what it runs in `OP_CALLED`. An op that needs more has a `prepare` like the one here instead.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from npu_runner import ops
from npu_runner.core.tensors import Arrays
from npu_runner.core.user_function import bind
from npu_runner.pytorch.convert import Tensors, to_torch
from npu_runner.store import Case
from npu_runner.worker import Settings, Unsupported


class Prepared(NamedTuple):
    call: Callable[[], Tensors]
    op_called: str
    notes: Sequence[str] = ()


def prepare(case: Case, inputs: Arrays, device: torch.device, settings: Settings) -> Prepared:
    if (module := ops.part(case.op, "pytorch")) is None:
        raise Unsupported(f"{case.op} has no PyTorch call")
    if hasattr(module, "prepare"):
        return module.prepare(case, inputs, device, settings)
    compiled = settings.options.get("compile", "false").lower() in ("true", "1")
    call = of_function(case, inputs, device, getattr(module, case.op), compiled)
    op_called = getattr(module, "OP_CALLED", f"{case.op} in plain PyTorch")
    return Prepared(call, f"{op_called} ({'torch.compile' if compiled else 'eager'})")


def of_function(
    case: Case,
    inputs: Arrays,
    device: torch.device,
    function: Callable[..., object],
    compiled: bool = False,
) -> Callable[[], Tensors]:
    forward: Callable[[Tensors], Tensors]
    forward, _ = bind(function, "the PyTorch call", case)
    ops.OPS[case.op].sizes(case.params | inputs)
    if compiled:
        torch.compiler.reset()  # or it stops compiling after a few shapes
        forward = torch.compile(forward, dynamic=False)
    return with_gradients(case, forward, {n: to_torch(x, device) for n, x in inputs.items()})


def with_gradients(
    case: Case, forward: Callable[[Tensors], Tensors], tensors: Tensors
) -> Callable[[], Tensors]:
    """A call that gives the results, and by autograd any gradients that the case asks for."""
    signature = ops.OPS[case.op]
    leaves = [name for name in signature.differentiable if case.grad and name in tensors]
    for name in leaves:
        tensors[name].requires_grad_()

    def call() -> Tensors:
        with torch.set_grad_enabled(case.grad):
            results = forward(tensors)
        outputs = {name: torch.as_tensor(value) for name, value in results.items()}
        if leaves:
            pulled = [name for name in outputs if signature.cotangents.get(name) in tensors]
            gradients = torch.autograd.grad(
                [outputs[name] for name in pulled],
                [tensors[name] for name in leaves],
                [tensors[signature.cotangents[name]].to(outputs[name].dtype) for name in pulled],
                allow_unused=True,
            )
            outputs |= {f"d{n}": x for n, x in zip(leaves, gradients) if x is not None}
        return outputs

    return call
