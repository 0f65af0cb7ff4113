"""`lab.tap` and `lab.replay`."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lab
from lab.compare.rows import compare_case
from npu_runner.signoff.cases import Golden
from npu_runner.store import Store
from tests.lab.ports import in_jax


@pytest.fixture(scope="module")
def weights(folder):
    return in_jax.load(folder / "weights.npz", jnp.bfloat16)


def verdicts(store):
    rows = (x for name in Store(store).case_names() for x in compare_case(Store(store), name))
    return {row["module"]: row["verdict"] for row in rows}


def departing(store):
    return [module for module, x in verdicts(store).items() if x not in ("pass", "skipped")]


def jitted(weights, **options):
    return jax.jit(lambda input_ids: in_jax.model(weights, input_ids, **options))


@pytest.mark.parametrize("is_indexed", [True, False])
@pytest.mark.parametrize(
    ("fault", "blamed"), [(None, []), ("norm", ["layers.1.norm"]), ("scale", ["layers.1.attn"])]
)
def test_under_jit_and_scan_a_fault_shows_once(store, weights, fault, blamed, is_indexed):
    lab.replay(store, jitted(weights, fault=fault, is_indexed=is_indexed))
    assert departing(store) == blamed
    assert [x for x, verdict in verdicts(store).items() if verdict == "skipped"] == ["head"]


def test_a_branch_whose_gradient_is_cut_off_fails_at_its_parent(with_gradients, weights):
    lab.replay(with_gradients, jitted(weights, fault="cut"))
    assert departing(with_gradients) == [f"layers.{i}" for i in range(in_jax.LAYERS)]


def test_a_gradient_that_is_cut_off_after_a_scan_fails_at_the_model(with_gradients, weights):
    def port(input_ids):
        return jax.lax.stop_gradient(in_jax.model(weights, input_ids))

    lab.replay(with_gradients, jax.jit(port))
    assert departing(with_gradients) == ["Net"]


def test_with_no_jit_and_under_vmap(store, weights):
    def eager(input_ids):
        x = weights["embed"][input_ids]
        for i in range(in_jax.LAYERS):
            x = in_jax.block(x, jax.tree.map(lambda w, i=i: w[i], weights["layers"]), i, "norm")
        return x @ weights["head"].T

    for port in (eager, jax.jit(lambda input_ids: jax.vmap(eager)(input_ids))):
        lab.replay(store, port)
        assert departing(store) == ["layers.1.norm"]


def test_outside_a_replay_a_tap_leaves_no_trace(store, weights):
    port, ids = jitted(weights, fault="norm"), jnp.zeros((2, 12), jnp.int32)
    before = port(ids)  # what it compiles must not stand in for the replay's program
    lab.replay(store, port)
    assert departing(store) == ["layers.1.norm"]
    assert "callback" not in port.lower(ids).as_text() and (port(ids) == before).all()
    assert lab.tap("anything", ids) is ids
    loaded = "import sys; from lab import tap; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", loaded]).returncode == 0


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_port_that_is_sharded_under_jit(store, weights, kind):
    mesh = jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu")[:2])

    def port(input_ids):
        x = jax.device_put(weights["embed"][input_ids], NamedSharding(mesh, P("data")))
        with jax.set_mesh(mesh):
            return jax.jit(in_jax.from_embedded, static_argnames="fault")(weights, x, fault="norm")

    lab.replay(store, port)
    assert departing(store) == ["layers.1.norm"]


@pytest.mark.parametrize(("check_vma", "factor"), [(True, 1), (False, 1), (True, 2)])
def test_tensor_parallel_layers_under_shard_map(with_gradients, weights, check_vma, factor):
    mesh = jax.make_mesh(
        (2, 2), ("data", "model"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")[:4]
    )

    def layer(x, numbered):
        w, i = numbered
        h = x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6) * w["norm"]
        h = in_jax.attend(*(h @ w[f"attn.{name}"].T for name in "qkv")) @ w["attn.o"].T
        x += lab.tap("layers.{}.attn", h, i, spec=P("data"))
        h = lab.tap("layers.{}.up", x @ w["up"].T, i, spec=P("data", None, "model"))
        h = jax.lax.psum(jnp.tanh(h) @ w["down"].T, "model") * jnp.where(i == 1, factor, 1)
        x += lab.tap("layers.{}.down", h, i, spec=P("data"))
        return lab.tap("layers.{}", x, i, spec=P("data")), None

    def model(layers, x):
        return jax.lax.scan(layer, x, (layers, jnp.arange(in_jax.LAYERS)))[0] @ weights["head"].T

    split = dict.fromkeys(in_jax.PARTS, P()) | {
        "up": P(None, "model"),
        "down": P(None, None, "model"),
    }
    specs = {"in_specs": (split, P("data")), "out_specs": P("data")}
    model = jax.jit(jax.shard_map(model, mesh=mesh, check_vma=check_vma, **specs))
    lab.replay(
        with_gradients, lambda input_ids: model(weights["layers"], weights["embed"][input_ids])
    )
    assert departing(with_gradients)[:1] == ["layers.1.down"] * (factor == 2)


@pytest.mark.parametrize(
    ("options", "blamed"),
    [
        ({"wrap": jax.remat, "is_indexed": False}, []),
        ({"fault": "gradient"}, ["layers.1"]),
        ({"fault": "parameter"}, ["layers.1.down"]),
    ],
)
def test_gradients(with_gradients, weights, options, blamed):
    lab.replay(with_gradients, jitted(weights, **options))
    assert departing(with_gradients) == blamed


def test_a_tap_that_cannot_be_judged_is_refused(store, weights):
    x = weights["embed"][Golden(store).inputs()["input_ids"]]

    def in_a_loop(x):
        return jax.lax.scan(lambda x, _: (lab.tap("layers.0", x), None), x, length=3)[0]

    for port, says in (
        (lambda: lab.tap("layers.0.atn", x), r"like layers.0.attn"),
        (lambda: in_a_loop(x), r"more often .* as \{\}"),
        (lambda tokens: x, "gets input_ids by name, and is missing .* 'tokens'"),
        (lambda cache: x, r"must return \(result, cache\)"),
    ):
        with pytest.raises(ValueError, match=says):
            lab.replay(store, port)
    assert set(verdicts(store).values()) == {"skipped"}
    with pytest.warns(UserWarning, match="embed never ran"):
        lab.replay(store, jax.jit(lambda: [lab.tap("embed", x), x][1]))
    assert departing(store) == ["Net"]


def test_a_port_that_raises_leaves_no_earlier_pass(store, weights):
    lab.replay(store, jitted(weights))
    with pytest.raises(ZeroDivisionError):
        lab.replay(store, lambda: 1 / 0)
    assert set(verdicts(store).values()) == {"missing", "failed"}
