"""How the two ops are sharded and differentiated.

The logical axes are t (tokens), e (experts) and i (their width), and k and n for a grouped matmul.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import custom_vjp_primal_tree_values

from pallas_fa import _op, backends, sharding
from pallas_fa._op import Call, Launch
from pallas_fa.moe import limits
from pallas_fa.moe.problem import Activation, Gradients, Layer, Matrices, Product

BACKENDS = {"gpu": "pallas_fa.moe.gpu", "xla": "pallas_fa.moe.xla"}
CHECKPOINT_NAMES = ("pallas_fa_moe_out", "pallas_fa_moe_hidden")


class Spec(NamedTuple):
    activation: Activation
    # The pre-activation is in one device's order. On automatic mesh axes the two passes are
    # partitioned apart, and may not agree on that order, so the backward pass computes it again.
    recomputes: bool = False


class Starts(NamedTuple):
    """Where each piece that a mesh may cut off starts. A shard learns from these which it is."""

    experts: Array
    width: Array


def _labels(matrices: Matrices, labels: str) -> Any:
    if matrices.scale is None:
        return Matrices(labels)  # type: ignore[arg-type]
    pairs = zip(labels, matrices.scale.shape, strict=True)
    return Matrices(labels, "".join(c if size > 1 else "." for c, size in pairs))  # type: ignore[arg-type]


def _if(array: Array | None, labels: str) -> Any:
    return None if array is None else labels


def _shard_layer(results: Callable[[Layer], Any], *rest: str, recomputes: bool) -> _op.Shard:
    def shard(launch: Launch, spec: Spec, layer: Layer, *_: Any) -> sharding.Op:
        def on_shard(split: sharding.Split, layer: Layer, starts: Starts, *own: Array) -> Any:
            if "e" in split:
                layer = layer._replace(indices=layer.indices - starts.experts[0])
            if "i" in split and layer.b_out is not None:  # one shard adds it
                layer = layer._replace(b_out=jnp.where(starts.width[0] == 0, layer.b_out, 0))
            own_spec = spec._replace(recomputes=recomputes and bool(split))
            return launch(own_spec, layer, Starts(*(x - x[0] for x in starts)), *own)

        w_in = tuple(_labels(w, "e..i") for w in layer.w_in)
        biases = _if(layer.b_in, "e.i"), _if(layer.b_out, "e..")
        labels: Any = Layer(_labels(layer.w_out, "ei.."), w_in, "t.", "t.", "t.", *biases)  # type: ignore[arg-type]
        return sharding.Op(on_shard, (labels, Starts("e", "i"), *rest), results(labels))  # type: ignore[arg-type]

    return shard


def _forward(module: ModuleType, spec: Spec, layer: Layer, _: Starts, *, interpret: bool) -> Array:
    return module.forward(spec.activation, layer, False, interpret)[0]


def _saving(module: ModuleType, spec: Spec, layer: Layer, _: Starts, *, interpret: bool) -> Any:
    y, hidden = module.forward(spec.activation, layer, not spec.recomputes, interpret)
    shape = layer.indices.size, 2, layer.w_out.values.shape[1]
    return y, jnp.full(shape, jnp.nan, y.dtype) if hidden is None else hidden


def _backward(
    module: ModuleType,
    spec: Spec,
    layer: Layer,
    _: Starts,
    hidden: Array,
    dy: Array,
    *,
    interpret: bool,
) -> Gradients:
    if spec.recomputes:
        hidden = module.forward(spec.activation, layer, True, interpret)[1]
    return module.backward(spec.activation, layer, hidden, dy, interpret)


def _gradient_labels(labels: Layer) -> Gradients:
    w_in = tuple(w.values for w in labels.w_in)
    return Gradients(labels.w_out.values, w_in, labels.x, labels.weights, labels.b_in)


def _layer_unsupported(backend: str, spec: Spec, layer: Layer, *_: object) -> str | None:
    return limits.of_layer(spec.activation, layer) if backend == "gpu" else None


_FORWARD = _op.Pass(_shard_layer(lambda _: "t.", recomputes=False), _layer_unsupported, _forward)
_SAVING = _op.Pass(
    _shard_layer(lambda _: ("t.", "t.i"), recomputes=True), _layer_unsupported, _saving
)
_BACKWARD = _op.Pass(
    _shard_layer(_gradient_labels, "t.i", "t.", recomputes=True), _layer_unsupported, _backward
)


def _refuse_8_bits(name: str, *matrices: Matrices) -> None:
    if any(w.scale is not None for w in matrices):
        raise ValueError(
            f"{name} has no gradient with int8 or FP8 weights; multiply them by their scales first"
        )


def _layer_fwd(call: Call, *primals: Any) -> tuple[Array, Any]:
    layer, starts = custom_vjp_primal_tree_values(primals)
    _refuse_8_bits("moe", layer.w_out, *layer.w_in)
    y, hidden = map(checkpoint_name, call.launch(_SAVING, layer, starts), CHECKPOINT_NAMES)
    return y, (layer, starts, hidden)


def _layer_bwd(call: Call, residuals: tuple[Layer, Starts, Array], dy: Any) -> tuple[Layer, None]:
    layer, dy = residuals[0], _op.instantiate(dy)
    d: Gradients = call.launch(_BACKWARD, *residuals, dy)
    d_weights, d_b_out = d.weights, None
    if layer.b_out is not None:
        with backends.own_settings():
            share, d_b_out = _b_out_gradients(layer, layer.b_out[:, 0], dy)
        d_weights, d_b_out = d_weights + share, d_b_out.astype(layer.b_out.dtype)[:, None]
    return Layer(
        Matrices(d.w_out),
        tuple(map(Matrices, d.w_in)),
        d.x,
        d_weights.astype(layer.weights.dtype),
        None,  # type: ignore[arg-type]
        None if d.b_in is None or layer.b_in is None else d.b_in.astype(layer.b_in.dtype),
        d_b_out,
    ), None


def _b_out_gradients(layer: Layer, b_out: Array, dy: Array) -> tuple[Array, Array]:
    """Its share of the routing weights' gradient, and its own. Both take one small matmul."""
    chosen = layer.indices[..., None] == jnp.arange(len(b_out))
    dy = jnp.where(chosen.any((1, 2))[:, None], dy, 0).astype(jnp.float32)
    gates = jnp.where(chosen, layer.weights.astype(jnp.float32)[..., None], 0).sum(1)
    # With 16-bit results, the tensor cores' rounding of float32 operands does not show.
    dot = functools.partial(
        jnp.dot, precision="highest" if layer.x.dtype == jnp.float32 else "high"
    )
    products = dot(dy, b_out.astype(jnp.float32).T)
    return jnp.where(chosen, products[:, None], 0).sum(2), dot(gates.T, dy)


