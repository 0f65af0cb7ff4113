"""What every JAX backend shares: compiling, gradients and timing."""

import dataclasses
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from lab import devices, frameworks, output, turns
from lab.backends import tpu_profile
from npu_runner.core.signature import Signature
from npu_runner.core.user_function import UserFunction
from npu_runner.ops import OPS
from npu_runner.ops.custom import case as custom
from npu_runner.store import Case, Json, Timing
from npu_runner.worker import (
    NO_TRACE,
    DeviceLost,
    KeepLast,
    Result,
    Settings,
    Unavailable,
    Unsupported,
    one_line,
    time_wall,
)

type Arrays = dict[str, jax.Array]
type Program = Callable[[Arrays], Arrays]

MAX_COMPILED = 32


@dataclasses.dataclass(frozen=True)
class Call:
    """A case as a function from named arrays to named results."""

    forward: Program
    arrays: Mapping[str, np.ndarray]
    op_called: str
    notes: Sequence[str] = ()
    key: str | None = None  # calls with one key share a compiled program
    jit: bool = True


class JaxBackend:
    def __init__(
        self,
        settings: Settings,
        prepare: Callable[[Case, dict[str, np.ndarray]], Call],
        needs: str = "cpu",
        interpreted: bool = False,
    ) -> None:
        self._settings, self._prepare, self._interpreted = settings, prepare, interpreted
        self._compiled: dict[str | None, tuple[Program, float]] = {}
        self.target = _open_device(needs, int(settings.options.get("device", 0)))
        self.device, self.versions = devices.name_of(self.target), output.versions("jax")
        if self.target.platform != "cpu":
            self.versions["runtime"] = " ".join(self.target.client.platform_version.split())

    def run(self, case: Case, inputs: dict[str, np.ndarray]) -> Result:
        call = self._prepare(case, inputs)
        function = with_gradients(call.forward, OPS[case.op]) if case.grad else call.forward
        compile_s = 0.0
        if call.jit:
            function, compile_s = self._compile(function, call)
        try:
            arrays = jax.block_until_ready(jax.device_put(dict(call.arrays)))
            start = time.perf_counter()
            results = jax.block_until_ready(function(arrays))  # Mosaic may compile only now
            compile_s += time.perf_counter() - start
            timing = Timing("interpreter", []) if self._interpreted else None
            notes, details = list(call.notes), dict[str, Json]()
            outputs, last = {name: np.array(x) for name, x in results.items()}, None
            if self._settings.repeats and not self._interpreted:
                timed = KeepLast(lambda: jax.block_until_ready(function(arrays)))
                with turns.take(self._settings.options):
                    samples = time_wall(timed, self._settings)
                    timing = Timing("wall", samples, compile_s, "time.perf_counter")
                    try:
                        timing, details = self._on_device(function, arrays, timing)
                    except Exception as error:  # another profiler is running, or it cannot trace
                        notes.append(f"{NO_TRACE}: {one_line(error)}")
                # A profiler does not hand back its last call, so one more follows those.
                last = jax.device_get(timed() if timing.timer == "device" else timed.last)
        except jax.errors.JaxRuntimeError as error:
            # A fault poisons a GPU's context, and an interpreter's state.
            raise DeviceLost(one_line(error)) from error
        return Result(outputs, call.op_called, timing, notes, details, last)

    def _compile(self, function: Program, call: Call) -> tuple[Program, float]:
        if call.key is None or call.key not in self._compiled:
            if len(self._compiled) >= MAX_COMPILED:
                self._compiled.clear()
                jax.clear_caches()
            start = time.perf_counter()
            shapes = {n: jax.ShapeDtypeStruct(x.shape, x.dtype) for n, x in call.arrays.items()}
            program = jax.jit(function).lower(shapes).compile()
            self._compiled[call.key] = program, time.perf_counter() - start
        return self._compiled[call.key]

    def _on_device(self, function: Program, arrays: Arrays, wall: Timing) -> tuple[Timing, Json]:
        """As many calls by the device's profiler, if it has one; and details for the run."""
        count = len(wall.samples_us)
        if self.target.platform == "tpu":
            samples = tpu_profile.measure(lambda: function(arrays), count)
            return Timing("device", samples, wall.compile_s, "jax.profiler"), {}
        if self.target.platform != "gpu":
            return wall, {}
        launches = _profile(function, arrays, count)
        samples = [1e3 * sum(ms for _, ms in kernels) for kernels in launches]
        names = list(dict.fromkeys(name[:120] for name, _ in launches[0]))
        details = {"launches": len(launches[0]), "kernels": names}
        return Timing("device", samples, wall.compile_s, "CUPTI"), details


