"""pallas_fa's own backends: the Pallas kernels, their interpreters, and xla."""

import functools
import inspect
import json

import numpy as np

import pallas_fa
from lab import cases
from lab.backends.on_jax import Arrays, Call, JaxBackend
from lab.ops import OPS
from npu_runner.store import Case
from npu_runner.worker import Settings, Unavailable, Unsupported, check_takes
from pallas_fa import backends


def xla(settings: Settings) -> JaxBackend:
    return JaxBackend(settings, functools.partial(_call, "xla", False))


def pallas_gpu(settings: Settings) -> JaxBackend:
    backend = JaxBackend(settings, functools.partial(_call, "gpu", False), needs="cuda")
    if not backends.available("gpu"):
        raise Unavailable(f"the kernels need a Hopper GPU (H100, H200), not {backend.device}")
    return backend


def pallas_tpu(settings: Settings) -> JaxBackend:
    return JaxBackend(settings, functools.partial(_call, "tpu", False), needs="tpu")


def pallas_gpu_interpret(settings: Settings) -> JaxBackend:
    return JaxBackend(settings, functools.partial(_call, "gpu", True), interpreted=True)


def pallas_tpu_interpret(settings: Settings) -> JaxBackend:
    return JaxBackend(settings, functools.partial(_call, "tpu", True), interpreted=True)


def _call(backend: str, interpret: bool, case: Case, inputs: dict[str, np.ndarray]) -> Call:
    op = OPS[case.op]
    function = getattr(pallas_fa, op.function)
    takes = [*inspect.signature(function).parameters, *op.signature.names("cotangent")]
    check_takes(case, {case.op: takes}, f"pallas_fa.{op.function}")
    cases.check(case, inputs)  # once traced, bad lengths would be clamped instead of refused

    def forward(arrays: Arrays) -> Arrays:
        try:
            results = function(**cases.keywords(case, arrays), backend=backend, interpret=interpret)
        except ValueError as error:
            if str(error).startswith(f"backend={backend!r}"):
                raise Unsupported(str(error)) from error
            raise
        results = results if isinstance(results, tuple) else (results,)
        return dict(zip(op.outputs, results, strict=False))

    called = f"pallas_fa.{op.function}(backend={backend!r}{', interpret=True' * interpret})"
    key = json.dumps([case.op, case.params, case.tensors], sort_keys=True)
    return Call(forward, inputs, called, key=key)
