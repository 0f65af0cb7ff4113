"""The model of `in_torch` in JAX. A fault is in layer 1."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np

import lab

LAYERS, HEADS = 3, 2
PARTS = ("norm", "attn.q", "attn.k", "attn.v", "attn.o", "up", "down")


def load(file, dtype):
    tensors = {
        name.removesuffix(".weight"): jnp.asarray(x, dtype) for name, x in np.load(file).items()
    }
    layers = {x: jnp.stack([tensors[f"layers.{i}.{x}"] for i in range(LAYERS)]) for x in PARTS}
    return {"embed": tensors["embed"], "head": tensors["head"], "layers": layers}


def attend(q, k, v, scale=None):
    heads = (x.reshape(*x.shape[:-1], HEADS, -1) for x in (q, k, v))
    return jax.nn.dot_product_attention(*heads, is_causal=True, scale=scale).reshape(q.shape)


def block(x, w, i, fault=None, is_indexed=True):
    def tap(path, x, **options):
        return lab.tap("layers.{}" + path, x, *[i] * is_indexed, **options)

    def planted(name, right, wrong):
        return jnp.where(i == 1, wrong, right) if fault == name else right

    wide = x.astype(jnp.float32)
    h = (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)
    h = tap(".norm", h * planted("norm", w["norm"], 1 + w["norm"]))
    q, k, v = (tap(f".attn.{n}", h @ w[f"attn.{n}"].T) for n in "qkv")
    out = tap(".attn.o", planted("scale", attend(q, k, v), attend(q, k, v, 1.0)), input=True)
    x += tap(".attn", tap(".attn.o", out @ w["attn.o"].T))
    h = jnp.tanh(tap(".up", x @ w["up"].T))
    h = planted("gradient", h, 2 * h - jax.lax.stop_gradient(h))
    down = lab.tap("layers.{}.down.weight", w["down"], i)
    down = planted("parameter", down, jax.lax.stop_gradient(down))
    h = tap(".down", h @ down.T)
    return tap("", x + (jax.lax.stop_gradient(h) if fault == "cut" else h))


def model(weights, input_ids, **options):
    return from_embedded(weights, lab.tap("embed", weights["embed"][input_ids]), **options)


def from_embedded(weights, x, wrap=lambda f: f, **options):
    layer = wrap(functools.partial(block, **options))
    layers = weights["layers"], jnp.arange(LAYERS)
    x, _ = jax.lax.scan(lambda x, own: (layer(x, *own), None), x, layers)
    return x @ weights["head"].T


def port(input_ids):
    return model(load(os.environ["PORT_WEIGHTS"], jnp.bfloat16), input_ids)
