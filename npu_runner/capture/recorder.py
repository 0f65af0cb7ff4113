"""Catches the calls, however the model imported them, and stores each with its output.

What is recognised is up to the `recording` module of each op's folder; see `Rule`.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import os
import re
import sys
import types
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from npu_runner import ops as known_ops
from npu_runner.ascend import device
from npu_runner.capture.calls import (
    Argument,
    Call,
    Recorded,
    Values,
    storage_of,
    tensors_in,
    written_by,
)
from npu_runner.capture.dataflow import PRODUCTS, Dataflow, Step, op_name
from npu_runner.capture.modules import Frame, ModuleStack, in_backward, layer_of
from npu_runner.capture.work import HELPERS, Census, Work
from npu_runner.core import coverage, room, skipped
from npu_runner.core.tensors import dtype_name
from npu_runner.pytorch.convert import to_numpy
from npu_runner.store import UNORDERED, Json, Run, Store, StoreError, check_name
from npu_runner.worker import one_line, require

Function = Callable[..., object]


class Site(NamedTuple):
    """Where and when a call was made."""

    kind: str  # a `Rule`'s, or a name that the user gave
    call: str
    module: str
    order: int
    work: Sequence[Work]  # the ops that its case holds


class Follower:
    """Watches a recording for what is not one call of a function. Each hook is optional."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def start(self, undo: contextlib.ExitStack) -> None:
        """The recording begins. `undo` is closed when it ends."""

    def claims(self, name: str, function: Function) -> bool:
        """Whether its `wrap` takes this function, in place of any rule."""
        return False

    def wrap(self, name: str, function: Function) -> Function:
        """What is to be called in the function's place."""
        return function

    def see(self, step: Step, value: Tensor, factors: Sequence[Step | None]) -> None:
        """`step` gave `value`. If it is a product, `factors` made its operands."""

    def leave(self, frame: Frame, args: Sequence[object], result: object) -> None:
        """A module has returned."""

    def revise(self, call: Recorded) -> Recorded:
        """A call that has been read, in the form in which it is to be stored."""
        return call

    def flush(self) -> None:
        """The model has moved on, so whatever was being followed has ended."""


class Rule(NamedTuple):
    """A `recording` module gives any of these, under the field's name in capitals."""

    kind: str  # the first op of its folder
    readers: Mapping[str, Callable[[Call], Recorded]] = {}  # by the name of a function or an op
    unread: str = "(?!)"  # matches other functions that compute it, which are listed as skipped
    follower: type[Follower] = Follower
    is_layer: bool = False  # a capture counts these calls as layers, and names them by that alone
    holds_weights: bool = False  # its cases together may be as large as the model
    tidy: Callable[[Recorded], Recorded] = lambda call: call  # as a capture stores it


def _rules() -> dict[str, Rule]:
    kinds: dict[types.ModuleType, str] = {}
    for op in known_ops.OPS:
        if module := known_ops.part(op, "recording"):
            kinds.setdefault(module, op)
    return {
        kind: Rule(
            kind, **{f: getattr(m, f.upper()) for f in Rule._fields if hasattr(m, f.upper())}
        )
        for m, kind in kinds.items()
    }


