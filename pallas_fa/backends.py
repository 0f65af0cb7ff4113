"""Which backend runs an op. A named one never falls back; "auto" takes the best that can run."""

import contextlib
import contextvars
import functools
import importlib
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NoReturn

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

# An op's table: backend name -> the module that implements it, imported on first use.
type Table = Mapping[str, str]

H100_SMS = 132  # assumed where there is no GPU to ask
_HARDWARE = {
    "gpu": "an NVIDIA Hopper GPU (H100, H200)",
    "tpu": "a TPU",
    "cudnn": "an NVIDIA GPU of compute capability 8.0 or more",
}
_LOWERING_PLATFORM = {"gpu": "cuda", "tpu": "tpu"}
# The platform that a launch is being traced again for, if it is not the default device's.
_target: contextvars.ContextVar[str | None] = contextvars.ContextVar("target", default=None)


def choose(
    op: str,
    table: Table,
    backend: str,
    interpret: bool,
    reason_against: Callable[[str], str | None],
) -> str:
    """The backend that runs this call of `op`. `reason_against` says why one cannot, if so."""
    check_choice(op, table, backend, interpret)
    if backend == "auto":
        device, target, backend = _default_device(), _target.get(), "xla"
        kernels = [name for name in table if name != "xla" and (interpret or available(name))]
        if target:
            kernels = [name for name in table if _LOWERING_PLATFORM.get(name) == target]
        for name in kernels[: 1 if interpret else None]:
            if not reason_against(name):
                return name
        reason = reason_against(kernels[0]) if kernels else None
        if not kernels or kernels[0] == "cudnn":
            nor = f", and cuDNN cannot run the call: {reason}" if reason else ""
            reason = f"it has no kernel for {target or device.device_kind}{nor}"
        if (target or device.platform) != "cpu":
            _warn_once(op, reason)
    if reason := reason_against(backend):
        advice = "" if reason_against("xla") else "; use backend='xla'"
        raise ValueError(f"backend={backend!r} cannot run this {op} call: {reason}{advice}")
    return backend


def beside(x: object) -> contextlib.AbstractContextManager[object]:
    """Makes the device that `x` is committed to the default one, if it is of another kind."""
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and x.committed:
        for device in itertools.islice(x.sharding.addressable_devices, 1):
            if device.device_kind != _default_device().device_kind:  # type: ignore[attr-defined]
                return jax.default_device(device)
    return contextlib.nullcontext()


def num_sms(interpret: bool = False) -> int:
    """Of the GPU that runs the call being traced: its mesh's, or else the default device's."""
    if interpret:
        return 3  # the interpreter runs SMs one after another; a few still exercise the splits
    if on_mesh := jax.sharding.get_abstract_mesh().abstract_device:
        return (on_mesh.platform == "gpu" and on_mesh.num_cores) or H100_SMS
    device = _default_device()
    return int(device.core_count) if device.platform == "gpu" else H100_SMS


def compute_capability() -> tuple[int, ...]:
    """Of the default device. Empty unless that is an NVIDIA GPU."""
    device = _default_device()
    parts = getattr(device, "compute_capability", "").split(".")  # AMD's are named like gfx90a
    return tuple(map(int, parts)) if device.platform == "gpu" and parts[1:] else ()


def default_platform() -> str:
    """The default device's, as lowering names it."""
    platform = _default_device().platform
    return _LOWERING_PLATFORM.get(platform, platform)


@contextlib.contextmanager
def targeting(platform: str) -> Iterator[None]:
    """Makes "auto" choose for `platform`. Without the device to ask, "cuda" means Hopper."""
    token = _target.set(None if platform == default_platform() else platform)
    try:
        yield
    finally:
        _target.reset(token)


def check_array(name: str, x: object, dtypes: Sequence[str] = ()) -> Any:
    """`x`, which must have one of `dtypes` if there are any."""
    if not isinstance(x, jax.Array | np.ndarray):
        raise ValueError(f"{name} is a {type(x).__name__}; it must be a JAX or NumPy array")
    if dtypes and str(jax.dtypes.canonicalize_dtype(x.dtype, True)) not in dtypes:
        raise ValueError(f"{name} has dtype {x.dtype}; it must be {' or '.join(dtypes)}")
    return x


def refuse_symbolic(name: str, shape: tuple[int, ...]) -> None:
    if any(type(size) is not int and jax.export.is_symbolic_dim(size) for size in shape):
        raise ValueError(
            f"{name} has the symbolic shape {shape}; tiles are chosen from the sizes, so export "
            "one function for each shape"
        )


def check_choice(op: str, table: Table, backend: object, interpret: object) -> None:
    if not isinstance(backend, str) or backend not in ("auto", *table):
        allowed = ", ".join(repr(name) for name in ("auto", *table))
        raise ValueError(f"backend={backend!r} is not a backend of {op}; use one of {allowed}")
    if not isinstance(interpret, bool):
        raise ValueError(f"interpret={interpret!r} must be True or False")
    if interpret and backend == "cudnn":
        raise ValueError("interpret=True needs a Pallas kernel; use backend='gpu' or 'tpu'")


def load(table: Table, name: str) -> ModuleType:
    return importlib.import_module(table[name])


@contextlib.contextmanager
def own_settings() -> Iterator[None]:
    """Restores JAX's default x64 and promotion modes, which the backends are written for."""
    with (
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def available(name: str) -> bool:
    """Whether JAX's default device can run this backend without the interpreter."""
    if name in ("gpu", "cudnn"):
        return compute_capability() == (9, 0) if name == "gpu" else compute_capability() >= (8,)
    return name == "xla" or name == _default_device().platform  # tracing "xla" opens no device


def require_device(name: str, interpret: bool, x: ArrayLike) -> jax.Array:
    """`x`, tied to an error that is raised when the call would run without the backend's device.

    The error waits for execution or lowering, so that a machine with no accelerator can still
    lower the call for one.
    """
    if interpret or available(name):
        return x  # type: ignore[return-value]  # a jit converts it
    if name == "cudnn" or (name == "gpu" and _default_device().platform == "gpu"):
        _refuse(name=name)
    return _require_device_p.bind(jax.numpy.asarray(x), name=name)


def _default_device() -> jax.Device:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    if device is None or isinstance(device, str):
        return jax.local_devices(backend=device)[0]
    return device


def warn(message: str) -> None:
    """At the line that called the library."""
    warnings.warn(message, stacklevel=2, skip_file_prefixes=(os.path.dirname(__file__),))


@functools.cache
def _warn_once(op: str, reason: str) -> None:
    advice = "Pass backend='xla' to silence this."
    warn(f"pallas_fa.{op} is taking the slower xla path: {reason}. {advice}")


def _refuse(*_: object, name: str) -> NoReturn:
    raise RuntimeError(
        f"backend={name!r} needs {_HARDWARE[name]}, but JAX's device is "
        f"{_default_device().device_kind!r}; use backend='xla'"
        + ", or interpret=True to run the kernel in the CPU interpreter"
        * (name != "cudnn")
    )


def _lower(context: mlir.LoweringRuleContext, x: ir.Value, *, name: str) -> list[ir.Value]:
    if _LOWERING_PLATFORM[name] not in context.module_context.platforms:
        _refuse(name=name)
    return [x]


_require_device_p = Primitive("pallas_fa_require_device")
_require_device_p.def_impl(_refuse)
_require_device_p.def_abstract_eval(lambda x, *, name: x)
mlir.register_lowering(_require_device_p, _lower)
ad.defjvp(_require_device_p, lambda tangent, x, *, name: tangent)
batching.defvectorized(_require_device_p)
