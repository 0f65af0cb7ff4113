"""Which mesh axes cut which axes of an op's arrays."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

type AnyMesh = Mesh | AbstractMesh
type Axes = tuple[Hashable, ...]  # of a mesh, the major one first
type Split = Mapping[str, Axes]  # label -> the mesh axes that cut it; uncut labels are left out
type Shape = tuple[int, ...]

WHOLE = "."


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """A computation whose work is independent along some axes.

    `inputs` and `outputs` mirror the arguments and results, with one string for each array and in
    it one label for each axis: "b.h." can be cut along b and h. A capital labels an axis whose
    entries each serve a group of the small letter's (key heads and query heads), so it may be cut
    less finely. A result that is cut less finely than the work is summed over the other mesh axes.
    """

    function: Callable[..., Any] = dataclasses.field(repr=False)  # (split, *one shard's arguments)
    inputs: tuple[Any, ...]
    outputs: Any


def whole(tree: Any) -> Any:
    """Labels for arrays that every device needs all of."""
    return jax.tree.map(lambda x: WHOLE * x.ndim, tree)


def mesh_of(arrays: Iterable[Any]) -> AbstractMesh:
    """The mesh in force, or failing that the one in the arrays' types. It may be empty."""
    types = (x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in arrays)
    context = jax.sharding.get_abstract_mesh()
    meshes = (context, *(each.sharding.mesh for each in types))
    return next((mesh for mesh in meshes if not mesh.empty), context)


def label_sizes(labels: Sequence[str], shapes: Sequence[Shape]) -> dict[str, int]:
    pairs = (zip(own, shape, strict=True) for own, shape in zip(labels, shapes, strict=True))
    return {label: size for label, size in itertools.chain(*pairs) if label != WHOLE}


def dividing(mesh: AnyMesh, axes: Iterable[Hashable], size: int) -> Axes:
    """The leading `axes` that together divide `size`."""
    kept = tuple(axes) if size else ()
    while size % math.prod(mesh.shape[axis] for axis in kept):
        kept = kept[:-1]
    return kept


def axes_of(entry: Any) -> Axes:
    """One entry of a PartitionSpec as a tuple."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def cut_axes(split: Split) -> Axes:
    return tuple(dict.fromkeys(itertools.chain(*split.values())))


def follow(
    mesh: AnyMesh,
    free: Collection[Hashable],
    sizes: Mapping[str, int],
    shardings: Iterable[tuple[str, Iterable[Any]]],
) -> dict[str, Axes]:
    """The split over the `free` axes that arrays with these (labels, spec) pairs already have.

    Where they disagree, the earlier array wins.
    """
    cuts = [
        (label, tuple(axis for axis in axes_of(entry) if axis in free))
        for labels, spec in shardings
        for label, entry in zip(labels, spec, strict=False)
        if label != WHOLE
    ]
    split: dict[str, Axes] = {}
    for label, given in cuts:
        unused = (axis for axis in given if axis not in cut_axes(split))
        if axes := dividing(mesh, unused, sizes[label.lower()]):
            split.setdefault(label.lower(), axes)
    for label, axes in list(split.items()):
        if (group := label.upper()) != label and group in sizes:
            kept = dividing(mesh, axes, sizes[group])
            if kept != axes:  # shards must share entries; cutting further would only move data
                given = next((given for name, given in cuts if name == group), ())
                while kept != given[: len(kept)]:
                    kept = kept[:-1]
            split |= {group: kept} if kept else {}
    return split


def partition_spec(split: Split, labels: str) -> PartitionSpec:
    return PartitionSpec(*(split.get(label) or None for label in labels))
