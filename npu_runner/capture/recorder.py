"""Catches the calls, however the model imported them, and stores each with its output."""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import re
import sys
import types
import uuid
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.nn import Module, functional
from torch.overrides import TorchFunctionMode

from npu_runner.ascend import device
from npu_runner.ascend.repack import require
from npu_runner.capture import eager_attention, eager_router, fused, other_ops
from npu_runner.capture.calls import Recorded, Values
from npu_runner.capture.dataflow import PRODUCTS, Argument, Dataflow, Step, op_name, tensors_in
from npu_runner.capture.eager_router import EagerRouter
from npu_runner.capture.modules import Frame, ModuleStack, layer_of
from npu_runner.core import skipped
from npu_runner.core.tensors import dtype_name
from npu_runner.ops import OPS
from npu_runner.ops.custom import ATEN_OP, CUSTOM_OP
from npu_runner.store import UNORDERED, Json, Run, Store, StoreError, check_name
from npu_runner.worker import one_line

Function = Callable[..., object]
_DTYPES = ("float16", "bfloat16", "float32")
# A module with such a name is reported if it runs with no call of that kind recognised.
EXPECTED_IN = {
    "attention": re.compile(r"(Attention|Attn)$"),
    "router": re.compile(r"(Router|Top[kK]Gat(e|ing)|MoE|Mo[eE](\w*Gate|Block))$"),
}


class Site(NamedTuple):
    """Where and when a call was made."""

    kind: str  # "attention", "router", or the name of another op
    call: str
    module: str
    order: int


class _Pending(NamedTuple):
    router: EagerRouter
    site: Site
    expected: bool  # its module is named as a router is


