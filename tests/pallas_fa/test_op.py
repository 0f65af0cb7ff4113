"""An op that states only its backends and its axes gets the rest from `_op`."""

import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_fa import _op

X, W = np.arange(24, dtype=np.float32).reshape(4, 6) / 24, np.arange(6, dtype=np.float32)


def plain(x, w):
    return jnp.cumsum(x * w, -1) ** 3


@pytest.fixture
def launches():
    return []


@pytest.fixture
def cubed_sums(monkeypatch, launches):
    for name in ("gpu", "xla"):

        def forward(power, x, w, interpret, name=name):
            launches.append((name, x.shape))
            return jnp.cumsum(x * w, -1) ** power

        monkeypatch.setitem(sys.modules, f"made_up_{name}", SimpleNamespace(forward=forward))
    axes = _op.by_axes(lambda *_: (("t.", "."), "t."))
    op = _op.Op("cubed_sums", {"gpu": "made_up_gpu", "xla": "made_up_xla"}, _op.Pass(axes))
    return lambda x, w, **more: op(3, x, w, backend="gpu", interpret=True, **more)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: f,
        lambda f: jax.jacfwd(f, 1),
        lambda f: jax.grad(lambda x, w: f(x, w).sum(), (0, 1)),
        lambda f: lambda x, w: jax.vmap(f, (None, 1))(x, np.stack([w, 2 * w], 1)),
    ],
)
def test_transforms_agree_with_plain_jax(cubed_sums, launches, transform):
    found, expected = (transform(f)(X, W) for f in (cubed_sums, plain))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), found, expected)
    assert ("gpu", X.shape) in launches


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_device_launches_on_its_shard(cubed_sums, launches, kind):
    mesh = Mesh(np.array(jax.devices("cpu")[:2]), ("data",), axis_types=(kind,))
    with jax.set_mesh(mesh):
        found = cubed_sums(jax.device_put(X, NamedSharding(mesh, P("data"))), W)
    np.testing.assert_allclose(found, plain(X, W), rtol=1e-5)
    assert launches[-1] == ("gpu", (2, 6))


def test_a_trivial_call_launches_no_kernel(cubed_sums, launches):
    assert cubed_sums(X[:0], W, trivial=True).shape == (0, 6)
    assert {name for name, _ in launches} == {"xla"}
