"""Lowers a case for a TPU, or compiles it in a child process that writes no listing."""

import os
from pathlib import Path

import jax
import numpy as np
from jax.experimental.layout import Format, Layout

from lab.cycles.child import offline_devices
from lab.cycles.compiler import environment
from tests.pallas_fa.attention.cases import make_case
from tests.pallas_fa.attention.harness import Backend


def set_up():
    variables = environment(Path())
    del variables["LIBTPU_INIT_ARGS"]
    os.environ.update(variables)


def program_of(options, keys_as_bits=False):
    """Of `make_case(**options)`: a function, and its arguments. Every array is traced."""
    case = make_case(**options)
    if keys_as_bits:
        case.k, case.v = case.k.view(np.int16), case.v.view(np.int16)
    traced = {name: x for name, x in case.keywords.items() if isinstance(x, np.ndarray)}

    def program(tensors, traced, cotangents):
        def attend(q, k, v, bias):
            if keys_as_bits:
                k, v = k.view(q.dtype), v.view(q.dtype)
            return Backend("tpu").attend(q, k, v, return_lse=True, **case.keywords | traced | bias)

        bias = {name: x for name, x in traced.items() if name == "bias"}
        if case.dout is None:
            return attend(*tensors, bias)
        results, pull_back = jax.vjp(attend, *tensors, bias)
        return results, pull_back(cotangents)

    return program, ((case.q, case.k, case.v), traced, (case.dout, case.dlse))


def compiled_hlo(chip, options, keys_as_bits=False, row_major=False):
    """With every array in the layout that XLA gives it."""
    program, arrays = program_of(options, keys_as_bits)
    device = offline_devices(chip)[0]
    sharding = jax.sharding.SingleDeviceSharding(device)
    arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arrays
    )
    if row_major:
        pinned = Format(Layout((0, 1, 2, 3)), sharding)
        q, *cache = arguments[0]
        arguments = (
            (q, *(jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=pinned) for x in cache)),
            *arguments[1:],
        )
    try:
        return jax.jit(program).lower(*arguments).compile().as_text()
    except Exception as error:  # the compiler's own errors do not pickle
        raise RuntimeError(f"{type(error).__name__}: {error}"[:2000]) from None
