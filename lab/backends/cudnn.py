"""cuDNN through JAX, as a peer to compare with, for the ops whose folder has a call of it."""

import numpy as np

from lab import cases, ops
from lab.backends.on_jax import Call, JaxBackend
from npu_runner.store import Case
from npu_runner.worker import Settings, Unavailable, check_takes
from pallas_fa import _jax_compat

_CALLS = {name: module for module in ops.parts("cudnn") for name in module.TAKES}


def make(settings: Settings) -> JaxBackend:
    backend = JaxBackend(settings, prepare, needs="cuda")
    try:
        backend.versions["cudnn"] = str(_jax_compat.cudnn_attention().check_cudnn_version())
    except RuntimeError as error:
        raise Unavailable(str(error)) from error
    return backend


def prepare(case: Case, inputs: dict[str, np.ndarray]) -> Call:
    check_takes(case, {name: x.TAKES[name] for name, x in _CALLS.items()}, "the cudnn backend")
    cases.op_of(case).shapes(case.params | inputs)
    return Call(*_CALLS[case.op].prepare(case.params | inputs))