class Recorder(TorchFunctionMode):
    """`cases` names what was stored. `skipped` holds (op, reason) for each call that was not."""

    copies_weights = True  # if not, a reader may store a sketch of them, with `sketched_rows`
    revises = True  # a call may be stored in another form, whose output no module holds

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        prefix: str,
        limit: int | None,
        ops: str | Iterable[str] = (),
        model: Module | None = None,
        max_weights_gib: float = room.MAX_WEIGHTS_GIB,
    ) -> None:
        super().__init__()
        if limit is not None and not (isinstance(limit, int) and limit >= 0):
            raise ValueError(f"limit={limit!r} must be an int, 0 or more, or None for every call")
        if not (isinstance(max_weights_gib, (int, float)) and max_weights_gib >= 0):
            raise ValueError(f"max_weights_gib={max_weights_gib!r} must be a number, 0 or more")
        self._max_weights_gib, self._weights_gib = max_weights_gib, 0.0
        self.store = store if isinstance(store, Store) else Store(store)
        self.cases: list[str] = []
        self.skipped: list[tuple[str, str]] = []
        self.rules, self.flow = _rules(), Dataflow()
        self.modules = ModuleStack(self._leave_module, self._run_elsewhere, model)
        self.census, self.work = Census(self.modules), Work("")  # the call that is being made
        self._work_of: weakref.WeakKeyDictionary[Step, Work] = weakref.WeakKeyDictionary()
        self._unseen: set[int] = set()  # modules of other threads that have been listed
        self.named = [*filter(str.strip, ops.split(","))] if isinstance(ops, str) else [*ops]
        self.awaited: set[str] = set()  # kinds that give a warning if the model never calls them
        self._prefix, self._limit, self._numbers = check_name(prefix), limit, itertools.count()
        self.recording = f"{prefix}-{uuid.uuid4().hex[:8]}"
        self._skips: collections.Counter[tuple[str, str, str]] = collections.Counter()
        self._seen: set[str] = set()
        self._orders, self._busy = itertools.count(), False
        self._followers = [rule.follower(self) for rule in self.rules.values()]

    def __enter__(self) -> Recorder:
        try:
            self.store.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(
                f"cannot make the store {self.store.root}: {error.strerror}"
            ) from error
        self._undo = contextlib.ExitStack()
        if hasattr(torch.compiler, "set_stance"):  # a compiled graph would hide its calls
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))
        if swap := getattr(torch.utils, "swap_tensors", None):
            self._undo.callback(setattr, torch.utils, "swap_tensors", swap)
            vars(torch.utils)["swap_tensors"] = functools.partial(self._swap, swap)
        self.modules.start()
        for follower in self._followers:
            follower.start(self._undo)
        return super().__enter__()

    def __exit__(self, error_type: type[BaseException] | None, *rest: object) -> None:
        self.modules.stop()
        super().__exit__(error_type, *rest)
        self._undo.close()
        self._settle()
        self.flow = Dataflow()
        if error_type is None and not self._is_full:
            for name in sorted(self.awaited - self._seen):
                self._warn(f"the model made no call of {name}")
            if not self._seen and not self.skipped:
                kinds = " or ".join(kind for kind, rule in self.rules.items() if rule.readers)
                self._warn(
                    f"no call of {kinds} was seen, so nothing was recorded; the model must run "
                    "eagerly, in this thread, or in the workers of a vLLM `engine=`"
                )
        self._save_skips()
        try:
            self._save_coverage([*self.census.tally.values(), *self.census.idle()])
        except StoreError as error:
            self._warn(str(error))

    def __torch_function__(
        self, func: Function, _: object, args: Sequence[object] = (), kwargs: Values | None = None
    ) -> object:
        kwargs = kwargs or {}
        if self._is_blind:
            return func(*args, **kwargs)
        if inner := _transparent(func):
            super().__enter__()
            try:
                return inner(*args, **kwargs)
            finally:
                super().__exit__(None, None, None)
        name = getattr(func, "__name__", "").partition(".")[0]
        self.work = work = Work(name)
        result = func(*args, **kwargs) if self._is_full else self._record(name, func, args, kwargs)
        with contextlib.suppress(Exception):  # as for a nested tensor, which has no sizes
            self.census.see(work, args, kwargs, result)
        return result

    def _record(self, name: str, func: Function, args: Sequence[object], kwargs: Values) -> object:
        rules = [] if any(x.claims(name, func) for x in self._followers) else self.rules.values()
        for rule in rules:
            if name in rule.readers:
                return self._read(rule, name, func, args, kwargs)
        for rule in () if HELPERS.search(name) else rules:
            if re.search(rule.unread, name):
                self.flush()
                self.refuse(rule.kind, name, "the recorder has no reader for this op")
                return func(*args, **kwargs)
        return self._follow(name, func, args, kwargs)

    # For followers.

    @property
    def is_idle(self) -> bool:
        return self._is_blind or self._is_full

    @property
    def _is_blind(self) -> bool:
        return self._busy or in_backward() or _is_capturing_a_graph()

    def site(self, kind: str, call: str, covers: Iterable[Step | Work]) -> Site:
        self.modules.note(kind)
        work = [x if isinstance(x, Work) else self._work_of.get(x, Work("")) for x in covers]
        return Site(kind, call, self.modules.path, next(self._orders), work)

    def wants(self, site: Site) -> bool:
        self._seen.add(site.kind)
        return not self._is_full

    def keep(self, site: Site, where: torch.device, read: Callable[[], Recorded]) -> None:
        """Stores what `read` gives, or lists the call as skipped."""
        with self.attempt(site):
            if self.wants(site):
                call = read()
                for follower in self._followers if self.revises else ():
                    call = follower.revise(call)
                self._store(site, call, where)

    def refuse(self, kind: str, call: str, reason: str) -> None:
        with self.attempt(site := self.site(kind, call, [self.work])):
            require(not self.wants(site), reason)

    def flush(self) -> None:
        for follower in self._followers:
            follower.flush()

    @contextlib.contextmanager
    def attempt(self, site: Site | str) -> Iterator[None]:
        """All the recorder's own work is done in here, where the program cannot notice it."""
        was, self._busy = self._busy, True
        try:
            with _unobserved():
                yield
        except Exception as error:
            if isinstance(site, str):
                self._skip(site, self.modules.path, one_line(error))
            else:
                self._skip(site.call, site.module, one_line(error))
                for work in site.work:
                    work.listed = True
        finally:
            self._busy = was

    # What a capture does differently.

    def _claim(self, site: Site, call: Recorded) -> tuple[str, dict[str, Json], Recorded]:
        """The case's name, what its source says beside the site, and the call as it is stored."""
        while True:
            name = f"{self._prefix}-{next(self._numbers):04}"
            # Making the folder keeps earlier recordings, and those of other ranks, from being lost.
            with contextlib.suppress(FileExistsError):
                self.store.case_dir(name).mkdir()
                return name, {"kind": "recorded", "recording": self.recording}, call

    def _save_coverage(self, modules: Sequence[coverage.Module]) -> None:
        if self.cases or any(module.path for module in modules):
            coverage.write(self.store, self.recording, modules)

    def _left_out(self, module: coverage.Module) -> bool:
        """Whether the user asked for no case of it, so that it needs no warning."""
        return self._is_full

    # The program's calls.

    def _read(
        self, rule: Rule, name: str, func: Function, args: Sequence[object], kwargs: Values
    ) -> object:
        self.flush()
        site, call = self.site(rule.kind, name, [self.work]), None
        with self.attempt(site):
            written = written_by(name, func, args, kwargs)
            self.flow.protect(written)
            lost = {storage_of(x) for x in written}

            def as_given(x: object) -> object:
                return x.clone() if isinstance(x, Tensor) and storage_of(x) in lost else x

            keywords = {key: as_given(x) for key, x in kwargs.items()}
            call = Call(name, func, [*map(as_given, args)], keywords, None, written)
            where = next(tensors_in([*args, *kwargs.values()])).device
        result = func(*args, **kwargs)
        if call is not None:
            self.keep(site, where, lambda: rule.readers[name](call._replace(result=result)))
        return result

    def _follow(self, name: str, func: Function, args: Sequence[object], kwargs: Values) -> object:
        note, factors, work = None, [], self.work
        with self.attempt(name):
            if op_name(name) in PRODUCTS:
                operands = list(tensors_in([*args, *kwargs.values()]))[-2:]
                factors = [self.flow.last_step(operand) for operand in operands]
            note = self.flow.follow(name, args, kwargs)
            self.flow.protect(written_by(name, func, args, kwargs))
        for follower in self._followers:
            func = follower.wrap(name, func)
        result = func(*args, **kwargs)
        if note is not None:
            with self.attempt(name):
                if made := note(result):
                    self._work_of[made[0]] = work
                    for follower in self._followers:
                        follower.see(*made, factors)
        return result

    def _swap(self, swap: Function, t1: Tensor, t2: Tensor) -> object:
        """PyTorch refuses tensors that have a weak reference."""
        for tensor in (t1, t2):
            self.flow.forget(tensor)
            self.census.forget(tensor)
        return swap(t1, t2)

    def _leave_module(self, frame: Frame, args: Sequence[object], result: object) -> None:
        name, is_outermost = type(frame.module).__name__, len(self.modules.frames) == 1
        if is_outermost and _is_capturing_a_graph() and not self._is_full:
            self._skip(name, frame.path, "it went into a graph, whose replays are not seen")
        if not self.is_idle and result is not None:  # None: it raised
            with self.attempt(name):
                for follower in self._followers:
                    follower.leave(frame, args, result)
        self.census.leave(frame)
        if is_outermost and not self._is_blind:
            self._settle()

    def _settle(self) -> None:
        self.flush()
        for module in self.census.settle(spare_covered=self._is_full):
            if not self._left_out(module):
                self._tell(module.type, module.reason)

    def _run_elsewhere(self, module: Module) -> None:
        """A module with no parameters is more likely a data loader's than the model's."""
        if not (self._is_full or id(module) in self._unseen) and [*module.parameters()]:
            self._unseen.update(map(id, module.modules()))
            reason = "it ran in another thread; enter `record` in that one"
            self._skip(type(module).__name__, "", reason)

    # The store.

    @property
    def _is_full(self) -> bool:
        return self._limit is not None and len(self.cases) >= self._limit

    def _warn(self, message: str) -> None:
        try:
            warnings.warn(message, stacklevel=3)
        except Warning:  # the program has made warnings errors, and must still go on
            print(f"warning: {message}", file=sys.stderr)

    def _tell(self, op: str, reason: str) -> None:
        if (op, reason) not in self.skipped:
            self._warn(f"a call of {op} was not recorded: {reason}")
        self.skipped.append((op, reason))

    def _skip(self, op: str, module: str, reason: str) -> None:
        self._tell(op, reason)
        self._skips[op, module, reason] += 1
        if self._skips[op, module, reason] == 1:
            self._save_skips()  # now, in case the model is killed

    def _save_skips(self) -> None:
        calls = [skipped.Skipped(*key, count) for key, count in list(self._skips.items())]
        try:
            skipped.write(self.store, self.recording, calls)
        except StoreError as error:
            self._warn(str(error))

    def _store(self, site: Site, call: Recorded, where: torch.device) -> None:
        weights = sum(call.arguments[name].nbytes for name in call.weights) / 2**30
        require(
            self._weights_gib + weights <= self._max_weights_gib,
            f"its weights would take this recording past {self._max_weights_gib:g} GiB of them; "
            "raise --max-weights-gib, or choose other --layers",
        )
        size = sum(
            getattr(x, "nbytes", 0) for x in (*call.arguments.values(), *call.outputs.values())
        )
        # Half of what is free stays free: the program that is recorded may need the disk too.
        room.require_disk("with room to spare, its case", self.store.root, 2 * size)
        call = call._replace(arguments=_on_host(call.arguments), outputs=_on_host(call.outputs))
        signature = known_ops.OPS[call.op]
        for first in signature.positional[:1]:
            dtype = dtype_name(call.arguments[first])
            require(dtype in signature.dtypes, f"its {first} is {dtype}")
        name, source, call = self._claim(site, call)
        stack, layer = layer_of(site.module)
        place = {"module": site.module, "stack": stack, "layer": layer, "order": site.order}
        tensors = {key: x for key, x in call.arguments.items() if isinstance(x, np.ndarray)}
        params = {key: x for key, x in call.arguments.items() if key not in tensors}
        source = {"call": site.call, **place, **source, **call.source}
        if weights and not self._weights_gib:
            print(
                f"note: {self.store.root} gets the experts' weights, so share it only as you would "
                "the checkpoint. --max-weights-gib 0 leaves them out.",
                file=sys.stderr,
            )
        self._weights_gib += weights
        case = self.store.write_case(name, call.op, params, tensors, source)
        self.store.write_run(case, _run(site.call, where, call), call.outputs)
        self.cases.append(name)
        for work in site.work:
            work.case = name


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Leaves no tensor to autograd or autocast's cache, and shows no op to a dispatch mode.

    Checkpointing counts the first and the last. A cast that is cached here would have no gradient.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if torch._C._len_torch_dispatch_stack():
            stack.enter_context(_disable_current_modes())
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        yield


