"""Cuts w_in's columns into gate and up.

If a mesh shards the 2I columns, some devices hold the gate and others up. XLA would gather the
whole array to pair them, so the devices trade halves of their shards instead.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from pallas_fa import sharding
from pallas_fa.sharding.splits import Axes

# (E, H, I, 2) is the columns in their stored order, with an axis that is as long as a half.
_STORED, _PAIRED = "e.i.", "e..i"


def gate_and_up(w: Array) -> Array:
    """(E, H, 2I) as (E, H, 2, I). On one device it is a reshape."""
    mesh, spec = jax.typeof(w).sharding.mesh, jax.typeof(w).sharding.spec
    kept = NamedSharding(mesh, PartitionSpec(*spec, None)) if mesh.explicit_axes else None
    stored = lax.reshape(w, (*w.shape[:2], w.shape[2] // 2, 2), out_sharding=kept)

    def on_shard(split: sharding.Split, stored: Array) -> Array:
        return _trade(split, stored) if "i" in split else _trade_on_auto_axes(stored)

    return sharding.over_explicit_axes(sharding.Op(on_shard, (_STORED,), _PAIRED), stored)


def _trade(split: sharding.Split, x: Array, back: bool = False) -> Array:
    """Of 2n pieces, device d stores 2d and 2d + 1, and needs d and n + d."""
    experts, depth, width = *x.shape[:2], x.shape[3 if back else 2]
    pieces = x.reshape(experts, depth, 2, width)
    if "i" in split:
        (axes, device), count = _in_mesh_order(split["i"]), lax.axis_size(split["i"])
        moves = [(divmod(piece, 2), divmod(piece, count)[::-1]) for piece in range(2 * count)]
        moves = [move[::-1] if back else move for move in moves]  # of (device, place) pairs

        def received(source: int, target: int) -> Array:
            pairs = [
                (device[a], device[b]) for (a, i), (b, j) in moves if (i, j) == (source, target)
            ]
            return lax.ppermute(pieces[:, :, source], axes, pairs)  # 0 where none arrives

        pieces = jnp.stack([received(0, place) + received(1, place) for place in range(2)], 2)
    return pieces.reshape(experts, depth, width, 2) if back else pieces


def _in_mesh_order(axes: Axes) -> tuple[Axes, list[int]]:
    """`ppermute` takes no other order. With the axes comes each shard's number under them."""
    names = [*jax.sharding.get_abstract_mesh().axis_names]
    # XLA's partitioner runs a shard outside any mesh, on axes whose names count up.
    ordered = sorted(axes, key=names.index if {*axes} <= {*names} else lambda x: (len(f"{x}"), x))
    numbers = np.arange(lax.axis_size(axes)).reshape([lax.axis_size(axis) for axis in ordered])
    return tuple(ordered), numbers.transpose([*map(ordered.index, axes)]).ravel().tolist()


@jax.custom_vjp
def _trade_on_auto_axes(stored: Array) -> Array:
    return sharding.over_auto_axes(sharding.Op(_trade, (_STORED,), _PAIRED), stored)


def _trade_back(_: None, paired: Array) -> tuple[Array]:
    op = sharding.Op(functools.partial(_trade, back=True), (_PAIRED,), _STORED)
    return (sharding.over_auto_axes(op, paired),)


_trade_on_auto_axes.defvjp(lambda stored: (_trade_on_auto_axes(stored), None), _trade_back)
