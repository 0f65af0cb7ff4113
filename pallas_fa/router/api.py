"""The router's front door: it checks a call, describes it, and hands it to a backend."""

import dataclasses
import functools
import numbers
from types import ModuleType
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_fa import _op, backends, sharding
from pallas_fa.router import xla
from pallas_fa.router.problem import GROUP_SCORES, SCORINGS, Routing, Spec
from pallas_fa.router.stages import FLOAT_MAX, score

BACKENDS = {name: f"pallas_fa.router.{name}" for name in ("gpu", "tpu", "xla")}
DTYPES = ("float16", "bfloat16", "float32")
# The kernels keep a row on chip and unroll over it.
KERNEL_MAX_EXPERTS = 1024
KERNEL_MAX_CHOSEN = 32

Inputs = tuple[jax.Array, jax.Array | None, jax.Array | None]  # logits, bias, scale


def route(
    logits: ArrayLike,
    bias: ArrayLike | None,
    k: int,
    *,
    n_shared: int = 0,
    route_scale: float = 1.0,
    global_scale: ArrayLike = 1.0,
    scoring: str = "sigmoid",
    renormalize: bool = True,
    n_groups: int = 1,
    top_groups: int = 1,
    group_score: str = "top2",
    return_scores: bool = False,
    backend: str = "auto",
    interpret: bool = False,
) -> tuple[jax.Array, ...]:
    """Chooses k of N experts for each of T tokens, and weighs them. All arithmetic is float32.

    Args:
      logits: float16, bfloat16 or float32 [T, N + n_shared], shared experts last. T may be 0.
      bias: float32[N] or None. It is added to the gates to choose experts, but not to weigh them.
      k: how many routed experts each token gets.
      n_shared: how many experts every token gets. They count in the sum that renormalises.
      route_scale: a number that multiplies every weight.
      global_scale: another such factor: a number, or a one-element array, which may be traced.
      scoring: the gate: "sigmoid" or "sqrtsoftplus" of each logit, or "softmax" over a row (no
        shared experts).
      renormalize: whether to divide the k + n_shared gates by their sum. No epsilon is added, and
        the ratios survive when every gate underflows.
      n_groups: splits the experts into equal, contiguous groups.
      top_groups: only experts in this many best groups can be chosen.
      group_score: a group scores the sum of its best two ("top2"), or its best expert ("max").
      return_scores: also return every routed expert's gate, for a load-balancing loss.
      backend: "gpu", "tpu", "xla" or "auto". A named backend never falls back.
      interpret: runs the Pallas kernel in JAX's CPU interpreter.

    Returns:
      routed_weights [T, k], indices int32[T, k] and shared_weights [T, n_shared], with weights in
      the dtype of `logits`. Indices are in descending order of gate + bias, ties to the lower
      index, with NaN counting as -inf; they are always distinct and in range. The weights are
      differentiable in `logits` and `global_scale`. With `return_scores`, a fourth result: the
      differentiable float32[T, N] gates, without bias, group mask or scales.

    Raises:
      ValueError: an argument has the wrong type, shape, dtype or value.
    """
    logits = _float_array("logits", logits, DTYPES)
    if logits.ndim != 2:
        raise ValueError(
            f"logits has shape {logits.shape}; it must be (tokens, experts + n_shared), "
            "so merge any batch axes into the first, or use jax.vmap"
        )
    backends.refuse_symbolic("logits", logits.shape)
    constant, scale = split_scales(route_scale, global_scale)
    spec = describe(
        logits.shape[1],
        k,
        n_shared,
        constant,
        scoring,
        renormalize,
        n_groups,
        top_groups,
        group_score,
    )
    if bias is not None:
        bias = _float_array("bias", bias, ("float32",))
        if bias.shape != (spec.experts,):
            raise ValueError(
                f"bias has shape {bias.shape}; it must be ({spec.experts},), one for each routed "
                f"expert: logits has {logits.shape[1]} columns and n_shared={spec.shared}"
            )
    if not isinstance(return_scores, bool | np.bool_):
        raise ValueError(f"return_scores={_show(return_scores)} must be True or False")
    inputs = logits, bias, scale
    routing = ROUTE(spec, *inputs, backend=backend, interpret=interpret, trivial=not len(logits))
    return (*routing, _gates(spec, logits)) if return_scores else routing


@functools.partial(jax.jit, static_argnums=0)
def _gates(spec: Spec, logits: jax.Array) -> jax.Array:
    # Left to XLA on every backend: it fuses them into the loss's reduction, and never stores them.
    with backends.own_settings():
        return score(logits[:, : spec.experts], scoring=spec.scoring)


def _forward(module: ModuleType, spec: Spec, *inputs: *Inputs, interpret: bool) -> Routing:
    logits, bias, scale = inputs
    return module.forward(spec, logits, bias, None if scale is None else scale.ravel(), interpret)


