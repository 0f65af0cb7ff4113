"""JAX's equivalents of common ATen ops, so that `xla` can run what `capture --ops` stored."""

import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lab.backends.on_jax import Arrays, Call
from npu_runner.ops.custom import ATEN_OP
from npu_runner.ops.custom import case as custom
from npu_runner.store import Case
from npu_runner.worker import Unsupported


def _rms_norm(
    input: Array, normalized_shape: list[int], eps: float, weight: Array | int = 1
) -> Array:
    axes = tuple(range(-len(normalized_shape), 0))
    return input * jax.lax.rsqrt(jnp.mean(input**2, axes, keepdims=True) + eps) * weight


def _layer_norm(
    input: Array,
    normalized_shape: list[int],
    weight: Array | int = 1,
    bias: Array | int = 0,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Array:
    centred = input - input.mean(tuple(range(-len(normalized_shape), 0)), keepdims=True)
    return _rms_norm(centred, normalized_shape, eps, weight) + bias


def _matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision="highest")


# By the names of ATen's arguments. They compute in float32, as PyTorch's kernels do.
EQUIVALENTS: dict[str, Callable[..., Array]] = {
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "gelu": lambda input, approximate="none": jax.nn.gelu(input, approximate == "tanh"),
    "silu": lambda input: jax.nn.silu(input),
    "relu": lambda input: jax.nn.relu(input),
    "sigmoid": lambda input: jax.nn.sigmoid(input),
    "tanh": lambda input: jnp.tanh(input),
    "softmax": lambda input, dim: jax.nn.softmax(input, dim),
    "linear": lambda input, weight, bias=0: _matmul(input, weight.T) + bias,
    "matmul": lambda input, other: _matmul(input, other),
    **dict.fromkeys(("mm", "bmm"), lambda input, mat2: _matmul(input, mat2)),
}


def call(case: Case, inputs: dict[str, np.ndarray]) -> Call:
    space, _, name = str(case.params[ATEN_OP]).rpartition(".")[0].partition(".")
    equivalent = EQUIVALENTS.get(name) if space == "aten" else None
    given = custom.arguments(case.params, inputs)
    if equivalent is None or not given.keys() <= inspect.signature(equivalent).parameters.keys():
        raise Unsupported(f"xla has no equivalent of {space}.{name}; name FILE.py:FUNCTION")
    ((output, dtype),) = custom.outputs(case.params).items()

    def forward(arrays: Arrays) -> Arrays:
        wide = {key: x.astype(jnp.float32) for key, x in arrays.items()}
        return {output: equivalent(**{**given, **wide}).astype(dtype)}

    return Call(forward, custom.inputs_only(inputs), f"jax.numpy's {name}")
