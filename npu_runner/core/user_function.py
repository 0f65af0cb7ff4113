"""Calling a user's own function as a backend, whatever its framework."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from npu_runner.core import custom, loading
from npu_runner.core.binding import Binding
from npu_runner.core.sources import source_hash
from npu_runner.ops import OPS
from npu_runner.ops.custom import CUSTOM_OP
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
        """A function from the case's tensors to results under the store's names, and notes."""
        if case.op == CUSTOM_OP:
            binding = Binding(
                self._function, self.name, case.params[custom.ARGUMENTS], case.tensors
            )
            return functools.partial(self._call_custom, case, binding), binding.notes
        op, takes = OPS[case.op], {*case.params, *case.tensors}
        with contextlib.suppress(ValueError):  # a built-in function has no signature
            parameters = inspect.signature(self._function).parameters
            if not any(item.kind is item.VAR_KEYWORD for item in parameters.values()):
                takes = {*parameters, *op.positional}
        cotangents = set(op.names("cotangent"))
        # A function that knows only one layout has no argument for it.
        layouts = set(op.names("layout")) - set(op.tensors)
        check_takes(case, {case.op: takes | cotangents | layouts}, self.name)
        notes = []
        if "layout" in case.params.keys() - takes:
            notes = [f"it has no layout argument, and was given {case.params['layout']} tensors"]
        return functools.partial(self._call, case, takes - cotangents), notes

    def _call_custom(
        self, case: Case, binding: Binding, tensors: Mapping[str, Array]
    ) -> dict[str, Array]:
        names = list(custom.outputs(case.params))
        results = custom.named_results(binding(custom.arguments(case.params, tensors)), names)
        if not results or not all(hasattr(x, "shape") for x in results.values()):
            raise ValueError(f"{self.name} must return arrays: ({', '.join(names)})")
        return dict(results)

    def _call(self, case: Case, takes: set[str], tensors: Mapping[str, Array]) -> dict[str, Array]:
        op = OPS[case.op]
        given = {k: x for k, x in op.keywords({**case.params, **tensors}).items() if k in takes}
        positional = [given.pop(name, None) for name in op.positional]
        results, names = self._function(*positional, **given), list(op.results)
        if isinstance(results, (tuple, list)):
            results = dict(zip(names, results))
        elif not isinstance(results, Mapping):
            results = {names[0]: results}
        results = {name: value for name, value in results.items() if value is not None}
        if names[0] not in results or not all(hasattr(x, "shape") for x in results.values()):
            raise ValueError(f"{self.name} must return arrays: ({', '.join(names)})")
        return dict(results)
