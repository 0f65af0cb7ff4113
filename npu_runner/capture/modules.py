"""Which `nn.Module` is running, by its path in the model."""

from __future__ import annotations

import re
import threading
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch.nn import Module
from torch.nn.modules import module as hooks


@dataclass
class Frame:
    module: Module
    path: str
    seen: set[str] = field(default_factory=set)  # the kinds of call that were met inside it


def layer_of(path: str) -> tuple[str, int | None]:
    """("encoder.block", 3) of "encoder.block.3.layer.0", and no number outside any layer."""
    match = re.match(r"(?:(.*?)\.)??(\d+)(?:\.|$)", path)
    return (match[1] or "", int(match[2])) if match else (path, None)


class ModuleStack:
    """Follows the thread that calls `start`. A path begins at `root`, or the outermost module."""

    def __init__(
        self, on_exit: Callable[[Frame, Sequence[object], object], None], root: Module | None = None
    ) -> None:
        self.frames: list[Frame] = []
        self._on_exit = on_exit
        self._paths: dict[Module, str] = {}
        if root is not None:
            self._learn(root)

    @property
    def path(self) -> str:
        return self.frames[-1].path if self.frames else ""

    def start(self) -> None:
        self._thread = threading.get_ident()
        self._handles = [
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._exit, always_call=True),
        ]

    def stop(self) -> None:
        for handle in self._handles:
            handle.remove()
        self.frames.clear()

    def note(self, kind: str) -> None:
        for frame in self.frames:
            frame.seen.add(kind)

    def _learn(self, root: Module) -> None:
        for path, module in root.named_modules():
            self._paths[module] = path or type(root).__name__

    def _enter(self, module: Module, args: object) -> None:
        if threading.get_ident() != self._thread:
            return
        if not self.frames and module not in self._paths:
            self._learn(_owner(module))
        self.frames.append(Frame(module, self._paths.get(module, self.path)))

    def _exit(self, module: Module, args: Sequence[object], result: object) -> None:
        ours = threading.get_ident() == self._thread
        if ours and self.frames and self.frames[-1].module is module:
            try:
                self._on_exit(self.frames[-1], args, result)
            finally:
                self.frames.pop()


def _owner(module: Module) -> Module:
    """No hook sees a method such as `generate`, which calls the model's parts. The stack does."""
    for frame, _ in traceback.walk_stack(None):
        caller = frame.f_locals.get("self")
        if isinstance(caller, Module) and module in caller.modules():
            module = caller
    return module
