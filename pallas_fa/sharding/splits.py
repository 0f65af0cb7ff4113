"""Logical axis rules: which mesh axes shard which axes of an op's arrays."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

type AnyMesh = Mesh | AbstractMesh
type Axes = tuple[Hashable, ...]  # of a mesh, the major one first
type Split = Mapping[str, Axes]  # logical axis -> the mesh axes that shard it, if any do
type Shape = tuple[int, ...]
type SpecEntry = Hashable | Axes | None  # one axis of a PartitionSpec
type PyTree = Any  # nested tuples, lists and dicts, which no static type describes

WHOLE = "."  # labels an axis that is never sharded


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """A computation whose work is independent along some axes.

    `inputs` and `outputs` mirror the arguments and results, with a string for each array that
    labels its logical axes, as in an einsum: "b.h." can be sharded along b and h. A capital is the
    grouped form of its small letter (H for the KV heads of GQA's query heads h), and may have fewer
    shards. A result is all-reduced over the mesh axes that shard the work but not that result.
    """

    function: Callable[..., PyTree] = dataclasses.field(repr=False)  # (split, *a shard's arrays)
    inputs: tuple[PyTree, ...]
    outputs: PyTree
    by_platform: bool = False  # whether `function` chooses a backend for the lowering platform
    platform: str | None = None  # the one that it has chosen for


def whole(tree: PyTree) -> PyTree:
    """Labels for arrays that are replicated on every device."""
    return jax.tree.map(lambda x: WHOLE * x.ndim, tree)


def mesh_of(arrays: Iterable[object]) -> AbstractMesh:
    """The context's mesh, or failing that the one in the arrays' types. It may be empty."""
    types = (x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in arrays)
    context = jax.sharding.get_abstract_mesh()
    meshes = (context, *(each.sharding.mesh for each in types))
    return next((mesh for mesh in meshes if not mesh.empty), context)


def label_sizes(labels: Sequence[str], shapes: Sequence[Shape]) -> dict[str, int]:
    pairs = (zip(roles, shape, strict=True) for roles, shape in zip(labels, shapes, strict=True))
    return {label: size for label, size in itertools.chain(*pairs) if label != WHOLE}


def dividing_prefix(mesh: AnyMesh, axes: Iterable[Hashable], size: int) -> Axes:
    """The leading `axes` that together divide `size`."""
    kept = tuple(axes) if size else ()
    while size % math.prod(mesh.shape[axis] for axis in kept):
        kept = kept[:-1]
    return kept


def axes_of(entry: SpecEntry) -> Axes:
    """One entry of a PartitionSpec as a tuple."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def sharded_axes(split: Split) -> Axes:
    return tuple(dict.fromkeys(itertools.chain(*split.values())))


def summed_axes(split: Split, labels: str) -> Axes:
    """Those that shard the work but not a result with these labels."""
    kept = {axis for label in labels for axis in split.get(label, ())}
    return tuple(axis for axis in sharded_axes(split) if axis not in kept)


def propagate(
    mesh: AnyMesh,
    free: Collection[Hashable],
    sizes: Mapping[str, int],
    shardings: Iterable[tuple[str, Iterable[SpecEntry]]],
) -> dict[str, Axes]:
    """The split over the `free` axes that arrays with these (labels, spec) pairs already have.

    Where they disagree, the earlier array wins.
    """
    requested = [
        (label, tuple(axis for axis in axes_of(entry) if axis in free))
        for labels, spec in shardings
        for label, entry in zip(labels, spec, strict=False)
        if label != WHOLE
    ]
    split: dict[str, Axes] = {}
    for label, given in requested:
        unused = (axis for axis in given if axis not in sharded_axes(split))
        if axes := dividing_prefix(mesh, unused, sizes[label.lower()]):
            split.setdefault(label.lower(), axes)
    for label, axes in list(split.items()):
        if (group := label.upper()) != label and group in sizes:
            kept = dividing_prefix(mesh, axes, sizes[group])
            # With fewer KV heads than shards, they are replicated. Sharding them more finely than
            # they arrive would then only move data.
            if kept != axes:
                given = next((given for name, given in requested if name == group), ())
                while kept != given[: len(kept)]:
                    kept = kept[:-1]
            split |= {group: kept} if kept else {}
    return split


def partition_spec(split: Split, labels: str) -> PartitionSpec:
    return PartitionSpec(*(split.get(label) or None for label in labels))