def _is_capturing_a_graph() -> bool:
    """Reading a tensor would then spoil the graph, be it a device's or `torch.jit.trace`'s."""
    if torch._C._is_tracing():
        return True
    modules: list[Argument] = [vars(torch).get(name) for name in ("cuda", "npu")]
    known = (x for x in modules if hasattr(x, "is_current_stream_capturing"))
    return any(x.is_initialized() and x.is_current_stream_capturing() for x in known)


def _on_host(values: Values) -> Values:
    given = {name: x for name, x in values.items() if x is not None}
    return {name: to_numpy(x) if isinstance(x, Tensor) else x for name, x in given.items()}


def _transparent(func: Argument) -> Function | None:
    """A mode sees nothing inside a function that it was handed. These copies bypass it."""
    if func is functional.multi_head_attention_forward:
        scope = func.__globals__ | {"has_torch_function": lambda tensors: False}
        return types.FunctionType(func.__code__, scope, argdefs=func.__defaults__)
    if getattr(func, "__module__", None) == "torch._ops.vllm":  # its layers are custom ops
        handle = (func.default if hasattr(func, "default") else func)._handle
        return lambda *args, **kwargs: torch._C._dispatch_call_boxed(handle, *args, **kwargs)
    return None


def _run(op: str, where: torch.device, call: Recorded) -> Run:
    versions, name = {"torch": str(torch.__version__)}, where.type.upper()
    if where.type in ("npu", "cuda"):
        name = getattr(torch, where.type).get_device_name(where)
    if where.type == "npu":
        versions.update(torch_npu=sys.modules["torch_npu"].__version__, cann=device.cann_version())
    details = {UNORDERED: True} if call.unordered else {}
    return Run(f"recorded-{where.type}", "ok", "", name, versions, op, None, [*call.notes], details)
