"""Mesh axes that show in an array's type: explicit ones, and a caller's `shard_map`."""

import functools
from collections.abc import Hashable, Iterable

import jax
from jax.sharding import NamedSharding

from pallas_fa.sharding import splits
from pallas_fa.sharding.splits import Op, PyTree, Split


def varying_axes(types: Iterable[jax.core.ShapedArray]) -> frozenset[Hashable]:
    """The manual mesh axes over which any of these types varies."""
    return frozenset().union(*(each.manual_axis_type.varying for each in types))


def vary_alike(tree: PyTree) -> PyTree:
    """Casts all arrays to vary over the same manual axes, which sums a replicated one's grad."""
    axes = varying_axes(map(jax.typeof, jax.tree.leaves(tree)))

    def vary(x: jax.Array) -> jax.Array:
        missing = tuple(axes - varying_axes([jax.typeof(x)]))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary, tree)


def _all_reduce(split: Split, x: jax.Array, labels: str) -> jax.Array:
    summed = tuple(
        a for a in splits.summed_axes(split, labels) if a in varying_axes([jax.typeof(x)])
    )
    return jax.lax.psum(x, summed) if summed else x


def over_explicit_axes(op: Op, *arguments: PyTree, also: Split | None = None) -> PyTree:
    """Runs `op` on each shard of the explicit axes, and of those that `also` assigns to labels.

    Call it under `jit`. An argument is resharded only if it disagrees with an earlier one.
    """
    arrays = jax.tree.leaves(arguments)
    mesh, also = splits.mesh_of(arrays), also or {}

    def on_shard(split: Split, *arguments: PyTree) -> PyTree:
        results = op.function(split, *vary_alike(arguments))
        if not split:
            return results
        return jax.tree.map(functools.partial(_all_reduce, split), results, op.outputs)

    manual = {*mesh.explicit_axes, *splits.sharded_axes(also)}
    if not manual:
        return on_shard({}, *arguments)
    labels = jax.tree.leaves(op.inputs)
    sizes = splits.label_sizes(labels, [x.shape for x in arrays])
    given = [(own, jax.typeof(x).sharding.spec) for own, x in zip(labels, arrays, strict=True)]
    split = splits.propagate(
        mesh, manual, sizes, [*((label, [a]) for label, a in also.items()), *given]
    )
    typed = {
        label: tuple(a for a in axes if a in mesh.explicit_axes) for label, axes in split.items()
    }

    def specs(split: Split, labels: PyTree) -> PyTree:
        return jax.tree.map(functools.partial(splits.partition_spec, split), labels)

    mapped = jax.shard_map(
        functools.partial(on_shard, split),
        mesh=mesh,
        in_specs=specs(split, op.inputs),
        out_specs=specs(split, op.outputs),
        # An empty set means all axes, less any that an enclosing vmap maps over.
        axis_names=set() if manual == set(mesh.axis_names) else manual,
    )
    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.explicit_axes:
            shardings = jax.tree.map(
                lambda spec: NamedSharding(mesh, spec), specs(typed, op.inputs)
            )
            arguments = jax.reshard(arguments, shardings)
        return mapped(*arguments)
