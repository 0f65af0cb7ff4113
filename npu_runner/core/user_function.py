"""Calling a user's own function as a backend, whatever its framework."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from npu_runner import ops
from npu_runner.core import loading
from npu_runner.core.sources import source_hash
from npu_runner.store import Case
from npu_runner.worker import Settings, check_takes

Array = TypeVar("Array")  # of the function's framework


class UserFunction:
    """The option `function` of the option `file` or `module`. `origin` is where a copy is from."""

    def __init__(self, settings: Settings, framework: str) -> None:
        options, name = settings.options, settings.options["function"]
        self.versions: dict[str, str] = {}
        if "module" in options:
            self.name = f"{options['module']}:{name}"
            self._function = loading.from_module(options["module"], name)
            package = options["module"].partition(".")[0]
            if version := getattr(sys.modules[package], "__version__", None):
                self.versions[package] = str(version)
            return
        path = Path(options["file"])
        self.name = f"{path.name}:{name}"
        self.versions = {"file": str(path), "source": source_hash(path)}
        if "origin" in options:
            self.versions["origin"] = options["origin"]
        sys.dont_write_bytecode = True  # a cached .pyc misses an edit made within the same second
        self._function = loading.from_file(path, name, framework)

    def bind(
        self, case: Case
    ) -> tuple[Callable[[Mapping[str, Array]], dict[str, Array]], list[str]]:
        return bind(self._function, self.name, case)


def bind(
    function: Callable[..., object], label: str, case: Case
) -> tuple[Callable[[Mapping[str, Array]], dict[str, Array]], list[str]]:
    """A function from the case's tensors to results under the store's names, and notes."""
    if own := ops.part(case.op, "function"):
        return own.bind(function, label, case)
    op, takes = ops.OPS[case.op], {*case.params, *case.tensors}
    with contextlib.suppress(ValueError):  # a built-in function has no signature
        parameters = inspect.signature(function).parameters
        if not any(item.kind is item.VAR_KEYWORD for item in parameters.values()):
            takes = {*parameters, *op.positional}
    cotangents, names = set(op.names("cotangent")), list(op.results)
    # A function that knows only one layout has no argument for it.
    layouts = set(op.names("layout")) - set(op.tensors)
    check_takes(case, {case.op: takes | cotangents | layouts}, label)
    notes, passed = [], takes - cotangents
    if "layout" in case.params.keys() - takes:
        notes = [f"it has no layout argument, and was given {case.params['layout']} tensors"]

    def call(tensors: Mapping[str, Array]) -> dict[str, Array]:
        given = {k: x for k, x in op.keywords({**case.params, **tensors}).items() if k in passed}
        positional = [given.pop(name, None) for name in op.positional]
        results: Any = function(*positional, **given)
        if isinstance(results, (tuple, list)):
            results = dict(zip(names, results))
        named = results if isinstance(results, Mapping) else {names[0]: results}
        found = {name: value for name, value in named.items() if value is not None}
        if names[0] not in found or not all(hasattr(x, "shape") for x in found.values()):
            raise ValueError(f"{label} must return arrays: ({', '.join(names)})")
        return found

    return call, notes
