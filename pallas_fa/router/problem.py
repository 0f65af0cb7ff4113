"""The description of a router call. It is all that a backend sees.

A backend is a module with one function::

    forward(spec, logits, bias, scale, interpret) -> routed_weights, indices, shared_weights

`logits` is (T, experts + shared), T >= 1. `bias` is float32[experts] or None. `scale` is None, or a
one-element vector that multiplies the weights on top of `spec.scale`. `api` supplies the gradient.
"""

import dataclasses

import jax

type Routing = tuple[jax.Array, jax.Array, jax.Array]  # (T, k), int32 (T, k), (T, shared)

SCORINGS = ("sigmoid", "softmax", "sqrtsoftplus")
GROUP_SCORES = ("top2", "max")


@dataclasses.dataclass(frozen=True)
class Spec:
    """The static part of a call."""

    experts: int
    k: int
    shared: int = 0
    scale: float = 1.0  # route_scale, times global_scale when that is a plain number
    scoring: str = "sigmoid"
    renormalize: bool = True
    groups: int = 1  # 1 whenever every group is kept
    top_groups: int = 1
    group_score: str = "top2"

    @property
    def group_size(self) -> int:
        return self.experts // self.groups
