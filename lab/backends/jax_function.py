"""A user's own JAX function as a backend. It is called as it is, not under `jit`."""

import numpy as np

from lab.backends.on_jax import Call, JaxBackend
from npu_runner.core.user_function import UserFunction
from npu_runner.store import Case
from npu_runner.worker import Settings


def make(settings: Settings) -> JaxBackend:
    function = UserFunction(settings)

    def prepare(case: Case, inputs: dict[str, np.ndarray]) -> Call:
        left_out, notes = function.left_out(case)
        return Call(
            lambda arrays: function.call(case, arrays, left_out),
            inputs,
            function.name,
            notes,
            jit=False,
        )

    backend = JaxBackend(settings, prepare)
    backend.versions |= function.versions
    return backend
