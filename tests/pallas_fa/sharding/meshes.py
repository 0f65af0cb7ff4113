"""Runs a function on a mesh of CPU devices, and says how its shards communicate."""

import re

import jax
import numpy as np
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
BATCH, HEADS, BOTH = P("data"), P(None, None, "model"), P("data", None, "model")
_COLLECTIVE = re.compile(r" (all-\w+(?:-all)?|collective-permute|reduce-scatter)(?:-start)?\(")


def make_mesh(data=AUTO, model=None, shape=(2, 4), devices=None):
    devices = np.reshape(devices or jax.devices("cpu")[: np.prod(shape)], shape)
    return Mesh(devices, ("data", "model"), axis_types=(data, model or data))


def place(mesh, arrays, specs):
    return jax.tree.map(lambda s, x: jax.device_put(x, NamedSharding(mesh, s)), specs, arrays)


def collectives(compiled):
    return set(_COLLECTIVE.findall(compiled.as_text()))


def run(function, *arguments, **options):
    """The results, and the kinds of collective in the program that gave them."""
    lowered = jax.jit(function, **options).lower(*arguments)
    compiled = lowered.compile({"xla_backend_optimization_level": 0})
    return compiled(*arguments), collectives(compiled)


def training_step(attend, static):
    """A function of a case's `arrays` that gives every output, with gradients if it can."""

    def step(arrays):
        others = {n: x for n, x in arrays.items() if n not in ("dout", "dlse")}
        primals = {n: others.pop(n) for n in ("q", "k", "v", "sinks", "bias") if n in others}

        def forward(primals):
            return attend(**primals, **others, **static, return_lse=True)

        if "dout" not in arrays:
            return dict(zip(("out", "lse"), forward(primals), strict=True))
        (out, lse), pull_back = jax.vjp(forward, primals)
        (gradients,) = pull_back((arrays["dout"], arrays["dlse"]))
        return {"out": out, "lse": lse} | {f"d{n}": x for n, x in gradients.items()}

    return step


def split_case(case):
    """A case's arrays and its static keywords."""
    given = {n: x for n, x in (vars(case) | case.keywords).items() if n != "keywords"}
    arrays = {n: x for n, x in given.items() if isinstance(x, np.ndarray)}
    return arrays, {n: x for n, x in case.keywords.items() if n not in arrays}
