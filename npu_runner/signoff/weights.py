"""Runs a PyTorch model in another dtype, and leaves its own tensors and their gradients alone."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from npu_runner.signoff.cases import is_layer

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
Leaves = dict[tuple[str, str], Tensor]  # by a module's path and the parameter's name


def main_dtype(model: nn.Module) -> torch.dtype:
    """That of most of its weights."""
    counts: collections.Counter[torch.dtype] = collections.Counter()
    for x in model.parameters():
        counts[x.dtype] += x.numel() * (x.dtype in FLOATS)
    return next(iter(+counts and counts.most_common(1)), (torch.float32,))[0]


def precision_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.") if dtype.itemsize == 2 else "float32"


def is_table(module: nn.Module) -> bool:
    """Whether it computes from float buffers and no weights, as a rotary embedding does."""
    has_buffers = any(x.dtype in FLOATS for x in module.buffers(recurse=False))
    return has_buffers and next(module.parameters(), None) is None


@contextlib.contextmanager
def swapped(
    model: nn.Module,
    *casts: torch.dtype,
    learns: bool = False,
    all_buffers: bool = False,
    at_once: bool = False,
) -> Iterator[Leaves]:
    """Casts the weights to each of `casts` in turn; a layer's only while it runs, unless `at_once`.

    Tied weights come apart, so that each module has a gradient of its own. Buffers that no
    checkpoint holds, and those of a table module, keep their dtype unless `all_buffers`.
    """
    leaves: Leaves = {}
    originals: dict[nn.Module, tuple[dict[str, Tensor], dict[str, Tensor]]] = {}

    def cast(x: Tensor) -> Tensor:
        return functools.reduce(Tensor.to, casts, x)

    def swap(module: nn.Module, path: str = "") -> None:
        if module in originals:
            return
        originals[module] = dict(module._parameters), dict(module._buffers)
        for name, x in originals[module][0].items():
            if x is not None and x.dtype in FLOATS:
                leaf = nn.Parameter(cast(x.detach()), learns and x.requires_grad)
                vars(leaf).update(vars(x))
                module._parameters[name] = leaf
                if leaf.requires_grad:
                    leaves[path, name] = leaf
        for name, x in originals[module][1].items():
            if x is not None:
                is_kept = name in module._non_persistent_buffers_set or is_table(module)
                new = cast(x) if x.dtype in FLOATS and (all_buffers or not is_kept) else x
                module._buffers[name] = x.clone() if module.training and new is x else new

    def restore(modules: Iterable[nn.Module]) -> None:
        for module in list(modules):
            parameters, buffers = originals.pop(module)
            module._parameters.update(parameters)
            module._buffers.update(buffers)

    entered: list[list[nn.Module]] = []

    def enter(layer: nn.Module, _: object) -> None:
        entered.append([x for x in layer.modules() if x not in originals])
        for module in entered[-1]:
            swap(module)

    def leave(*_: object) -> None:
        restore(entered.pop())

    named = dict(model.named_modules())
    layers = [] if at_once or learns else [x for path, x in named.items() if is_layer(path)]
    layers = [x for x in layers if type(x).forward is not nn.Module.forward]
    later = {part for layer in layers for part in layer.modules()}
    with contextlib.ExitStack() as undo:
        undo.callback(restore, originals)
        for path, module in named.items():
            if module not in later:
                swap(module, path)
        for layer in layers:
            undo.enter_context(layer.register_forward_pre_hook(enter, prepend=True))
            undo.enter_context(layer.register_forward_hook(leave))
        yield leaves
