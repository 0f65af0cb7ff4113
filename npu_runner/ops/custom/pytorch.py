"""Calling an ATen or torch_npu op with a case's arguments, which have its schema's names."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch
from torch._ops import OpOverload

from npu_runner.core.signature import Arguments
from npu_runner.core.tensors import Arrays
from npu_runner.ops.custom import ATEN_OP
from npu_runner.ops.custom import case as custom
from npu_runner.pytorch.calls import Prepared
from npu_runner.pytorch.convert import to_torch
from npu_runner.store import Case
from npu_runner.worker import Settings, Unsupported, require


def _argument_names(op: OpOverload) -> list[str]:
    """As in the schema, but with `input` for `self`, as torch's own functions have it."""
    names = [argument.name for argument in op._schema.arguments]
    return ["input" if name == "self" and "input" not in names else name for name in names]


def named(op: OpOverload, args: Sequence[object], kwargs: Arguments) -> Arguments:
    """A call's arguments by name. A list of tensors NAME becomes NAME_0, NAME_1 and so on."""
    found = {}
    for name, value in {**dict(zip(_argument_names(op), args)), **kwargs}.items():
        if isinstance(value, (list, tuple)) and any(isinstance(x, torch.Tensor) for x in value):
            if any(x is None for x in value):
                raise Unsupported(f"its {name} mix tensors and None")
            found.update({f"{name}_{place}": x for place, x in enumerate(value)})
        else:
            found[name] = value
    return found


def call(op: OpOverload, given: Arguments) -> object:
    """The inverse of `named`."""
    args, kwargs, given = [], {}, dict(given)
    for name, argument in zip(_argument_names(op), op._schema.arguments):
        if listed := [x for key, x in given.items() if re.fullmatch(rf"{name}_\d+", key)]:
            given[name] = listed
        if not argument.kwarg_only:
            args.append(given.get(name, argument.default_value))
        elif name in given:
            kwargs[argument.name] = given[name]
    return op(*args, **kwargs)


def prepare(case: Case, inputs: Arrays, device: torch.device, _: Settings) -> Prepared:
    """A recorded ATen call. The store names the op, so it must be a pure function of tensors."""
    params = case.params
    require(ATEN_OP in params, "a user's op has no PyTorch call; name one as FILE.py:FUNCTION")
    name = str(params[ATEN_OP])
    space, packet, overload = [*name.split("."), "", ""][:3]
    op = getattr(getattr(torch.ops.aten, packet, None), overload, None) if space == "aten" else None
    if not isinstance(op, OpOverload) or not _is_pure(op):
        raise Unsupported(f"{name} is no pure ATen op of this PyTorch; name it as MODULE:FUNCTION")
    tensors = {name: to_torch(x, device) for name, x in custom.inputs_only(inputs).items()}
    given, names = custom.arguments(params, tensors), list(custom.outputs(params))
    return Prepared(lambda: dict(custom.named_results(call(op, given), names)), name)


def _is_pure(op: OpOverload) -> bool:
    schema = op._schema
    sides = (schema.arguments, schema.returns)
    return not schema.is_mutable and all(
        any("Tensor" in str(x.type) for x in side) for side in sides
    )