MOE = _op.Op("moe", BACKENDS, _FORWARD, vjp=(_layer_fwd, _layer_bwd))


def _product_labels(product: Product) -> Product:
    return Product(_labels(product.w, "ek.n"), ".k", ".", _if(product.x_scale, ".."), "e")  # type: ignore[arg-type]


def _product_unsupported(backend: str, _: None, product: Product, *__: object) -> str | None:
    return limits.of_product(product) if backend == "gpu" else None


_MATMUL = _op.Pass(
    _op.by_axes(lambda _, product, *__: ((_product_labels(product), ("k", "n")), ".n")),
    _product_unsupported,
    lambda module, _, product, __, *, interpret: module.matmul(product, interpret),
)
_MATMUL_BACKWARD = _op.Pass(
    _op.by_axes(lambda _, product, dy: ((_product_labels(product), ".n"), (".k", "ek.n"))),
    _product_unsupported,
    lambda module, _, *arrays, interpret: module.matmul_backward(*arrays, interpret),
)


def _product_fwd(call: Call, *primals: Any) -> tuple[Array, Product]:
    product, pieces = custom_vjp_primal_tree_values(primals)
    _refuse_8_bits("grouped_matmul", product.w)
    return call.launch(_MATMUL, product, pieces), product


def _product_bwd(call: Call, product: Product, dy: Any) -> tuple[Product, None]:
    dx, dw = call.launch(_MATMUL_BACKWARD, product, _op.instantiate(dy))
    return Product(Matrices(dw), dx, None, None, None), None  # type: ignore[arg-type]


GROUPED_MATMUL = _op.Op("grouped_matmul", BACKENDS, _MATMUL, vjp=(_product_fwd, _product_bwd))
