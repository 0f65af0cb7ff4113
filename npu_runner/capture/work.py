"""Counts the FLOPs of each module's own ops, and finds those that a port easily gets wrong.

These are convolutions, scans, selections, and matmuls other than a plain linear layer. They are
told by the ops that ran, never by a module's name.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import inspect
import math
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from npu_runner.capture.calls import Values, tensors_in
from npu_runner.capture.dataflow import CASTS, RESHAPES, op_name
from npu_runner.capture.modules import Frame, ModuleStack, layer_of
from npu_runner.core.coverage import Module

MATMUL = "matmul"
HELPERS = re.compile(r"metadata|workspace|_grad|backward")  # of an op, in a function's name
_KINDS = {
    "convolution": re.compile(r"conv(\dd|olution|_t)"),
    "scan": re.compile(r"cum(sum|prod|max|min)|(^|_)scan|^(lstm|gru|rnn_)|solve|delta_rule"),
    "selection": re.compile(r"top_?k|(^|_|arg|^m)sort$|arg(max|min)|kthvalue"),
    MATMUL: re.compile(
        r"(^|_|b|add)mm($|_)|matmul|gemm|einsum|linear$|dot$|^((add)?mv|inner|cdist)$|att(entio)?n"
    ),
}
_MOVES = {*CASTS, *RESHAPES, "get", "getitem", "setitem", "transpose", "permute", "t", "cat", "pad"}
_MOVES |= {"expand", "expand_as", "split", "chunk", "unbind", "stack", "repeat", "copy", "narrow"}
_MOVES |= {"repeat_interleave", "embedding", "gather", "index_select", "dropout", "movedim"}
_FILLS = re.compile(r"(new_)?(empty|zeros|ones|full|rand|arange|tensor)")
_LOOP_TURNS = 3  # of a Python loop that carries a tensor, from which on it counts as a scan


@dataclass(eq=False)
class Work:
    """One call of a torch function."""

    name: str
    kind: str = ""
    flops: int = 0
    case: str | None = None  # the one that holds it
    listed: bool = False  # as a skipped call


@dataclass(eq=False)
class _Call:
    """One call of a module."""

    work: list[Work] = field(default_factory=list)
    child: str = ""  # the submodule that last returned
    turns: collections.Counter[object] = field(default_factory=collections.Counter)  # by line


class _Origin(NamedTuple):
    """Where a tensor came from."""

    weight_rank: int = 0  # of the weights that alone made it; 0 for an activation
    call: _Call | None = None
    lines: frozenset[object] = frozenset()  # those of `call` that it has passed through
    maker: Work | None = None


class Census:
    """`tally` holds each module that has returned, as of the last `settle`."""

    def __init__(self, modules: ModuleStack) -> None:
        self.tally: dict[str, Module] = {}
        self._modules, self._origins = modules, WeakIdKeyDictionary()
        self._calls: dict[int, _Call] = collections.defaultdict(_Call)  # by depth; 0 is outside
        self._ended: list[tuple[Module, _Call]] = []
        self._used = WeakIdKeyDictionary()  # parameters and modules
        self._models: dict[str, nn.Module] = {}
        self._is_plain: dict[type, bool] = {}  # of each class that ran: no op of any kind

    @property
    def running(self) -> list[Work]:
        """The ops of the module that is running, so far."""
        return self._calls[len(self._modules.frames)].work

    def see(self, work: Work, args: Sequence[object], kwargs: Values, result: object) -> None:
        call, name = self._calls[len(self._modules.frames)], op_name(work.name)
        given = list(tensors_in([*args, *kwargs.values()]))
        made = given[:1] if name == "setitem" else list(tensors_in([result]))
        origins = [self._origin(x) for x in (given[:1] if name in CASTS else given)]
        if name == "data_ptr" and "empty" in getattr(origins[0].maker, "name", ""):
            work.name, work.kind = "Triton's, or another that PyTorch does not see", "kernel"
        elif made and not HELPERS.search(name):
            work.kind = next((kind for kind, x in _KINDS.items() if x.search(name)), "")
            self._measure(work, args, given, made[0])
        for tensor, origin in zip(given, origins):
            maker = origin.maker  # a maximum is a selection once its indices are used
            if made and maker and maker.name in ("max", "min") and not tensor.is_floating_point():
                maker.kind = "selection" if maker.flops else ""
            if made and isinstance(tensor, nn.Parameter):
                self._used[tensor] = None
        lines = frozenset().union(*(x.lines for x in origins if x.call is call))
        if work.flops and self._modules.frames:
            line = _line(), call.child
            call.turns[line] += line in lines
            if call.turns[line] == _LOOP_TURNS - 1 and line in lines:
                call.work.append(Work("a loop", "scan"))
            lines |= {line}
        ranks = [x.weight_rank for x in origins]
        rank = max(ranks) if ranks and all(ranks) else 0
        for tensor in made:
            self._origins[tensor] = _Origin(rank, call, lines, work)
        if work.kind or work.flops:
            call.work.append(work)

    def leave(self, frame: Frame) -> None:
        frames = self._modules.frames
        call = self._calls.pop(len(frames), None) or _Call()
        parent = frames[-2].path if frames[1:] else None
        if parent == frame.path:  # it is not registered, so its ops are its caller's
            self._calls[len(frames) - 1].work += call.work
            return
        entry = self.tally.get(frame.path) or _entry(frame.path, frame.module, parent)
        self.tally[frame.path] = entry
        self._ended.append((entry, call))
        self._calls[len(frames) - 1].child = frame.path
        was_plain = self._is_plain.get(type(frame.module), True)
        self._is_plain[type(frame.module)] = was_plain and not any(x.kind for x in call.work)
        with contextlib.suppress(Exception):  # as for a module with no hash
            self._used[frame.module] = None
        if len(frames) == 1:
            root = self._modules.root or frame.module
            self._models[type(root).__name__] = root

    def settle(self, spare_covered: bool = False) -> Iterator[Module]:
        """Adds up the calls that have ended, once their cases are stored.

        Yields the module of each that has an unchecked op of some kind. `spare_covered` leaves out
        those of which an earlier call was stored.
        """
        if outside := self._calls.pop(0, _Call()).work:
            entry = self.tally.setdefault("", Module("", "outside any module"))
            self._ended.append((entry, _Call(outside)))
        ended, self._ended = self._ended, []
        for entry, call in ended:
            is_spared = not entry.path or (spare_covered and entry.cases)
            for work in call.work:
                entry.flops += work.flops
                if work.case:
                    entry.cases[work.case] = entry.cases.get(work.case, 0) + work.flops
            left = {x.name: x.kind for x in call.work if x.kind and not (x.case or x.listed)}
            if left and not is_spared:
                entry.unchecked.update(left)
                entry.unchecked_calls += 1
                yield entry

    def idle(self) -> Iterator[Module]:
        """The largest parts with parameters in which nothing ran, as a vision tower on a text."""
        for name, model in self._models.items():
            waiting = [(path, x, name) for path, x in model.named_children()]
            for path, module, parent in waiting:
                parameters = list(module.parameters())
                if any(x in self._used for x in (*module.modules(), *parameters)):
                    above = path if path in self.tally else parent
                    waiting += [(f"{path}.{n}", x, above) for n, x in module.named_children()]
                elif parameters:
                    entry = _entry(path, module, parent)
                    entry.idle_parameters = sum(x.numel() for x in parameters)
                    for kind in dict.fromkeys(type(x) for x in module.modules()):
                        if not self._is_plain.get(kind):
                            entry.unchecked |= _named_ops(kind, kind.forward, set())
                    entry.unchecked_calls = int(bool(entry.unchecked))
                    yield entry

    def forget(self, tensor: Tensor) -> None:
        self._origins.pop(tensor, None)
        self._used.pop(tensor, None)

    def _origin(self, tensor: Tensor) -> _Origin:
        frames = self._modules.frames
        buffers = frames[-1].module._buffers.values() if frames else ()
        if isinstance(tensor, nn.Parameter) or any(tensor is x for x in buffers):
            return _Origin(max(tensor.ndim, 1))
        return self._origins.get(tensor) or _Origin()

    def _measure(
        self, work: Work, args: Sequence[object], given: Sequence[Tensor], out: Tensor
    ) -> None:
        name = op_name(work.name)
        if work.kind == MATMUL and len(given) > 1:
            a, b = given[1:3] if re.match("b?add", name) else given[:2]
            if name == "scaled_dot_product_attention":
                work.flops = 2 * (a.numel() + out.numel()) * b.size(-2)
                return
            terms = _terms(name, args, given, out) or a.size(-1)
            work.flops, frames = 2 * out.numel() * terms, self._modules.frames
            is_linear = any(x.ndim == 2 == self._origin(x).weight_rank for x in (a, b))
            if terms == 1 or is_linear or (frames and type(frames[-1].module) is nn.Linear):
                work.kind = ""  # with one term it is an outer product, as of rotary angles
        elif work.kind == "convolution" and len(given) > 1:
            sliding = given[0] if "transpose" in name else out
            work.flops = 2 * sliding.numel() * math.prod(given[1].shape[1:])
        elif not any(map(_is_real, [out] if work.kind == "scan" else given)):
            work.kind = ""  # positions, masks and counts
        elif name not in _MOVES and not _FILLS.match(name):
            work.flops = max(out.numel(), given[0].numel() * (work.kind != "" or out.ndim == 0))


def _named_ops(owner: type, function: object, seen: set[object]) -> dict[str, str]:
    """Of code that never ran: the ops of some kind that it names, or that its callees do."""
    function = inspect.unwrap(function) if inspect.isfunction(function) else None
    if not inspect.isfunction(function) or function in seen:
        return {}
    seen.add(function)
    found, codes = {}, [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        if any(x.argrepr == "@" or "MATRIX" in x.opname for x in dis.get_instructions(code)):
            found["@"] = MATMUL
        for name in code.co_names:
            if name != "linear" and any(hasattr(x, name) for x in (torch, nn.functional, Tensor)):
                found.update((name, kind) for kind, x in _KINDS.items() if x.search(name))
            for callee in (function.__globals__.get(name), getattr(owner, name, None)):
                found |= _named_ops(owner, callee, seen)
    return found


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _entry(path: str, module: nn.Module, parent: str | None) -> Module:
    stack, number = layer_of(path)
    layer = None if number is None else f"{stack}.{number}".lstrip(".")
    return Module(path, type(module).__name__, parent, layer)


def _terms(name: str, args: Sequence[object], given: Sequence[Tensor], out: Tensor) -> int | None:
    """How many products each element of the result sums, unless that is the first's last axis."""
    if name == "tensordot":
        return math.isqrt(given[0].numel() * given[1].numel() // max(out.numel(), 1))
    if name != "einsum" or not isinstance(args[0], str):
        return None
    inputs, arrow, kept = args[0].replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for axes, tensor in zip(inputs.split(","), given):
        first, _, last = axes.partition("...")
        sizes.update([*zip(first, tensor.shape), *zip(last[::-1], tensor.shape[::-1])])
    return math.prod(
        n for x, n in sizes.items() if (x not in kept if arrow else inputs.count(x) > 1)
    )


def _line() -> object:
    """Where in its module's `forward` the op was called, through whichever functions."""
    frame, places = sys._getframe(), []
    while frame.f_back and frame.f_code is not nn.Module._call_impl.__code__:
        places.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return hash(tuple(places))
