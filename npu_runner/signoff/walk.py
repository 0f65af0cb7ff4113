"""Runs a PyTorch model, and reports its modules' values and its selections to an observer."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from npu_runner.capture import steps
from npu_runner.capture.modules import in_backward
from npu_runner.core.tensors import Arrays
from npu_runner.pytorch.convert import to_numpy, to_torch
from npu_runner.signoff.cases import Call, Place, flatten, mapped
from npu_runner.signoff.names import Names
from npu_runner.signoff.observer import Observer
from npu_runner.signoff.weights import FLOATS, Leaves

# A selection's arguments after the scores, with their defaults
_SORT = {"dim": -1, "descending": False}
_BEST = {"dim": None, "keepdim": False}
_SELECTIONS: dict[str, dict[str, Any]] = {
    "topk": {"k": None, "dim": -1, "largest": True, "sorted": True},
    **dict.fromkeys(("sort", "argsort"), _SORT),
    **dict.fromkeys(("argmax", "argmin", "max", "min"), _BEST),
}
_LONGEST_SORT = 4096


@dataclasses.dataclass
class Frame:
    module: nn.Module
    calls: list[Call]  # several for a fused module, and none if it has no counterpart
    is_muted: bool = False  # its inputs have no counterpart, so nothing inside it has
    # An argument, its replacement, and the version of that: the module may write to it in place.
    replaced: list[tuple[Tensor, Tensor, int]] = dataclasses.field(default_factory=list)


class Walk(TorchFunctionMode):
    def __init__(self, model: nn.Module, observer: Observer, names: Names | None = None) -> None:
        super().__init__()
        self.model, self.observer, self._names = model, observer, names or Names()
        self.frames: list[Frame] = []
        self.is_paused = False
        self._origins = WeakIdKeyDictionary()
        self._anchor: Tensor | None = None  # in a run with gradients, it gives every edge one
        self._handles: list[Tensor] = []

    @property
    def call(self) -> Call | None:
        """The innermost that is running."""
        return next((x.calls[0] for x in reversed(self.frames) if x.calls), None)

    def run(self, given: Sequence[dict[str, Any]], leaves: Leaves | None = None) -> Any:
        """`given` are each step's arguments. With `leaves`, the backward pass follows."""
        self._anchor = None if leaves is None else torch.zeros((), requires_grad=True)
        with (
            self._hooked(),
            torch.inference_mode(False),
            torch.set_grad_enabled(leaves is not None),
        ):
            with self:
                outputs = steps.run(self.model, given, self._forward)
            if leaves is not None:
                self.backward(outputs)
                for (path, name), leaf in leaves.items():
                    self.report_parameter(path, name, leaf)
        return outputs

    def backward(self, outputs: object) -> None:
        """From every edge, so that one which a port has cut off hides nothing before it."""
        torch.autograd.backward(self._handles, [torch.zeros(())] * len(self._handles))

    def report_parameter(self, path: str, name: str, leaf: Tensor) -> None:
        if len(paths := self._names.golden(path)) == 1:
            gradient = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()
            self.observer.parameter(paths[0], name, as_array(gradient))

    def entered(self, frame: Frame, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """A module that has a counterpart is about to run on these."""

    def follows(self, module: nn.Module, args: Sequence[object]) -> bool:
        return True

    def reports(self, key: str, tensor: Tensor, is_first_result: bool) -> bool:
        return True

    def has_gradient(self, call: Call, key: str, tensor: Tensor) -> bool:
        return self.observer.has_gradient(call, key)

    def mark(self, tensor: Tensor, call: Call, key: str, is_replaced: bool) -> None:
        if is_replaced and (place := self.observer.origins.get((call.order, key))):
            self._origins[tensor] = tensor._version, place

    def origin(self, tensor: Tensor) -> Place | None:
        version, place = self._origins.get(tensor, (None, None))
        return place if place and version == tensor._version else None

    def _forward(self, step: int, module: nn.Module, arguments: dict[str, Any]) -> Any:
        self.observer.step = step
        return module(**arguments)

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if hasattr(torch.compiler, "set_stance"):  # a compiled graph would skip the hooks
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            for path, module in self.model.named_modules():
                if "parametrizations" in path.split("."):  # these compute weights
                    continue
                if vars(module).get("gradient_checkpointing"):  # its second run would go unforced
                    undo.callback(setattr, module, "gradient_checkpointing", True)
                    module.gradient_checkpointing = False
                # A user's own hooks count as part of the module, so ours go around them.
                enter = self._quiet(functools.partial(self._enter, self._names.golden(path)))
                undo.enter_context(
                    module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                )
                undo.enter_context(module.register_forward_hook(self._quiet(self._leave)))
            yield

    def _quiet(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """The hook's own ops are not the model's, and a checkpoint's second run is no new call."""

        def call(*args: Any) -> Any:
            if self.is_paused or in_backward():
                return None
            with torch._C.DisableTorchFunction():
                return hook(*args)

        return call

    def _enter(
        self, paths: list[str], module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        words = " ".join(sorted(x for x in (*args, *kwargs.values()) if isinstance(x, str)))
        found = [self.observer.begin(x, words) for x in paths] if self.follows(module, args) else []
        is_muted = bool(self.frames) and self.frames[-1].is_muted
        calls = [call for call in found if call and all(found) and not is_muted]
        self.frames.append(frame := Frame(module, calls, is_muted))
        if not calls or module is self.model or not self.observer.sees_inputs:
            return None
        names = _argument_names(type(module).forward)
        named = {names[i] if i < len(names) else f"arg{i}": x for i, x in enumerate(args)} | kwargs
        # Each kind of attention wants its own kind of mask, and a dict may be shared state.
        shown = {k: x for k, x in named.items() if "mask" not in k and not isinstance(x, dict)}
        tensors = {k: x for name, tree in shown.items() for k, x in _tensors(tree, name).items()}
        tensors = {
            k: x for k, x in tensors.items() if x.dtype != torch.bool and self.reports(k, x, False)
        }
        origins = {key: place for key, x in tensors.items() if (place := self.origin(x))}
        arrays = {key: as_array(x) for key, x in tensors.items()}
        forced = self.observer.inputs(calls[0], arrays, origins)
        if forced is None:
            frame.calls, frame.is_muted = [], True
            return None
        new = self._replaced(calls[0], tensors, forced, with_gradients=len(calls) == 1)
        frame.replaced = [
            (tensors[k], x, x._version) for k, x in new.items() if x is not tensors[k]
        ]
        named |= {name: mapped(tree, new.get, name) for name, tree in shown.items()}
        values = list(named.values())
        args, kwargs = tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :]))
        self.entered(frame, args, kwargs)
        return args, kwargs

    def _leave(self, module: nn.Module, _: object, result: Any) -> Any:
        while self.frames[-1].module is not module:  # one raised, and its caller went on
            self.frames.pop()
        frame = self.frames[-1]
        tensors = _tensors(result, "out") if frame.calls else {}
        tensors = {k: x for i, (k, x) in enumerate(tensors.items()) if self.reports(k, x, i == 0)}
        if len(frame.calls) > 1:
            new = self._split(frame.calls, tensors)
        elif frame.calls:
            new = self._results(frame.calls[0], tensors)
        else:
            new = {}
        for original, replacement, version in frame.replaced:
            if replacement._version != version:
                written = next(
                    (new[k] for k, x in tensors.items() if x is replacement), replacement
                )
                original.copy_(written)
        self.frames.pop()
        return mapped(result, new.get) if new else None

    def _results(self, call: Call, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        forced = self.observer.outputs(call, {key: as_array(x) for key, x in tensors.items()})
        return self._replaced(call, tensors, forced)

    def _split(self, calls: list[Call], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """A fused module returns its parts one by one, or joined along the last axis."""
        if len(tensors) == len(calls):
            pairs = zip(calls, tensors.items())
            return {key: self._results(call, {"out": x})["out"] for call, (key, x) in pairs}
        key, joined = next(iter(tensors.items()), ("", torch.zeros(0)))
        widths = [self.observer.golden.value(x.order, x.outputs[0]).shape[-1] for x in calls]
        if joined.shape[-1:] != (sum(widths),):
            raise ValueError(
                f"names fuses {', '.join(x.path for x in calls)}, whose results are {sum(widths)} "
                f"wide together, but the port's has shape {tuple(joined.shape)}"
            )
        parts = zip(calls, joined.split(widths, -1))
        return {key: torch.cat([self._results(call, {"out": x})["out"] for call, x in parts], -1)}

    def _replaced(
        self, call: Call, tensors: dict[str, Tensor], forced: Arrays, with_gradients: bool = True
    ) -> dict[str, Tensor]:
        new = {}
        for key, x in tensors.items():
            value = like(x, forced[key]) if key in forced else None
            new[key] = x if value is None else value
            is_edge = (
                self._anchor is not None and with_gradients and self.has_gradient(call, key, x)
            )
            if is_edge or (value is not None and x.requires_grad):
                report = functools.partial(self._gradient, call, key) if is_edge else None
                with torch.enable_grad():
                    new[key], handle = _Edge.apply(x, self._anchor, [value], report)
                self._handles.append(handle)
                if value is None and (place := self.origin(x)):
                    self._origins[new[key]] = new[key]._version, place
            self.mark(new[key], call, key, value is not None)
        return new

    def _gradient(self, call: Call, key: str, got: Tensor) -> Tensor:
        forced = self.observer.gradient(call, key, as_array(got))
        return got if forced is None else like(got, forced)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if (name := getattr(func, "__name__", "")) in _SELECTIONS:
            return self._selected(name, args, kwargs or {}, result)
        return result

    def choose(self, scores: np.ndarray, chosen: np.ndarray, indices: Tensor) -> np.ndarray | None:
        return self.observer.choose(call, scores, chosen) if (call := self.call) else None

    def _selected(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        given = _SELECTIONS[name] | dict(zip(("input", *_SELECTIONS[name]), args)) | kwargs
        scores, dim = given.get("input"), given.get("axis", given["dim"])
        if not (isinstance(scores, Tensor) and scores.dtype in FLOATS and isinstance(dim, int)):
            return result
        indices = result if isinstance(result, Tensor) else result[1]
        if "out" in kwargs or not (scores.ndim and indices.numel()):
            return result
        if "sort" in name and scores.shape[dim] > _LONGEST_SORT:
            return result
        full = (indices if indices.ndim == scores.ndim else indices.unsqueeze(dim)).movedim(dim, -1)
        rows = scores.detach().movedim(dim, -1).reshape(-1, scores.shape[dim]).cpu()
        ranked = rows.masked_fill(rows == torch.finfo(rows.dtype).min, -torch.inf).float().numpy()
        is_largest = given.get("largest", given.get("descending", "max" in name))
        chosen = to_numpy(full).reshape(len(rows), -1)
        settled = self.choose(ranked if is_largest else -ranked, chosen, indices)
        if settled is None:
            return result
        full = like(full, settled.reshape(full.shape)).movedim(-1, dim)
        if isinstance(result, Tensor):
            return full.reshape(indices.shape)
        return type(result)([x.reshape(indices.shape) for x in (scores.gather(dim, full), full)])


class _Edge(torch.autograd.Function):
    """Gives `value` in place of x, and what `report` makes of its gradient in place of that."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor, value: list[Tensor | None], report: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.report, ctx.shape = report, x.shape
        return x.clone() if value[0] is None else value[0], torch.zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, None, None, None]:
        gradient = ctx.report(gradient) if ctx.report else gradient
        return gradient if gradient.shape == ctx.shape else None, None, None, None


def as_array(tensor: Tensor) -> np.ndarray:
    tensor = tensor.detach()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    is_fp8 = tensor.is_floating_point() and tensor.dtype not in FLOATS
    return to_numpy(tensor.float() if is_fp8 else tensor).reshape(tensor.shape)


def like(tensor: Tensor, array: np.ndarray) -> Tensor:
    """The array's values with the tensor's dtype, device and, if it fits, memory layout."""
    value = to_torch(array).reshape(array.shape)
    if tensor.is_complex():
        value = torch.view_as_complex(value)
    elif tensor.dtype in FLOATS[:2] and value.is_floating_point() and array.min() < -1e30:
        value = torch.where(value.isinf(), value, value.clamp(min=torch.finfo(tensor.dtype).min))
    fits = value.shape == tensor.shape
    return (torch.empty_like(tensor) if fits else tensor.new_empty(value.shape)).copy_(value)


def placed(given: Iterable[dict[str, Any]], model: nn.Module, dtype: torch.dtype) -> list[Any]:
    """Stored arguments as tensors on the model's first device. Floats get `dtype`."""
    first = next((x for x in (*model.parameters(), *model.buffers()) if not x.is_meta), None)

    def place(_: str, array: np.ndarray) -> Tensor:
        x = to_torch(array, "cpu" if first is None else first.device).reshape(array.shape).clone()
        return x.to(dtype) if x.is_floating_point() else x

    return [mapped(step, place) for step in given]


def unwrapped(model: object) -> nn.Module:
    """Without the wrappers of `torch.compile` and data parallelism, which change every path."""
    if not isinstance(model, nn.Module):
        raise ValueError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrapped(model.module)
    return unwrapped(model._modules["_orig_mod"]) if "_orig_mod" in model._modules else model


def _tensors(tree: object, key: str) -> dict[str, Tensor]:
    found = ((k, x) for k, x in flatten(tree, key).items() if isinstance(x, Tensor))
    plain = ((k, x) for k, x in found if x.layout == torch.strided and not x.is_nested)
    return {k: x for k, x in plain if x.numel() and not (x.is_meta or isinstance(x, nn.Parameter))}


@functools.cache
def _argument_names(forward: Callable[..., Any]) -> list[str]:
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        return [
            x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)
        ]
    return []
