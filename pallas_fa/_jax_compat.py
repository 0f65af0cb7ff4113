"""Every private JAX name and every patch that the project relies on, each with its reason.

It supports jax 0.11.2 to 0.12.x. Each private import is inside the function that needs it, so a
release that moves one breaks that feature alone, and `import pallas_fa` patches nothing.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING
from unittest import mock

import jax
import numpy as np
from jax.extend.core import Effect, Jaxpr

if TYPE_CHECKING:
    from jax.experimental.mosaic import gpu as mgpu
    from jax.experimental.pallas import mosaic_gpu as plgpu
    from jax.extend.mlir import ir

_INTERPRETER_THREADS = 16  # more than any of our kernels simulates at once


def ref_type(*, write: bool) -> plgpu.RefType:
    """The type of a ref that is passed to `plgpu.inline_mgpu`.

    jax 0.12 refuses a kernel that may write to an input array, so a ref that is only read must say
    so. jax 0.11 has no such field, and no such check.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if hasattr(plgpu.RefType, "write"):
        return plgpu.RefType(write=write)  # type: ignore[call-arg]
    return plgpu.RefType()


def tma_descriptor(
    context: mgpu.LaunchContext,
    tensor: ir.Value,
    view: mgpu.MemRefTransform,
    box: tuple[int, ...],
    swizzle: int,
) -> ir.Value:
    """A pointer to a TMA tensor map. Mosaic's public API only builds one as part of a copy."""
    return context._get_tma_desc(tensor, (view,), None, box, swizzle, None)


def fragmented_array(
    registers: np.ndarray, layout: mgpu.FragmentedLayout, is_signed: bool | None
) -> mgpu.FragmentedArray:
    """An array made of a thread's registers. Mosaic has no public constructor that takes them."""
    from jax.experimental.mosaic import gpu as mgpu

    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)


@functools.cache
def remember_ptxas_version() -> None:
    """Mosaic starts ptxas to ask its version at each conversion of a bool, so at every `cond`."""
    with contextlib.suppress(ImportError, AttributeError):  # no CUDA plugin, or a later release
        from jax._src.lib.mosaic_gpu import _mosaic_gpu_ext as extension

        extension._get_ptxas_isa_version = functools.cache(extension._get_ptxas_isa_version)


def without_vma_checks() -> contextlib.AbstractContextManager[None]:
    """Turns off `shard_map`'s check of varying manual axes. Pallas has no switch for a kernel."""
    from jax._src.config import _check_vma

    return _check_vma(False)


def external_effects(effects: Iterable[Effect]) -> set[Effect]:
    """Leaves out the effect of refs that a function makes for itself, which lowering discharges."""
    from jax._src.core import InternalMutableArrayEffect

    return {effect for effect in effects if not isinstance(effect, InternalMutableArrayEffect)}


@functools.cache
def allow_remat_of_callbacks() -> None:
    """Lets `jax.checkpoint` differentiate an interpreted kernel.

    The interpreters run on ordered I/O callbacks, which it refuses because repeating them could
    be seen. Repeating a kernel cannot. JAX keeps one list of such effects for the whole process.
    """
    from jax._src import callback, effects

    effects.remat_allowed_effects.add_type(callback.OrderedIOEffect)
    effects.remat_allowed_effects.add_type(callback.IOEffect)


def without_hijax(jaxpr: Jaxpr) -> Jaxpr:
    """Expands high-level ("hijax") primitives, which jax 0.12 uses for some of its own functions.

    A primitive that holds a jaxpr cannot be lowered while that jaxpr has any, and neither can
    `custom_partitioning`.
    """
    from jax._src.interpreters import partial_eval

    return partial_eval.lower_jaxpr2(jaxpr) if jaxpr.is_high else jaxpr


def target_installed_libtpu() -> None:
    """Makes Pallas lower for the installed libtpu, as on a TPU host. For offline compiles.

    On other hosts JAX assumes the newest libtpu, and 0.12 then emits a version of Mosaic's IR that
    its own libtpu cannot read. After `import jax`, only that version check reads this flag.
    """
    from jax._src import cloud_tpu_init

    cloud_tpu_init.running_in_cloud_tpu_vm = True


def cudnn_attention() -> ModuleType:
    """JAX's cuDNN binding. The public wrapper rounds the LSE to 16 bits, and takes only BSND."""
    from jax._src.cudnn import fused_attention_stablehlo

    return fused_attention_stablehlo


@functools.cache
def patch_interpreter_threads() -> None:
    """Keeps Pallas's interpreters from deadlocking on a machine with few cores.

    They run each simulated thread as an XLA program whose barriers block inside callbacks. XLA may
    run those callbacks on its shared pool, which has one thread per core. Once all of them block,
    the simulated thread that would release them never runs. So these programs get their own pool.
    """
    from jax._src.pallas.mosaic.interpret import thread_map
    from jaxlib import xla_client

    with mock.patch.dict(os.environ, PJRT_NPROC=str(_INTERPRETER_THREADS)):
        client = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    device = client.devices()[0]  # type: ignore[attr-defined]
    run_thread = thread_map._run_jaxpr

    def run_on_own_pool(jaxpr: Jaxpr, *arguments: object) -> None:
        with jax.default_device(device):
            run_thread(jaxpr, *jax.device_get(arguments))

    thread_map._run_jaxpr = run_on_own_pool  # type: ignore[assignment]


@functools.cache
def patch_gpu_interpreter() -> None:
    """`patch_interpreter_threads`, and a wait for all devices before the check for leaked barriers.

    Without the wait, the first device to finish reports the others' live barriers as leaks.
    """
    from jax._src.pallas.mosaic_gpu.interpret.shared_memory import GPUSharedMemory

    patch_interpreter_threads()
    check = GPUSharedMemory.assert_no_barriers_allocated

    def check_once_all_are_done(memory: GPUSharedMemory) -> None:
        memory.barrier.wait()
        check(memory)

    GPUSharedMemory.assert_no_barriers_allocated = check_once_all_are_done  # type: ignore[method-assign, assignment]