class Function(JaxBackend):
    """A user's own JAX function as a backend. It is called as it is, not under `jit`."""

    def __init__(self, settings: Settings) -> None:
        self._function = UserFunction(settings, "jax")
        super().__init__(settings, self._bind)
        self.versions |= self._function.versions

    def run(self, case: Case, inputs: dict[str, np.ndarray]) -> Result:
        result = super().run(case, inputs)
        if result.timing and self._interprets(self._bind(case, inputs)):
            return dataclasses.replace(result, timing=Timing("interpreter", []))
        return result

    def _bind(self, case: Case, inputs: dict[str, np.ndarray]) -> Call:
        (forward, notes), inputs = self._function.bind(case), custom.inputs_only(inputs)
        for name, array in inputs.items():
            narrowed = jax.dtypes.canonicalize_dtype(array.dtype)
            if narrowed != array.dtype and array.dtype.kind == "f":
                notes.append(f"JAX took {name} as {narrowed}")
            elif narrowed != array.dtype and (array.astype(narrowed) != array).any():
                raise Unsupported(f"{name} does not fit {narrowed}; set JAX_ENABLE_X64=1")
        return Call(forward, inputs, self._function.name, notes, jit=False)

    def _interprets(self, call: Call) -> bool:
        """Whether its Pallas kernels ran in an interpreter, whose time is no kernel's."""
        if "jax.experimental.pallas" not in sys.modules:
            return False
        try:
            program = str(jax.make_jaxpr(call.forward)(dict(call.arrays)))
        except Exception:  # it need not be traceable
            return False
        modes = {word not in ("False", "None") for word in re.findall(r"interpret=(\w+)", program)}
        return modes == {True} or (True in modes and self.target.platform == "cpu")


def _open_device(needs: str, index: int) -> jax.Device:
    if reason := devices.absent(needs):
        raise Unavailable(reason)
    try:
        found = jax.local_devices()
    except (RuntimeError, AssertionError) as error:
        advice = "" if needs == "cpu" else f"; install pallas-fa[{needs}]"
        raise Unavailable(f"JAX cannot open its device{advice} ({one_line(error)})") from error
    if not index or found[0].platform == "cpu":
        return found[0]
    if index >= len(found):
        raise Unavailable(f"there is no device {index}: JAX sees {len(found)}")
    jax.config.update("jax_default_device", found[index])
    return found[index]


def _profile(function: Program, arrays: Arrays, count: int) -> Any:
    """For each of `count` calls, its kernels' names and times in ms."""
    from jax.experimental.mosaic.gpu import profiler

    _, launches = profiler.measure(function, aggregate=False, iterations=count)(arrays)
    if not launches:
        raise LookupError("CUPTI recorded no kernel")
    return [launches] if count == 1 else launches


def with_gradients(forward: Program, op: Signature) -> Program:
    def both(arrays: Arrays) -> Arrays:
        wrt = [name for name in op.differentiable if name in arrays]
        cotangents = {name: arrays[x] for name, x in op.cotangents.items() if x in arrays}
        return dict(frameworks.call("jax", lambda x: forward(dict(x)), arrays, wrt, cotangents))

    return both