class Recorder(TorchFunctionMode):
    """`cases` names what was stored. `skipped` holds (op, reason) for each call that was not."""

    def __init__(
        self,
        store: Store | str | os.PathLike[str],
        prefix: str,
        limit: int | None,
        ops: str | Iterable[str] = (),
        model: Module | None = None,
    ) -> None:
        super().__init__()
        if limit is not None and not (isinstance(limit, int) and limit >= 0):
            raise ValueError(f"limit={limit!r} must be an int, 0 or more, or None for every call")
        self.store = store if isinstance(store, Store) else Store(store)
        self.cases: list[str] = []
        self.skipped: list[tuple[str, str]] = []
        self._prefix, self._limit, self._numbers = check_name(prefix), limit, itertools.count()
        self._ops = [name for name in other_ops.checked_names(ops) if name not in fused.READERS]
        self._recording = f"{prefix}-{uuid.uuid4().hex[:8]}"
        self._skips: collections.Counter[tuple[str, str, str]] = collections.Counter()
        self._seen: set[str] = set()
        self._orders, self._busy = itertools.count(), False
        self._flow, self._modules = Dataflow(), ModuleStack(self._leave_module, model)
        self._router: _Pending | None = None
        self._groups: Step | None = None
        try:
            self.store.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(
                f"cannot make the store {self.store.root}: {error.strerror}"
            ) from error

    def __enter__(self) -> Recorder:
        self._undo = contextlib.ExitStack()
        if hasattr(torch.compiler, "set_stance"):  # a compiled graph would hide its calls
            self._undo.enter_context(torch.compiler.set_stance("force_eager"))
        self._modules.start()
        return super().__enter__()

    def __exit__(self, error_type: type[BaseException] | None, *rest: object) -> None:
        super().__exit__(error_type, *rest)
        self._undo.close()
        self._modules.stop()
        self._finish_router()
        self._flow, self._groups = Dataflow(), None
        if error_type is None and not self._is_full:
            for name in self._ops:
                if name not in self._seen:
                    warnings.warn(f"the model made no call of {name}", stacklevel=2)
            if not self._seen and not self.skipped:
                warnings.warn(
                    "no call of attention or of a router was seen, so nothing was recorded; the "
                    "model must run eagerly, in this thread",
                    stacklevel=2,
                )
        self._save_skips()

    def __torch_function__(
        self, func: Function, _: object, args: Sequence[object] = (), kwargs: Values | None = None
    ) -> object:
        kwargs = kwargs or {}
        if self._busy or self._is_full:
            return func(*args, **kwargs)
        if inner := _transparent(func):
            super().__enter__()
            try:
                return inner(*args, **kwargs)
            finally:
                super().__exit__(None, None, None)
        name = getattr(func, "__name__", "").partition(".")[0]
        if op_name(name) not in self._ops and (kind := fused.kind_of(name)):
            result = func(*args, **kwargs)
            self._finish_router()
            with self._attempt(site := self._site(kind, name)):
                if self._wants(site):
                    self._store(site, *fused.read(name, func, args, kwargs, result))
            return result
        return self._follow(name, func, args, kwargs)

    # What a capture does differently.

    def _wants(self, site: Site) -> bool:
        return True

    def _claim(self, site: Site, call: Recorded) -> tuple[str, dict[str, Json], Recorded]:
        """The case's name, what its source says beside the site, and the call as it is stored."""
        while True:
            name = f"{self._prefix}-{next(self._numbers):04}"
            # Making the folder keeps earlier recordings, and those of other ranks, from being lost.
            with contextlib.suppress(FileExistsError):
                self.store.case_dir(name).mkdir()
                return name, {"kind": "recorded", "recording": self._recording}, call

    # Calls that are written out in plain PyTorch.

    def _follow(self, name: str, func: Function, args: Sequence[object], kwargs: Values) -> object:
        call, weights = None, []
        with self._attempt(name):
            if op_name(name) in PRODUCTS:
                factors = list(tensors_in([*args, *kwargs.values()]))[-2:]
                weights = [self._flow.last_step(factor) for factor in factors]
            call = self._flow.before(name, args, kwargs)
        result = self._run(op_name(name), func, args, kwargs)
        with self._attempt(name):
            if call is not None and (made := self._flow.after(call, result)):
                self._see(*made, weights)
        return result

    def _see(self, step: Step, value: Tensor, factors: Sequence[Step | None]) -> None:
        for place, weights in enumerate(factors):
            if weights is not None and eager_attention.is_weights(weights):
                self._flow.forget(value)
                self._finish_router()
                with self._attempt(site := self._site("attention", eager_attention.NAME)):
                    if self._wants(site):
                        call = eager_attention.read(weights, step, place == 0, value)
                        self._store(site, call, value.device)
                return
        if step.name == "topk":
            self._start_router(step, value)
        elif self._router:
            self._router.router.see(step, value)

    def _start_router(self, topk: Step, values: Tensor) -> None:
        if self._router and self._router.router.topk in topk.before:
            self._router = None  # that one scored the groups
        self._finish_router()
        if eager_router.chooses_groups(topk):
            self._groups = topk
        else:
            site = Site("router", eager_router.NAME, self._path, next(self._orders))
            names = (type(frame.module).__name__ for frame in self._modules.frames[-2:])
            expected = any(map(EXPECTED_IN["router"].search, names))
            self._router = _Pending(EagerRouter(topk, values, self._groups), site, expected)
            self._groups = None
            self._modules.note("router")

    def _finish_router(self) -> None:
        """Nothing marks a router's last op, so it is stored once the model has moved on."""
        pending, self._router = self._router, None
        if pending and (pending.expected or pending.router.is_router):
            router, site, _ = pending
            self._seen.add(site.kind)
            with self._attempt(site):
                if self._wants(site):
                    self._store(site, router.read(), router.topk.device)

    def _leave_module(self, frame: Frame, args: Sequence[object], result: object) -> None:
        if self._busy or self._is_full or result is None:  # None: it raised
            return
        name = type(frame.module).__name__
        if "rms_norm" in set(self._ops) - frame.seen and other_ops.is_rms_norm(frame.module):
            with self._attempt(site := self._site("rms_norm", name)):
                if self._wants(site):
                    call = other_ops.as_rms_norm(frame.module, args)
                    self._store(site, call.read(result), call.device)
        for kind, pattern in EXPECTED_IN.items():
            if kind not in frame.seen and pattern.search(name):
                with self._attempt(site := self._site(kind, name)):
                    require(not self._wants(site), f"no {kind} that a case can express ran in it")
        if len(self._modules.frames) == 1:
            self._finish_router()

    # The ops that the user named.

    def _run(self, name: str, func: Function, args: Sequence[object], kwargs: Values) -> object:
        if not self._ops:
            return func(*args, **kwargs)
        found = None
        if name in self._ops:
            with self._attempt(name):
                found = other_ops.resolved(name, func, args, kwargs)
        if found:
            return self._run_op(*found, lambda: func(*args, **kwargs))
        with other_ops.Watcher(lambda op, a, k: self._run_op(op, a, k, lambda: op(*a, **k))):
            return func(*args, **kwargs)

    def _run_op(
        self, op: OpOverload, args: Sequence[object], kwargs: Values, run: Callable[[], object]
    ) -> object:
        if (name := other_ops.name_of(op)) not in self._ops:
            return run()
        call = None
        with self._attempt(site := self._site(name, str(op))):
            call = other_ops.OpCall(op, args, kwargs) if self._wants(site) else None
        result = run()
        if call is not None:
            with self._attempt(site):
                self._store(site, call.read(result), call.device)
        return result

    # The store.

    @property
    def _path(self) -> str:
        return self._modules.path

    @property
    def _is_full(self) -> bool:
        return self._limit is not None and len(self.cases) >= self._limit

    def _site(self, kind: str, call: str) -> Site:
        self._seen.add(kind)
        self._modules.note(kind)
        return Site(kind, call, self._path, next(self._orders))

    @contextlib.contextmanager
    def _attempt(self, site: Site | str) -> Iterator[None]:
        """The model must go on, whatever becomes of the record."""
        was, self._busy = self._busy, True
        try:
            yield
        except Exception as error:
            op, module = (site, self._path) if isinstance(site, str) else (site.call, site.module)
            reason = one_line(error)
            is_new = (op, reason) not in self.skipped
            self.skipped.append((op, reason))
            self._skips[op, module, reason] += 1
            if self._skips[op, module, reason] == 1:
                self._save_skips()  # now, in case the model is killed
            if is_new:
                warnings.warn(f"a call of {op} was not recorded: {reason}", stacklevel=3)
        finally:
            self._busy = was

    def _save_skips(self) -> None:
        calls = [skipped.Skipped(*key, count) for key, count in self._skips.items()]
        try:
            skipped.write(self.store, self._recording, calls)
        except StoreError as error:
            warnings.warn(str(error), stacklevel=2)

    def _store(self, site: Site, call: Recorded, where: torch.device) -> None:
        if self._is_full:
            return
        for main in OPS[call.op].positional[:1]:
            dtype = dtype_name(call.arguments[main])
            require(dtype in _DTYPES, f"its {main} is {dtype}")
        name, source, call = self._claim(site, call)
        stack, layer = layer_of(site.module)
        place = {"module": site.module, "stack": stack, "layer": layer, "order": site.order}
        given = {key: x for key, x in call.arguments.items() if x is not None}
        tensors = {key: x for key, x in given.items() if isinstance(x, np.ndarray)}
        params = {key: x for key, x in given.items() if key not in tensors}
        if call.op == CUSTOM_OP:
            source["reference"] = params[ATEN_OP]
        source = {"call": site.call, **place, **source}
        case = self.store.write_case(name, call.op, params, tensors, source)
        self.store.write_run(case, _run(site.call, where, call), call.outputs)
        self.cases.append(name)


def _transparent(func: Argument) -> Function | None:
    """A mode sees nothing inside a function that it was handed. These twins do not ask it again."""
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
