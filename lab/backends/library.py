"""pallas_fa's own backends: the Pallas kernels, their interpreters, and xla."""

import functools
import inspect
import json

import numpy as np

from lab import cases
from lab.backends import aten
from lab.backends.on_jax import Arrays, Call, JaxBackend
from lab.ops import OPS
from npu_runner.ops.custom import ATEN_OP, CUSTOM_OP
from npu_runner.store import Case
from npu_runner.worker import Settings, Unavailable, Unsupported, check_takes
from pallas_fa import backends


def _make(backend: str, needs: str, interpret: bool, settings: Settings) -> JaxBackend:
    made = JaxBackend(settings, functools.partial(prepare, backend, interpret), needs, interpret)
    if needs == "cuda" and not backends.available("gpu"):
        raise Unavailable(f"the kernels need a Hopper GPU (H100, H200), not {made.device}")
    return made


xla = functools.partial(_make, "xla", "cpu", False)
pallas_gpu = functools.partial(_make, "gpu", "cuda", False)
pallas_tpu = functools.partial(_make, "tpu", "tpu", False)
pallas_gpu_interpret = functools.partial(_make, "gpu", "cpu", True)
pallas_tpu_interpret = functools.partial(_make, "tpu", "cpu", True)


def prepare(backend: str, interpret: bool, case: Case, inputs: dict[str, np.ndarray]) -> Call:
    op = OPS[case.op]
    if ATEN_OP in case.params and backend == "xla":
        return aten.call(case, inputs)
    if case.op == CUSTOM_OP:
        raise Unsupported("this op is the case's own; name its kernel as FILE.py:FUNCTION")
    function, name = op.library(), (op.function or f"pallas_fa:{op.name}").replace(":", ".")
    takes = [*inspect.signature(function).parameters, *op.signature.names("cotangent")]
    check_takes(case, {case.op: takes}, name)
    op.shapes(case.params | inputs)  # once traced, bad lengths would be clamped, not refused

    def forward(arrays: Arrays) -> Arrays:
        try:
            results = function(**cases.keywords(case, arrays), backend=backend, interpret=interpret)
        except ValueError as error:
            if str(error).startswith(f"backend={backend!r}"):
                raise Unsupported(str(error)) from error
            raise
        results = results if isinstance(results, tuple) else (results,)
        return dict(zip(op.outputs, results, strict=False))

    called = f"{name}(backend={backend!r}{', interpret=True' * interpret})"
    key = json.dumps([case.op, case.params, case.tensors], sort_keys=True)
    return Call(forward, inputs, called, key=key)
