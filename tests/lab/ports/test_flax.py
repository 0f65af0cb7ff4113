"""Flax's modules are tapped by their paths. These ports fuse q, k and v, and rename `attn`."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

import lab
from lab.compare.rows import compare_case
from npu_runner.store import Store
from tests.lab.ports import in_jax
from tests.lab.ports.test_taps import departing, verdicts

NAMES = {"mixer": "attn", "qkv": ["q", "k", "v"]}


def dense(name, width=32):
    return linen.Dense(width, use_bias=False, name=name)


class LinenMixer(linen.Module):
    @linen.compact
    def __call__(self, x):
        return dense("o")(in_jax.attend(*jnp.split(dense("qkv", 96)(x), 3, -1)))


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _=None):
        x += LinenMixer(name="mixer")(linen.RMSNorm(name="norm")(x))
        return x + dense("down")(jnp.tanh(dense("up")(x))), None


class LinenNet(linen.Module):
    scans: bool

    @linen.compact
    def __call__(self, input_ids):
        x = linen.Embed(48, 32, name="embed")(input_ids)
        if self.scans:
            scan = linen.scan(linen.remat(LinenBlock), variable_axes={"params": 0}, length=3)
            x, _ = scan(name="layers")(x, None)
        for i in range(0 if self.scans else 3):
            x, _ = LinenBlock(name=f"layers_{i}")(x)
        return dense("head", 48)(x)


class Leaf(nnx.Module):
    def __init__(self, weights):
        ((self.kind, weight),) = weights.items()
        setattr(self, self.kind, nnx.Param(weight))

    def __call__(self, x):
        if self.kind == "scale":
            return x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6) * self.scale[...]
        return x @ self.kernel[...] if self.kind == "kernel" else self.embedding[...][x]


class NnxMixer(nnx.Module):
    def __init__(self, w):
        self.qkv, self.o = Leaf(w["qkv"]), Leaf(w["o"])

    def __call__(self, x):
        return self.o(in_jax.attend(*jnp.split(self.qkv(x), 3, -1)))


class NnxBlock(nnx.Module):
    def __init__(self, w):
        self.mixer = NnxMixer(w["mixer"])
        self.norm, self.up, self.down = (Leaf(w[name]) for name in ("norm", "up", "down"))

    def __call__(self, x):
        x += self.mixer(self.norm(x))
        return x + self.down(jnp.tanh(self.up(x)))


class NnxNet(nnx.Module):
    def __init__(self, w):
        self.embed, self.head, self.scans = Leaf(w["embed"]), Leaf(w["head"]), "layers" in w
        blocks = [NnxBlock(x) for name, x in w.items() if name.startswith("layers")]
        self.layers = blocks[0] if self.scans else nnx.List(blocks)

    def logits(self, input_ids):
        x = self.embed(input_ids)
        if self.scans:
            x = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
                x, self.layers
            )
        for layer in () if self.scans else self.layers:
            x = layer(x)
        return self.head(x)


def parameters(folder, scans, factor):
    weights = in_jax.load(folder / "weights.npz", jnp.float32)
    kernels = {name: {"kernel": x.mT} for name, x in weights["layers"].items()}
    qkv = jnp.concatenate([kernels[f"attn.{x}"]["kernel"] for x in "qkv"], -1)
    layers = {name: kernels[name] for name in ("up", "down")}
    layers["norm"] = {"scale": weights["layers"]["norm"]}
    layers["mixer"] = {"qkv": {"kernel": qkv.at[1, :, 32:64].mul(factor)}, "o": kernels["attn.o"]}
    each = {f"layers_{i}": jax.tree.map(lambda x, i=i: x[i], layers) for i in range(3)}
    ends = {"embed": {"embedding": weights["embed"]}, "head": {"kernel": weights["head"].T}}
    return ends | ({"layers": layers} if scans else each)


@pytest.mark.parametrize("scans", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize("api", ["linen", "nnx"])
def test_every_module_is_judged_with_no_edit(folder, store, with_gradients, api, scans):
    def port(factor):
        w = parameters(folder, scans, factor)
        if api == "linen":
            return jax.jit(lambda input_ids: LinenNet(scans).apply({"params": w}, input_ids))
        return lambda input_ids: nnx.jit(NnxNet.logits)(NnxNet(w), input_ids)

    original = Leaf.__call__
    lab.replay(store, port(1.01), names=NAMES)
    assert departing(store) == ["layers.1.attn.k"]
    lab.replay(with_gradients, port(1), names=NAMES)
    assert set(verdicts(with_gradients).values()) == {"pass"}
    assert Leaf.__call__ is original
    rows = (compare_case(Store(with_gradients), x)[0] for x in Store(with_gradients).case_names())
    assert sum("grad(self.weight)" in row["ratios"] for row in rows) == 3 * 7 + 2
