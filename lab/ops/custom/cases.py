"""Making a case of a user's op from its reference, its tensors and its constants."""

import inspect
import json
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from typing import Any

import numpy as np

from lab import frameworks, room
from lab.ops.custom.op import OP
from lab.ops.recipe import Recipe
from lab.verdicts.findings import Tensors
from npu_runner.core import loading
from npu_runner.core.signature import Arguments
from npu_runner.ops.custom import case as custom
from npu_runner.store import Json, check_name
from npu_runner.worker import Unavailable, one_line

# The float64 copies of a tensor that exist at once while the allowance is derived
_COPIES = 14


class Reference:
    """A user's NumPy function. Whatever goes wrong in it is a ValueError that names its line."""

    def __init__(self, function: Callable[..., object], label: str) -> None:
        self._function, self.label = function, label
        try:
            self._signature = inspect.signature(getattr(function, "forward", function))
        except (TypeError, ValueError):
            raise ValueError(f"{label} does not name its parameters; wrap it in a def") from None
        starred = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        self._named = [x for x in self._signature.parameters.values() if x.kind not in starred]
        self.parameters = [x.name for x in self._named]

    @classmethod
    def load(cls, text: str) -> "Reference":
        """From FILE.py:FUNCTION."""
        file, _, name = text.rpartition(":")
        path = Path(file).expanduser().absolute()
        if not path.is_file():
            raise ValueError(f"--op {text}: there is no file {file}")
        try:
            return cls(loading.from_file(path, name), f"{path.name}:{name}")
        except Unavailable as error:
            raise ValueError(str(error)) from error

    def __call__(self, /, **given: object) -> object:
        first = [given.pop(x.name, x.default) for x in self._named if x.kind is x.POSITIONAL_ONLY]
        try:
            return self._function(*first, **given)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[1:2]
            line = f", line {frames[0].lineno}," if frames else ""
            raise ValueError(f"{self.label}{line} failed: {one_line(error)}") from error

    def chosen(self, floats: Sequence[str], wrt: object) -> list[str]:
        """The tensors whose gradients are wanted: those in `wrt`, or else all the `floats`."""
        names = floats if wrt is None else np.atleast_1d(np.array(wrt)).tolist()
        if odd := [name for name in names if name not in floats]:
            raise ValueError(f"wrt names {odd[0]!r}, and the float tensors are {', '.join(floats)}")
        return [name for name in self.parameters if name in names]

    def differentiated(self, wrt: Sequence[str]) -> "Reference":
        """Also takes `dout`, and returns the gradients of `wrt`."""
        from lab.verdicts.gradients import with_gradients  # it loads JAX

        return self._as(with_gradients(self, ["out"], wrt), takes_dout=True)

    def in_pytorch(self, wrt: Sequence[str]) -> "Reference":
        """As `differentiated`, if `wrt` names any, for a function of PyTorch's tensors."""

        def function(**given: Any) -> object:
            cotangents = {"out": given.pop("dout")} if wrt else {}
            return frameworks.in_float64(
                lambda tensors: custom.named_results(self(**tensors)), given, wrt, cotangents
            )

        return self._as(function, takes_dout=bool(wrt))

    def _as(self, function: Any, takes_dout: bool) -> "Reference":
        listed = [x.replace(kind=x.KEYWORD_ONLY) for x in self._named]
        listed += [Parameter("dout", Parameter.KEYWORD_ONLY)] * takes_dout
        listed += [x for x in self._signature.parameters.values() if x.kind is x.VAR_KEYWORD]
        function.__signature__ = inspect.Signature(listed)
        return Reference(function, self.label)

    def by_name(self, arguments: Sequence[object], keywords: Arguments) -> Arguments:
        named = dict(zip(self.parameters, arguments, strict=False))
        if len(named) < len(arguments) or named.keys() & keywords.keys():
            raise ValueError(f"{self.label} takes ({', '.join(self.parameters)}), once each")
        return {**named, **keywords}

    def takes(self, name: str) -> bool:
        kinds = [item.kind for item in self._signature.parameters.values()]
        return name in self.parameters or (Parameter.VAR_KEYWORD in kinds and name.isidentifier())

    def missing(self, given: Collection[str]) -> list[str]:
        return [x.name for x in self._named if x.default is x.empty and x.name not in given]

    def ordered(self, given: Arguments) -> Arguments:
        """`given` in the order of the parameters; ValueError if it lacks one or has too many."""
        takes = f"{self.label} takes ({', '.join(self.parameters)})"
        if unknown := [name for name in given if not self.takes(name)]:
            raise ValueError(f"{takes}, and no {unknown[0]!r}")
        if missing := self.missing(given):
            raise ValueError(f"{takes}, and {missing[0]} was not given")
        return {name: given[name] for name in [*self.parameters, *given] if name in given}


def from_reference(
    name: str,
    reference: Reference,
    tensors: Tensors,
    constants: Mapping[str, object],
    source: Arguments | None = None,
    *,
    precision: str | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Recipe:
    """Runs the reference, and returns the case with its results and their allowance."""
    check_name(name)
    if both := tensors.keys() & constants.keys():
        raise ValueError(f"{min(both)} is given both as a tensor and as a constant; keep one")
    given = reference.ordered({**tensors, **{n: _as_json(n, x) for n, x in constants.items()}})
    nbytes, size = sum(x.nbytes for x in tensors.values()), sum(x.size for x in tensors.values())
    room.require_memory(name, nbytes, _COPIES * size)
    params, stored = custom.describe(reference, given, precision=precision, rtol=rtol, atol=atol)
    results = sum(stored[custom.EXPECTED + key].size for key in custom.outputs(params))
    made = {**(source or {}), "reference": reference.label}
    return Recipe(name, OP, params, dict(stored), made, 0, results)


def _as_json(name: str, value: object) -> Json:
    try:
        return json.loads(json.dumps(value, default=np.generic.item))
    except (TypeError, ValueError):
        raise ValueError(
            f"{name}={value!r} cannot be stored; a constant is a number, text, None or a tuple"
        ) from None
