"""Keeps JAX's Pallas interpreters from deadlocking on a machine with few cores.

They run each simulated thread as an XLA program whose barriers block inside callbacks. XLA may run
those callbacks on its shared pool, which has one thread a core; once all of them block, the
simulated thread that would release them never runs. So those programs get a pool of their own.
"""

from __future__ import annotations

import functools
import os
from typing import Any
from unittest import mock

import jax

_POOL_THREADS = 16  # more than any of our kernels simulates at once


@functools.cache
def give_threads_their_own_pool() -> None:
    from jax._src.pallas.mosaic.interpret import thread_map
    from jaxlib import xla_client

    with mock.patch.dict(os.environ, PJRT_NPROC=str(_POOL_THREADS)):
        client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    device = client.devices()[0]
    run_thread = thread_map._run_jaxpr

    def run_on_own_pool(jaxpr: Any, *arguments: Any) -> None:
        with jax.default_device(device):
            run_thread(jaxpr, *jax.device_get(arguments))

    thread_map._run_jaxpr = run_on_own_pool  # type: ignore[assignment]


@functools.cache
def let_devices_finish_together() -> None:
    """The GPU interpreter takes a slower device's live barriers for leaks of the faster one."""
    from jax._src.pallas.mosaic_gpu.interpret.shared_memory import GPUSharedMemory

    check = GPUSharedMemory.assert_no_barriers_allocated

    def check_once_all_are_done(memory: Any) -> None:
        memory.barrier.wait()
        check(memory)

    GPUSharedMemory.assert_no_barriers_allocated = check_once_all_are_done  # type: ignore[method-assign, assignment]
