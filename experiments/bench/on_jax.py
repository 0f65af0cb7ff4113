"""A worker for JAX contenders. Many compile, from shapes alone; one loads and times their files."""

import dataclasses
import importlib
import importlib.metadata
import itertools
import math
import pickle
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable
from jax.experimental.mosaic.gpu import profiler

from experiments.bench import worker
from experiments.bench.case import PERIOD, Inputs, Job, Normal, sample

type Leaves = list[jax.Array]

_UNTUNED = {"xla_gpu_autotune_level": 0}  # for what is not timed
loaded: dict[str, Callable[[], Any]] = {}  # what the timers call, by name


@dataclasses.dataclass
class _Program:
    """A contender as three functions of flat lists, since a pytree may not survive pickling."""

    job: Job
    inputs: Inputs

    def arrange(self, sent: dict[str, jax.Array]) -> tuple[Leaves, list[Leaves]]:
        assert callable(self.job.contender.make)
        self.entry = self.job.contender.make(self.job.options, arrays(self.inputs, sent))
        cycle = [[each] for each in self.entry.cycle] or [[]]
        self.given: Any = jax.tree.structure([*self.entry.arguments, *cycle[0]])
        return jax.tree.leaves(self.entry.arguments), [jax.tree.leaves(each) for each in cycle]

    def call(self, leaves: Leaves) -> Leaves:
        self.returned: Any
        leaves, self.returned = jax.tree.flatten(self.entry.call(*self.given.unflatten(leaves)))
        return leaves

    def restore(self, leaves: Leaves) -> Leaves:
        results = map(sample, jax.tree.leaves(self.entry.restore(self.returned.unflatten(leaves))))
        return [x.astype(jnp.float32) if x.itemsize < 4 else x for x in results]


def to_send(inputs: Inputs) -> dict[str, np.ndarray]:
    return {name: x.noise(name) if isinstance(x, Normal) else x for name, x in inputs.items()}


def arrays(inputs: Inputs, sent: Mapping[str, Any] | None = None) -> dict[str, jax.Array]:
    made = {name: jnp.asarray(x) for name, x in (sent or to_send(inputs)).items()}
    for name, x in inputs.items():
        if isinstance(x, Normal):
            index = jnp.arange(math.prod(x.shape), dtype=jnp.uint32) % PERIOD
            made[name] = made[name].astype(x.dtype)[index].reshape(x.shape)
    return made


def prepare(job: Job) -> dict[str, Any]:
    program, package = _Program(job, job.inputs()), job.contender.package
    arrange = jax.jit(program.arrange).lower(to_send(program.inputs)).compile(_UNTUNED)
    fixed, cycle = arrange.out_info
    start = time.perf_counter()
    call = jax.jit(program.call).lower(fixed + cycle[0]).compile()
    compile_s, memory = time.perf_counter() - start, call.memory_analysis()
    restore = jax.jit(program.restore).lower(call.out_info).compile(_UNTUNED)
    compiled = [serialize_executable.serialize(each) for each in (arrange, call, restore)]
    job.compiled_file.write_bytes(pickle.dumps(compiled))
    assert memory is not None
    return {
        "compile_s": compile_s,
        "input_bytes": memory.argument_size_in_bytes,
        "output_bytes": memory.output_size_in_bytes,
        "peak_bytes": memory.output_size_in_bytes + memory.temp_size_in_bytes,
        "versions": {package: importlib.metadata.version(package)} if package else {},
    }


def load(name: str, job: Job) -> dict[str, Any]:
    if job.contender.registers:
        importlib.import_module(job.contender.registers)
    arrange, call, restore = (
        serialize_executable.deserialize_and_load(
            code, given, returned, execution_devices=jax.devices()[:1]
        )
        for code, given, returned in pickle.loads(job.compiled_file.read_bytes())
    )
    fixed, cycle = arrange(to_send(job.inputs()))
    arguments = itertools.cycle([fixed + each for each in cycle])
    loaded[name] = lambda: call(next(arguments))
    return {"results": jax.device_get(restore(loaded[name]()))}


def unload() -> None:
    loaded.clear()


def device_times(name: str, count: int) -> list[float]:
    def call() -> None:
        jax.block_until_ready(loaded[name]())

    vars(call).update(lower=call, trace=call)  # or the profiler would put it in a jit
    _, milliseconds = profiler.Cupti(finalize=False).measure(call, iterations=count)()
    return [1e3 * each for each in milliseconds]


def wall_time(name: str, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        results = loaded[name]()
    jax.block_until_ready(results)
    return time.perf_counter() - start


def device() -> str:
    if jax.default_backend() == "gpu":  # the profiler's first start is slow
        profiler.Cupti(finalize=False).measure(jnp.negative)(np.float32(1))
    return jax.devices()[0].device_kind


if __name__ == "__main__":
    worker.serve(globals(), lambda: jax.device_put(np.ones(1)).block_until_ready())
