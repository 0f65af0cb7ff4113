"""CANN's C runtime through ctypes: a device, its memory, and two-phase aclnn calls."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import dataclasses
import os
import platform
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np

from npu_runner.ascend.device import SOURCE_CANN, cann_version, check_index, no_card
from npu_runner.ascend.launch import Samples
from npu_runner.core.tensors import dtype_name
from npu_runner.worker import Unavailable

_DTYPES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "bfloat16": 27}
_FORMAT_ND, _HUGE_FIRST, _TO_DEVICE, _TO_HOST, _REPEATED_INIT = 2, 0, 1, 2, 100002
_CUBE_CORES, _VECTOR_CORES = 102, 201  # attributes of aclrtGetDeviceInfo
_RESULTS = {
    "aclrtGetSocName": c_char_p,
    "aclGetRecentErrMsg": c_char_p,
    "aclCreateTensor": c_void_p,
}


class AclError(RuntimeError):
    """A failed call, with CANN's own text."""


@dataclasses.dataclass(frozen=True)
class Tensor:
    handle: c_void_p
    memory: c_void_p
    shape: tuple[int, ...]
    dtype: np.dtype


def _libraries() -> list[ctypes.CDLL]:
    """In the order that Huawei's own bindings search them."""
    try:
        runtime = ctypes.CDLL("libascendcl.so", ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise Unavailable(f"no CANN: {error}; {SOURCE_CANN}") from error
    custom = filter(None, os.environ.get("ASCEND_CUSTOM_OPP_PATH", "").split(os.pathsep))
    names = [os.path.join(folder, "op_api", "lib", "libcust_opapi.so") for folder in custom]
    loaded = []
    for name in (*names, "libopapi_transformer.so", "libopapi.so", "libnnopbase.so"):
        with contextlib.suppress(OSError):  # a missing symbol is reported when it is needed
            loaded.append(ctypes.CDLL(name))
    return [*loaded, runtime]


class Runtime:
    """One device and one stream, released when the process ends. Arguments are ctypes values."""

    def __init__(self, index: int) -> None:
        self._libraries = _libraries()
        self._index, self._held, self._peak = index, 0, 0
        self._handles = contextlib.ExitStack()
        atexit.register(self._handles.close)
        try:
            self._start()
        except AclError as error:
            raise Unavailable(f"Ascend device {index} does not start: {error}") from error
        self.name = (self.function("aclrtGetSocName")() or b"Ascend").decode()
        self.versions = {"python": platform.python_version(), "cann": cann_version()}

    def _start(self) -> None:
        if (status := self.function("aclInit")(c_char_p())) != _REPEATED_INIT:
            self._check("aclInit", status)
            self._handles.callback(self.function("aclFinalize"))
        count = ctypes.c_uint32()
        if self.function("aclrtGetDeviceCount")(byref(count)) or not count.value:
            raise Unavailable(no_card())
        check_index(self._index, count.value)
        self.call("aclrtSetDevice", c_int(self._index))
        self._handles.callback(self.function("aclrtResetDevice"), c_int(self._index))
        self._stream = self._create("Stream")
        self._events = self._create("Event"), self._create("Event")

    def _create(self, kind: str) -> c_void_p:
        handle = c_void_p()
        self.call(f"aclrtCreate{kind}", byref(handle))
        self._handles.callback(self.function(f"aclrtDestroy{kind}"), handle)
        return handle

    def function(self, name: str) -> Callable[..., Any]:
        for library in self._libraries:
            if hasattr(library, name):
                function = getattr(library, name)
                function.restype = _RESULTS.get(name, c_int)
                return function
        raise Unavailable(
            f"none of CANN's libraries has {name}; install the ops-transformer package for the "
            "Ascend 950, or name its folder in ASCEND_CUSTOM_OPP_PATH"
        )

    def call(self, name: str, *arguments: object) -> None:
        self._check(name, self.function(name)(*arguments))

    def _check(self, name: str, status: int) -> None:
        if status:
            text = (self.function("aclGetRecentErrMsg")() or b"").decode(errors="replace")
            raise AclError(f"{name} returned {status}: {text or 'CANN gives no message'}")

    def cores(self) -> int:
        """Cube and vector cores together, or 0 if this CANN cannot tell."""
        counts = c_int64(), c_int64()
        with contextlib.suppress(Unavailable, AclError):
            for attribute, count in zip((_CUBE_CORES, _VECTOR_CORES), counts):
                self.call("aclrtGetDeviceInfo", c_int(self._index), c_int(attribute), byref(count))
        return sum(count.value for count in counts)

    @contextlib.contextmanager
    def memory(self, size: int) -> Iterator[c_void_p]:
        pointer = c_void_p()
        self.call("aclrtMalloc", byref(pointer), c_size_t(size), c_int(_HUGE_FIRST))
        self._held += size
        self._peak = max(self._peak, self._held)
        try:
            yield pointer
        finally:
            self.function("aclrtSynchronizeStream")(self._stream)  # an op may still be using it
            self.function("aclrtFree")(pointer)
            self._held -= size

    @contextlib.contextmanager
    def tensor(self, array: np.ndarray) -> Iterator[Tensor]:
        array = np.ascontiguousarray(array)
        rank = array.ndim
        shape = (c_int64 * rank)(*array.shape)
        strides = (c_int64 * rank)(*(int(np.prod(array.shape[i + 1 :])) for i in range(rank)))
        with self.memory(array.nbytes) as memory:
            self._copy(memory, c_void_p(array.ctypes.data), array.nbytes, _TO_DEVICE)
            view = (shape, c_uint64(rank), c_int(_DTYPES[dtype_name(array)]), strides, c_int64(0))
            storage = (c_int(_FORMAT_ND), shape, c_uint64(rank), memory)
            handle = c_void_p(self.function("aclCreateTensor")(*view, *storage))
            self._check("aclCreateTensor", 0 if handle else -1)
            try:
                yield Tensor(handle, memory, array.shape, array.dtype)
            finally:
                self.function("aclDestroyTensor")(handle)

    def download(self, tensor: Tensor) -> np.ndarray:
        array = np.empty(tensor.shape, tensor.dtype)
        self._copy(c_void_p(array.ctypes.data), tensor.memory, array.nbytes, _TO_HOST)
        return array

    def _copy(self, target: c_void_p, source: c_void_p, size: int, kind: int) -> None:
        self.call("aclrtMemcpy", target, c_size_t(size), source, c_size_t(size), c_int(kind))

    def run(self, op: str, arguments: Sequence[object]) -> None:
        """Both phases, and the wait. An executor serves once, so each call makes its own."""
        size, executor = c_uint64(), c_void_p()
        self.call(f"{op}GetWorkspaceSize", *arguments, byref(size), byref(executor))
        with contextlib.ExitStack() as stack:
            try:
                workspace = stack.enter_context(self.memory(size.value)) if size else c_void_p()
                self.call("aclrtRecordEvent", self._events[0], self._stream)
            except AclError:
                # Phase two would have freed the executor. Only a repeatable one can be destroyed.
                if not self.function("aclSetAclOpExecutorRepeatable")(executor):
                    self.function("aclDestroyAclOpExecutor")(executor)
                raise
            self.call(op, workspace, size, executor, self._stream)
            self.call("aclrtRecordEvent", self._events[1], self._stream)
            self.synchronize()

    def synchronize(self) -> None:
        self.call("aclrtSynchronizeStream", self._stream)

    def reset_peak(self) -> None:
        self._peak = self._held

    def peak_bytes(self) -> int:
        return self._peak

    def time(self, call: Callable[[], object], count: int) -> Samples:
        """`call` must be one `run`, whose events enclose phase two alone."""
        samples, ms = [], ctypes.c_float()
        for _ in range(count):
            call()
            self.call("aclrtEventElapsedTime", byref(ms), *self._events)
            samples.append(1000 * ms.value)
        return Samples(samples, [])
