"""Taps around every call of a Flax module, linen's or nnx's, by the module's path."""

import contextlib
import functools
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

# Given a module's path, the module, its call and that call's arguments, returns the call's result.
type Around = Callable[[str, object, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


@contextlib.contextmanager
def tapped(around: Around) -> Iterator[None]:
    """Only a Flax that the port has loaded is touched."""
    with contextlib.ExitStack() as stack:
        if linen := sys.modules.get("flax.linen"):
            stack.enter_context(linen.intercept_methods(functools.partial(_linen, around)))
        if nnx := sys.modules.get("flax.nnx"):
            calls = _NnxCalls(nnx, around)
            for kind in set(_subclasses(nnx.Module)):
                if original := vars(kind).get("__call__"):
                    kind.__call__ = calls.wrap(original)
                    stack.callback(setattr, kind, "__call__", original)
        yield


def _linen(around: Around, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    if context.method_name != "__call__" or module.scope is None:
        return method(*args, **kwargs)
    return around(
        re.sub(r"_(\d+)(?=\.|$)", r".\1", _joined(module.path)), module, method, args, kwargs
    )


class _NnxCalls:
    """An nnx module does not know its path, so it is looked up in the modules that called it."""

    def __init__(self, nnx: Any, around: Around) -> None:
        self._nnx, self._around = nnx, around
        self._running: list[tuple[Any, str | None]] = []

    def wrap(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            if self._running and self._running[-1][0] is module:  # as from `super()`
                return original(module, *args, **kwargs)
            self._running.append((module, path := self._path(module)))
            try:
                method = functools.partial(original, module)
                return self._around(path or "", module, method, args, kwargs)
            finally:
                self._running.pop()

        return call

    def _path(self, module: Any) -> str | None:
        for holder, above in self._running[::-1] or [(self._owner(module), "")]:
            inside = list(self._nnx.iter_modules(holder))
            paths = {_joined(path) for path, x in inside if x is module}
            if not paths:  # a transform has made it anew, so only its class tells which it is
                alike = (path for path, x in inside if path and type(x) is type(module))
                paths = {_joined(["{}" if isinstance(x, int) else x for x in p]) for p in alike}
            if paths:
                is_known = len(paths) == 1 and above is not None
                return f"{above}.{paths.pop()}".strip(".") if is_known else None
        return None

    def _owner(self, module: Any) -> Any:
        """The model may have been entered by another method, such as `decode`."""
        owner = module
        for frame, _ in traceback.walk_stack(None):
            if isinstance(caller := frame.f_locals.get("self"), self._nnx.Module):
                inside = {type(x) for _, x in self._nnx.iter_modules(caller)}
                owner = caller if type(owner) in inside else owner
        return owner


def _joined(path: Sequence[object]) -> str:
    return ".".join(map(str, path))


def _subclasses(kind: Any) -> Iterator[Any]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
