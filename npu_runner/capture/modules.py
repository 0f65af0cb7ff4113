"""Which `nn.Module` is running, by its path in the model."""

from __future__ import annotations

import contextlib
import inspect
import re
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn import Module
from torch.nn.modules import module as hooks
from torch.overrides import _pop_mode_temporarily
from torch.utils.weak import WeakIdKeyDictionary

_FAST = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_HOOKS_GET_KWARGS = (
    "with_kwargs" in inspect.signature(hooks.register_module_forward_hook).parameters
)


@dataclass
class Frame:
    module: Module
    path: str
    seen: set[str] = field(default_factory=set)  # the kinds of call that were met inside it
    repeated: bool = False  # it is being run again; see `_has_fast_path`


def layer_of(path: str) -> tuple[str, int | None]:
    """("encoder.block", 3) of "encoder.block.3.layer.0", and no number outside any layer."""
    match = re.match(r"(?:(.*?)\.)??(\d+)(?:\.|$)", path)
    return (match[1] or "", int(match[2])) if match else (path, None)


def in_backward() -> bool:
    """Modules run there too, where a checkpoint computes them again."""
    return torch._C._current_graph_task_id() != -1


class ModuleStack:
    """Follows the thread that calls `start`. A path begins at `root`, or the outermost module.

    `on_exit` gets each module's frame, arguments and result; `elsewhere`, those of other threads.
    """

    def __init__(
        self,
        on_exit: Callable[[Frame, Sequence[object], object], None],
        elsewhere: Callable[[Module], None],
        root: Module | None = None,
    ) -> None:
        self.frames: list[Frame] = []
        self.root: Module | None = None  # the model that last ran
        self._on_exit, self._elsewhere = on_exit, elsewhere
        self._paths = WeakIdKeyDictionary()
        self._fast: Module | None = None  # which is running its fast path, with the recorder off
        self._pause = contextlib.ExitStack()
        if root is not None:
            self._learn(root)

    @property
    def path(self) -> str:
        return self.frames[-1].path if self.frames else ""

    def start(self) -> None:
        self._thread = threading.get_ident()
        keywords = {"with_kwargs": True} if _HOOKS_GET_KWARGS else {}
        self._handles = [
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._exit, always_call=True, **keywords),
        ]

    def stop(self) -> None:
        for handle in self._handles:
            handle.remove()
            # PyTorch leaves this behind, and `torch.compile` would warn of it.
            getattr(hooks, "_global_forward_hooks_with_kwargs", {}).pop(handle.id, None)
        self.frames.clear()
        self._pause.close()

    def note(self, kind: str) -> None:
        for frame in self.frames:
            frame.seen.add(kind)

    def _learn(self, root: Module) -> None:
        self.root = root
        for path, module in root.named_modules():
            self._paths[module] = path or type(root).__name__

    def _enter(self, module: Module, args: object) -> None:
        if in_backward():
            return
        if threading.get_ident() != self._thread:
            self._elsewhere(module)
        elif self._fast is None:
            with contextlib.suppress(Exception):  # as for a module with no hash; it gets no path
                if not self.frames and module not in self._paths:
                    self._learn(_owner(module))
            is_repeated = any(frame.repeated for frame in self.frames)
            self.frames.append(Frame(module, self._paths.get(module, self.path)))
            if not is_repeated and _has_fast_path(module):
                self._fast = module
                self._pause.enter_context(_pop_mode_temporarily())

    def _exit(self, module: Module, args: Sequence[object], *rest: Any) -> None:
        """`rest` is the keywords, unless the module raised or PyTorch is old, and the result."""
        ours = threading.get_ident() == self._thread and not in_backward()
        if not (ours and self.frames and self.frames[-1].module is module):
            return
        try:
            if self._fast is not None:
                self._fast, self.frames[-1].repeated = None, True
                self._pause.close()
                with contextlib.suppress(Exception), torch.no_grad():
                    if rest[-1] is not None:
                        module.forward(*args, **rest[0])
            self._on_exit(self.frames[-1], args, rest[-1])
        finally:
            self.frames.pop()


def _has_fast_path(module: Module) -> bool:
    """Whether it may run as one native op, which it would not do under the recorder.

    That op rounds otherwise and zeroes padding. So the program gets it, and the module is then run
    again for the record, which is safe if nothing but PyTorch's own code runs in it.
    """
    is_only_mode = torch._C._len_torch_function_stack() == 1
    if not (type(module) in _FAST and _HOOKS_GET_KWARGS and is_only_mode):
        return False
    parts = list(module.modules())
    foreign = (not type(x).__module__.startswith("torch.nn.") or x.training for x in parts)
    hooked = (x._forward_hooks or x._forward_pre_hooks for x in parts[1:])
    learns = torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters())
    return not (any(foreign) or any(hooked) or learns)


def _owner(module: Module) -> Module:
    """No hook sees a method such as `generate`, which calls the model's parts. The stack does."""
    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_locals.get("self")
        if isinstance(caller, Module) and module in caller.modules():
            module = caller
    return module
