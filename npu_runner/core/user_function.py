"""Calling a user's own function as a backend, whatever its framework."""

from __future__ import annotations

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from npu_runner.store import ROUTER_DEFAULTS, Case
from npu_runner.worker import Settings, Unavailable, Unsupported, one_line

POSITIONAL = {"attention": ("q", "k", "v"), "router": ("logits", "bias", "k")}
RESULTS = {"attention": ("out", "lse"), "router": ("routed_weights", "indices", "shared_weights")}
# A result -> the stored tensor that is its cotangent.
COTANGENTS = {"out": "dout", "lse": "dlse", "routed_weights": "dout", "shared_weights": "dshared"}
DIFFERENTIABLE = ("q", "k", "v", "sinks", "logits")
_HINTS = ("return_lse", "deterministic", "max_seqlen_q", "max_seqlen_kv")
_LAYOUTS = ("layout", "layout_kv", "layout_out")
_DEFAULTS = {"causal": False, **ROUTER_DEFAULTS}


def source_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


class UserFunction:
    """The function that the options `file` and `function` name."""

    def __init__(self, settings: Settings) -> None:
        path, name = Path(settings.options["file"]), settings.options["function"]
        self.name = f"{path.name}:{name}"
        self.versions = {"file": str(path), "source": source_hash(path)}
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
        self._function: Any = getattr(module, name, None)
        if not callable(self._function):
            raise Unavailable(f"{path.name} has no function {name!r}")

    def left_out(self, case: Case) -> tuple[set[str], list[str]]:
        """The case's arguments that the function lacks and can do without, and notes on them."""
        try:
            parameters = inspect.signature(self._function).parameters
        except ValueError:
            return set(), []
        if any(item.kind is item.VAR_KEYWORD for item in parameters.values()):
            return set(), []
        lacking = {*case.params, *case.tensors} - {*parameters, *POSITIONAL[case.op]}
        lacking -= set(COTANGENTS.values())
        needed = [
            name
            for name in sorted(lacking - {*_HINTS, *_LAYOUTS})
            if name in case.tensors or case.params[name] not in (None, _DEFAULTS.get(name))
        ]
        if needed:
            raise Unsupported(
                f"{self.name} has no argument {', '.join(needed)}, which this case uses"
            )
        notes = []
        if "layout" in lacking:
            notes.append(
                f"it has no layout argument, and was given {case.params['layout']} tensors"
            )
        return lacking, notes

    def call(self, case: Case, tensors: Mapping[str, Any], left_out: set[str]) -> dict[str, Any]:
        """The function's results under the store's names."""
        unwanted = {*left_out, *COTANGENTS.values()}
        given = {k: x for k, x in {**case.params, **tensors}.items() if k not in unwanted}
        if given.get("window") is not None:
            given["window"] = tuple(given["window"])
        positional = [given.pop(name, None) for name in POSITIONAL[case.op]]
        results, names = self._function(*positional, **given), RESULTS[case.op]
        if isinstance(results, (tuple, list)):
            results = dict(zip(names, results))
        elif not isinstance(results, Mapping):
            results = {names[0]: results}
        results = {name: value for name, value in results.items() if value is not None}
        if names[0] not in results or not all(hasattr(x, "shape") for x in results.values()):
            raise ValueError(f"{self.name} must return arrays: ({', '.join(names)})")
        return dict(results)
