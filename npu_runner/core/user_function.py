"""Calling a user's own function as a backend, whatever its framework."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from npu_runner.core.options import OPS
from npu_runner.core.sources import source_hash
from npu_runner.store import Case
from npu_runner.worker import Settings, Unavailable, check_takes, one_line

Array = TypeVar("Array")  # of the function's framework


class UserFunction:
    """The function that the options `file` and `function` name."""

    def __init__(self, settings: Settings) -> None:
        path, name = Path(settings.options["file"]), settings.options["function"]
        self.name = f"{path.name}:{name}"
        self.versions = {"file": str(path), "source": source_hash(path)}
        sys.dont_write_bytecode = True  # for the files that it imports; see below
        sys.path.append(str(path.parent))
        module_name = "oplab_user_file" if path.stem in sys.modules else path.stem
        spec = importlib.util.spec_from_file_location(module_name, path)
        assert spec is not None
        module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
        try:
            # From the source: a cached .pyc misses an edit made within the same second.
            exec(compile(path.read_bytes(), str(path), "exec"), module.__dict__)
        except Exception as error:
            raise Unavailable(f"{path.name} could not be imported: {one_line(error)}") from error
        if not callable(getattr(module, name, None)):
            raise Unavailable(f"{path.name} has no function {name!r}")
        self._function = getattr(module, name)

    def bind(
        self, case: Case
    ) -> tuple[Callable[[Mapping[str, Array]], dict[str, Array]], list[str]]:
        """A function from the case's tensors to results under the store's names, and notes."""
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
