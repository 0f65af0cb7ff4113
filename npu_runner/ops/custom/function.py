"""A user's function as a backend of a custom case, whose arguments it may name otherwise."""

from __future__ import annotations

from collections.abc import Callable

from npu_runner.core import custom
from npu_runner.core.binding import Binding
from npu_runner.core.signature import Arguments
from npu_runner.store import Case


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