def _jvp(call: _op.Call, primals: Inputs, tangents: Inputs) -> tuple[Routing, Routing]:
    # The choice is piecewise constant, so only the weights of the chosen experts have a derivative.
    outputs = call.differentiable(*primals)
    indices = outputs[1]

    def weights(logits: jax.Array, _: object, scale: jax.Array | None) -> tuple[jax.Array, ...]:
        return xla.weights(call.spec, logits, indices, None if scale is None else scale.ravel())

    with backends.own_settings():
        _, dots = jax.jvp(weights, primals, tangents)
    return outputs, (dots[0], jax.custom_derivatives.zero_from_primal(indices), dots[1])


def describe(
    width: int,
    k: object,
    n_shared: object,
    scale: float,
    scoring: object,
    renormalize: object,
    n_groups: object,
    top_groups: object,
    group_score: object,
) -> Spec:
    if not width:
        raise ValueError("logits has 0 columns; it needs one for each expert")
    n_shared = _integer("n_shared", n_shared, 0, width - 1, f"logits has {width} columns")
    experts = width - n_shared
    have = f"there are {experts} routed experts"
    k = _integer("k", k, 1, experts, have)
    if not isinstance(scoring, str) or scoring not in SCORINGS:
        raise ValueError(f"scoring={scoring!r} must be 'sigmoid', 'softmax' or 'sqrtsoftplus'")
    if scoring == "softmax" and n_shared:
        raise ValueError(f"n_shared={n_shared} must be 0 with scoring='softmax'")
    if not isinstance(renormalize, bool | np.bool_):
        raise ValueError(f"renormalize={_show(renormalize)} must be True or False")
    if not isinstance(group_score, str) or group_score not in GROUP_SCORES:
        raise ValueError(f"group_score={group_score!r} must be 'top2' or 'max'")
    most, why = max(experts // 2, 1), f"{have}, and a group scores its best two"
    n_groups = _integer(
        "n_groups", n_groups, 1, *((most, why) if group_score == "top2" else (experts, have))
    )
    if experts % n_groups:
        raise ValueError(f"n_groups={n_groups} must divide the {experts} routed experts evenly")
    top_groups = _integer("top_groups", top_groups, 1, n_groups, f"n_groups={n_groups}")
    size = experts // n_groups
    _integer("k", k, 1, top_groups * size, f"top_groups={top_groups} groups hold {size} each")
    spec = Spec(experts, k, n_shared, scale, scoring, bool(renormalize))
    if top_groups == n_groups or size == 1:  # the groups then bar none of the k best
        return spec
    return dataclasses.replace(
        spec, groups=n_groups, top_groups=top_groups, group_score=group_score
    )


def split_scales(route_scale: object, global_scale: object) -> tuple[float, ArrayLike | None]:
    """The factor that is compiled in, and the one-element array that is read at run time."""
    constant = _number("route_scale", route_scale, "; pass an array as global_scale")
    if not isinstance(global_scale, jax.Array | np.ndarray):
        return constant * _number("global_scale", global_scale, " or a one-element array"), None
    if jnp.issubdtype(global_scale.dtype, jnp.integer) or global_scale.dtype == np.float64:
        global_scale = global_scale.astype(np.float32)
    scale = _float_array("global_scale", global_scale, DTYPES)
    if scale.size != 1:
        raise ValueError(f"global_scale has shape {scale.shape}; it must have exactly one element")
    return constant, scale


def _unsupported(backend: str, spec: Spec, *_: object) -> str | None:
    for name, value, most in (
        ("the number of routed experts", spec.experts, KERNEL_MAX_EXPERTS),
        ("k", spec.k, KERNEL_MAX_CHOSEN),
        ("n_shared", spec.shared, KERNEL_MAX_CHOSEN),
    ):
        if value > most and backend != "xla":
            return f"{name} is {value}, and the kernel takes at most {most}"
    return None


_BY_TOKEN = _op.by_axes(lambda _, logits, *rest: (("t.", *sharding.whole(rest)), ("t.",) * 3))
ROUTE = _op.Op("route", BACKENDS, _op.Pass(_BY_TOKEN, _unsupported, _forward, vmap=None), _jvp)


def _float_array(name: str, x: object, dtypes: tuple[str, ...]) -> jax.Array | np.ndarray:
    if not isinstance(x, jax.Array | np.ndarray):
        raise ValueError(f"{name} is a {type(x).__name__}; it must be a JAX or NumPy array")
    if jax.dtypes.canonicalize_dtype(x.dtype).name not in dtypes:
        raise ValueError(f"{name} has dtype {x.dtype}; it must be {' or '.join(dtypes)}")
    return x


def _integer(name: str, value: object, least: int, most: int, why: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ValueError(f"{name}={_show(value)} must be a Python integer (static under jit)")
    if not least <= int(value) <= most:
        raise ValueError(f"{name}={value} must be from {least} to {most}: {why}")
    return int(value)


def _number(name: str, value: object, advice: str) -> float:
    number = float(value) if isinstance(value, np.floating | jnp.bfloat16.dtype.type) else value
    real = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not real or not -FLOAT_MAX <= cast(float, number) <= FLOAT_MAX:
        raise ValueError(f"{name}={_show(value)} must be a finite number{advice}")
    return float(cast(float, number))


def _show(value: object) -> str:
    if isinstance(value, jax.Array | np.ndarray):
        return f"<{'traced ' * isinstance(value, jax.core.Tracer)}array of shape {value.shape}>"
    return repr(value)
