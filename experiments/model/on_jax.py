"""A worker that compiles or times `examples/qwen`, on pallas_fa or without it."""

import collections
import dataclasses
import functools
import importlib.metadata
import operator
import pickle
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import serialize_executable

from examples.pages import Pages
from examples.qwen import checkpoint, model
from examples.qwen.checkpoint import Config, Weights
from experiments.bench import worker
from experiments.model import job as shared
from experiments.model import without_us
from experiments.model.job import Job, Measured, Shape

type Run = Callable[[], jax.Array]

# Each op's words in a kernel's name, or in a fusion's scopes. The first op that is found counts.
_OPS = {
    "dense matmuls": "projection head nvjet cutlass gemm gemv",
    "convolution": "convolution",
    "attention": "attention cudnn",
    "delta rule": "delta",
    "router": "route",
    "experts": "moe ragged",
    "norms": "norm",
    "rotary": "rotary",
    "loss": "loss",
    "update": "update",
}
_loaded: list[Callable[[str], Measured]] = []


def _config(job: Job) -> Config:
    return Config(**job.config)


def _random(noise: jax.Array, recipe: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    start, scale, shift = recipe
    index = (jnp.arange(np.prod(shape), dtype=jnp.uint32) + start.astype(jnp.uint32)) % noise.size
    return (noise[index] * scale + shift).astype(dtype).reshape(shape)


def weights_maker(job: Job) -> Callable[..., Weights]:
    """One program for each kind of layer makes its weights on the device, from the noise."""
    config = _config(job)
    bare = dataclasses.replace(config, layer_types=())

    def shapes(kind: str | None) -> checkpoint.Shapes:
        return checkpoint.layer_shapes(config, kind) if kind else checkpoint.shapes(bare)

    @functools.partial(jax.jit, static_argnums=0)
    def part(kind: str | None, noise: jax.Array, recipes: Weights) -> Weights:
        made = {
            name: _random(noise, recipes[name], shape, checkpoint.dtype_of(name, job.dtype))
            for name, shape in shapes(kind).items()
        }
        return (
            checkpoint.arrange_layer(made) if kind else checkpoint.arrange(bare, made.__getitem__)
        )

    def make(noise: jax.Array, call: Any = operator.call) -> Weights:
        def named(kind: str | None, prefix: str) -> Weights:
            recipes = {x: np.array(job.recipes[prefix + x], np.float32) for x in shapes(kind)}
            return call(part, kind, noise, recipes)

        layers = [named(kind, f"model.layers.{i}.") for i, kind in enumerate(config.layer_types)]
        return named(None, "") | {"layers": layers}

    return make


def _pages(job: Job, shape: Shape) -> Pages:
    """Without us, a sequence's cache is one array."""
    longest = shape.cached + shape.new * shape.steps
    pages = Pages([longest] * shape.batch, model.PAGE_SIZE if job.contender == "ours" else longest)
    if shape.cached:
        pages.append([shape.cached] * shape.batch)
    return pages


def _caches(job: Job, shape: Shape) -> list[model.Cache]:
    """Their shapes."""
    given = _config(job), _pages(job, shape), shape.batch, job.dtype
    return jax.eval_shape(lambda: model.empty_caches(*given))


def _tokens(job: Job, shape: Shape) -> np.ndarray:
    sizes = (shape.batch, shape.new + 1) if job.trains else (shape.steps, shape.batch * shape.new)
    return shared.tokens(job.config["vocab_size"], *sizes)


def lower(job: Job, shape: Shape) -> Any:
    if job.contender != "ours":
        vars(model)["pallas_fa"] = without_us
    weights, tokens = jax.eval_shape(weights_maker(job), shared.noise()), _tokens(job, shape)
    if job.trains:
        return model.train_step.lower(_config(job), weights, tokens, shared.RATE)
    step = _pages(job, shape).append([shape.new] * shape.batch)
    given = weights, _caches(job, shape), tokens[0], step, jnp.arange(shape.batch)
    return model.advance.lower(_config(job), *given, max_seqlen_q=shape.new)


def scopes(program: Any) -> dict[str, str]:
    """Of each fusion, by its kernel's name."""
    named = re.findall(r'%(\S+) = .* fusion\(.*op_name="([^"]*)/', program.as_text())
    return {re.sub(r"\W", "_", name): path for name, path in named}


def op_of(kernel: str, scopes: dict[str, str]) -> str:
    text = scopes.get(kernel, kernel.replace("update_slice", ""))
    return next(
        (op for op, words in _OPS.items() if any(x in text for x in words.split())), "other"
    )


def build(job: Job, row: str, file: Path) -> dict[str, str]:
    program = lower(job, job.rows[row]).compile()
    file.write_bytes(pickle.dumps((serialize_executable.serialize(program), scopes(program))))
    uses_tokamax = job.contender != "ours" and jax.default_backend() == "gpu"
    return {"tokamax": importlib.metadata.version("tokamax")} if uses_tokamax else {}


@functools.partial(jax.jit, static_argnums=1)
def _filled(noise: jax.Array, like: jax.ShapeDtypeStruct, scale: float) -> jax.Array:
    return _random(noise, jnp.array([0, scale, 0]), like.shape, like.dtype)


def start(job: Job, shape: Shape, program: Any, weights: Weights) -> Run:
    """A run returns its last logits, or its loss."""
    tokens, slots, noise = _tokens(job, shape), jnp.arange(shape.batch), jnp.asarray(shared.noise())
    like = [] if job.trains else _caches(job, shape)
    caches = jax.tree.map(lambda x: _filled(noise, x, 0.1 * bool(shape.cached)), like)

    def train() -> jax.Array:
        nonlocal weights
        loss, weights = program(weights, tokens, shared.RATE)
        return loss.block_until_ready()

    def infer() -> jax.Array:
        nonlocal caches
        pages = _pages(job, shape)
        for new in tokens:
            step = pages.append([shape.new] * shape.batch)
            logits, caches = program(weights, caches, new, step, slots)
            chosen = logits.argmax(-1)
        chosen.block_until_ready()
        return logits

    return train if job.trains else infer


def launches(run: Run) -> list[tuple[str, float]]:
    """Each one's kernel and milliseconds."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    planes = (plane for plane in data.planes if plane.name.startswith("/device:GPU"))
    events = (x for plane in planes for line in plane.lines for x in line.events)
    return [(x.name, x.duration_ns / 1e6) for x in events]


def load(job: Job, files: dict[str, Path]) -> dict[str, str]:
    """Takes next to none of the card's memory."""
    importlib.import_module("jax.experimental.mosaic.gpu")  # which tells XLA of such kernels
    stored = {row: pickle.loads(file.read_bytes()) for row, file in files.items()}
    restore: Any = serialize_executable.deserialize_and_load
    programs = {
        row: restore(*x, execution_devices=jax.devices()[:1]) for row, (x, _) in stored.items()
    }

    # What makes the data is compiled now, and not while the card is held.
    make_weights, noise = weights_maker(job), jnp.asarray(shared.noise())
    make_weights(noise, lambda f, *given: f.lower(*given).compile().out_info)
    for shape in [] if job.trains else job.rows.values():
        jnp.zeros((shape.batch, job.config["vocab_size"]), job.dtype).argmax(-1)
        for like in set(jax.tree.leaves(_caches(job, shape))):
            _filled.lower(noise, like, 0.0).compile()

    weights = functools.cache(lambda: make_weights(noise))

    def one(row: str) -> Measured:
        shape, profile = job.rows[row], collections.defaultdict[str, float](float)
        run = start(job, shape, programs[row], weights())
        result = np.asarray(run()).ravel()[: shared.COMPARED].astype(float).tolist()
        times = shared.timed(run, shape)
        for kernel, ms in launches(run):
            profile[op_of(kernel, stored[row][1])] += ms / shape.steps
        peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
        return {"ms": times, "result": result, "profile": dict(profile), "peak_bytes": peak}

    _loaded.append(one)
    return {"device": jax.devices()[0].device_kind}


def measure(row: str) -> Measured:
    return _loaded[0](row)


if __name__ == "__main__":
    worker.serve(globals(), lambda: None)
