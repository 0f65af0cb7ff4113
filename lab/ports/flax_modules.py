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
_IN_PYTORCH = dict.fromkeys(("kernel", "scale", "embedding"), "weight")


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


@contextlib.contextmanager
def with_parameters(
    module: Any, method: Any, tap: Callable[[str, Any, bool], Any]
) -> Iterator[Callable[..., Any]]:
    """The module's call on `tap(PyTorch's name, value, is_transposed)` of its own parameters.

    Only those whose layout is known: vectors, embeddings, and the kernels of linear layers.
    """

    def tapped(values: dict[str, Any]) -> dict[str, Any]:
        is_conv = hasattr(module, "kernel_size")
        return {
            name: tap(_IN_PYTORCH.get(name, name), x, name == "kernel")
            for name, x in values.items()
            if hasattr(x, "ndim")
            and (x.ndim == 1 or name in ("bias", "embedding") or (name == "kernel" and not is_conv))
        }

    if isinstance(method, functools.partial) and not hasattr(module, "scope"):  # nnx
        kind, twin = sys.modules["flax.nnx"].Param, object.__new__(type(module))
        new = tapped({k: x.get_value() for k, x in vars(module).items() if isinstance(x, kind)})
        vars(twin).update(vars(module), **{name: kind(x) for name, x in new.items()})
        yield functools.partial(method.func, twin) if new else method
        return
    new, param = tapped(dict(module.variables.get("params", {}))), module.scope.param
    with contextlib.ExitStack() as undo:
        own = {"param": lambda name, *a, **k: new.get(name, param(name, *a, **k))}
        undo.enter_context(_set(module.scope, own))
        undo.enter_context(_set(module, {k: x for k, x in new.items() if k in vars(module)}))
        yield method


@contextlib.contextmanager
def _set(holder: object, values: dict[str, Any]) -> Iterator[None]:
    before = {name: getattr(holder, name) for name in values}
    vars(holder).update(values)
    try:
        yield
    finally:
        vars(holder).update(before)


def _linen(around: Around, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    module = context.module
    if context.method_name != "__call__" or module.scope is None:
        return method(*args, **kwargs)
    path = re.sub(r"_(\d+)(?=\.|$)", r".\1", _joined(module.path))
    return around(path, module, method, args, kwargs)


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
