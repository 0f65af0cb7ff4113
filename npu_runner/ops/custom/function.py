"""Passing the arguments of a user's op to a function that may have other names for them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from inspect import Parameter

from npu_runner.core.signature import Arguments
from npu_runner.ops.custom import case as custom
from npu_runner.store import Case
from npu_runner.worker import Unsupported, one_line

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_STARRED = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def bind(
    function: Callable[..., object], label: str, case: Case
) -> tuple[Callable[[Arguments], Arguments], list[str]]:
    binding = Binding(function, label, case.params[custom.ARGUMENTS], case.tensors)
    names = list(custom.outputs(case.params))

    def call(tensors: Arguments) -> Arguments:
        results = custom.named_results(binding(custom.arguments(case.params, tensors)), names)
        if not results or not all(hasattr(x, "shape") for x in results.values()):
            raise ValueError(f"{label} must return arrays: ({', '.join(names)})")
        return dict(results)

    return call, binding.notes


class Binding:
    """Calls `function` with every one of `names`, which are in the reference's order.

    They go by name if the function has the tensors' names. Otherwise the tensors go by position,
    followed by the constants that it has no name for. Unsupported if they do not fit.
    """

    def __init__(
        self,
        function: Callable[..., object],
        label: str,
        names: Sequence[str],
        tensors: Collection[str],
    ) -> None:
        self._function, self._label = function, label
        self.notes: list[str] = []
        ordered = [name for name in names if name in tensors]
        # Each way is the names that go by position, and the function's keyword for each other one.
        self._ways: list[tuple[list[str], dict[str, str]]]
        if (signature := _signature(function)) is not None:
            self._ways = [self._fit(signature, ordered, [n for n in names if n not in tensors])]
        else:  # a built-in function shows what it takes only by refusing a call
            constants = {name: name for name in names if name not in tensors}
            self._ways = [(ordered, constants)] + [(list(names), {})] * bool(constants)

    def __call__(self, given: Arguments) -> object:
        refusals = []
        for way in self._ways:
            positional, keywords = way
            named = {keyword: given[name] for keyword, name in keywords.items()}
            try:
                result = self._function(*(given[name] for name in positional), **named)
            except (TypeError, RuntimeError) as error:
                if len(self._ways) == 1:
                    raise
                refusals.append(one_line(error))
            else:
                self._ways = [way]
                return result
        raise ValueError(
            f"{self._label} took its constants neither by position ({refusals[1]}) nor by name "
            f"({refusals[0]})"
        )

    def _fit(
        self, signature: inspect.Signature, tensors: list[str], constants: list[str]
    ) -> tuple[list[str], dict[str, str]]:
        parameters = signature.parameters
        kinds = {item.kind for item in parameters.values()}
        own = {name for name, item in parameters.items() if item.kind not in _STARRED}
        slots = [name for name, item in parameters.items() if item.kind in _POSITIONAL]
        takes_any_name = Parameter.VAR_KEYWORD in kinds
        taken = {name: name for name in constants if name in own or takes_any_name}
        if own >= set(tensors) or (takes_any_name and set(slots) <= {*tensors, *constants}):
            taken |= {name: name for name in tensors}
        taken |= {name: name for name in tensors if name in own and name not in slots}
        rest = [name for name in (*tensors, *constants) if name not in taken]
        renamed = dict(zip((slot for slot in slots if slot not in taken), rest))
        self.notes += [f"{x} was passed as {slot}" for slot, x in renamed.items() if x in constants]
        taken |= renamed
        extra = rest[len(renamed) :]
        if extra and Parameter.VAR_POSITIONAL not in kinds:
            raise Unsupported(
                f"{self._label} has no argument {', '.join(extra)}, which this case uses"
            )
        positional = []
        while slots and slots[0] in taken:
            positional.append(taken.pop(slots.pop(0)))
        try:
            signature.bind(*positional, *extra, **taken)
        except TypeError as error:
            given = ", ".join([*tensors, *constants])
            raise Unsupported(f"{self._label} cannot take ({given}): {error}") from None
        return positional + extra, taken


def _signature(function: Callable[..., object]) -> inspect.Signature | None:
    """None if it hides its parameters, as PyTorch's and torch_npu's operators do."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    kinds = tuple(item.kind for item in signature.parameters.values())
    return None if kinds == _STARRED else signature
