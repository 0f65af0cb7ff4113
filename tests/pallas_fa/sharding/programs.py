"""Sharded programs for the Pallas kernels, lowered from shapes alone."""

import functools

import jax
import jax.numpy as jnp
from jax import P
from jax.sharding import NamedSharding

import pallas_fa
from tests.pallas_fa.sharding.meshes import AUTO, BATCH, BOTH, EXPLICIT, collectives, make_mesh

MODES = ("auto", "explicit", "shard_map")
SHAPE, SHARD = (4, 256, 6, 128), (2, 256, 3, 128)
LOGITS, ROUTED_SHARD = (512, 128), (256, 8)


def on_mesh(devices, mode, function, shape, spec):
    """`function` of one bfloat16 array, traced on a 2x2 mesh."""
    mesh = make_mesh(EXPLICIT if mode == "explicit" else AUTO, shape=(2, 2), devices=devices)
    if mode == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
    x = jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))
    return jax.jit(function).trace(x)


def with_gradient(function, x):
    out, pull_back = jax.vjp(function, x)
    return out, pull_back(out)


def attention(backend, mode, devices):
    def attend(x):
        return pallas_fa.flash_attention(x, x, x, causal=True, backend=backend)

    return on_mesh(devices, mode, functools.partial(with_gradient, attend), SHAPE, BOTH)


def router(backend, mode, devices):
    def weights(x):
        return pallas_fa.route(x, None, 8, backend=backend)[0]

    return on_mesh(devices, mode, functools.partial(with_gradient, weights), LOGITS, BATCH)


def ring(backend, mode, devices):
    def attend(x):
        options = {"axis_name": "model", "causal": True, "backend": backend}
        return pallas_fa.context_parallel_attention(x, x, x, **options)

    step = functools.partial(with_gradient, attend)
    return on_mesh(devices, mode, step, (4, 512, 1, 128), P("data", "model"))


def projected(backend, mode, devices, batch="data", heads="model"):
    """Nothing states q's sharding here: only those of the activations and weights that make it."""
    mesh = make_mesh(shape=(2, 2), devices=devices)

    def attend(x, weight):
        q = jnp.einsum("bse,end->bsnd", x, weight)
        return pallas_fa.flash_attention(q, q, q, backend=backend)

    def array(shape, *spec):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, P(*spec)))

    layer = jax.jit(attend, out_shardings=NamedSharding(mesh, P(batch, None, heads)))
    return layer.trace(array((4, 256, 128), batch), array((128, 8, 128), None, heads))


def data_parallel(*arguments):
    return projected(*arguments, heads=None)


def tensor_parallel(*arguments):
    return projected(*arguments, batch=None)


class Checked:
    """A lowered program that fails to compile unless it has the kernel and just `expected`."""

    def __init__(self, program, backend, mode, expected, devices):
        self.lowered, self.expected = program(backend, mode, devices).lower(), expected
        self.kernel = {"tpu": "tpu_custom_call", "gpu": "mosaic_gpu"}[backend]

    def compile(self):
        compiled = self.lowered.compile()
        assert self.kernel in compiled.as_text(), "no Pallas kernel"
        assert collectives(compiled) == self.expected, f"collectives: {collectives(compiled)}"
        return compiled
