"""Infers an op's split from sharding annotations, where `custom_partitioning` is unavailable.

They are on the program's arguments and its `with_sharding_constraint`s. A wrong inference costs
communication and never changes a result.
"""

import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, sdy
from jax.sharding import AbstractMesh

from pallas_fa.sharding import splits
from pallas_fa.sharding.splits import Axes, Shape, Split

HEADS = "h"  # the label that takes the mesh axes which shard no batch


class Annotation(NamedTuple):
    shape: Shape
    spec: tuple[Axes, ...]
    mesh: AbstractMesh | None


def read_annotations(module: ir.Module) -> list[Annotation]:
    """The constraints lowered so far, the latest first, and then the program's arguments."""
    found = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        found.append(_annotation(operation.result.type, operation.attributes["sharding"]))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit, op_class=sdy.ShardingConstraintOp)
    found.reverse()
    main = cast(func.FuncOp, ir.SymbolTable(module.operation)["main"])
    for kind, attributes in zip(
        main.type.inputs, main.attributes.get("arg_attrs", ()), strict=False
    ):
        if "sdy.sharding" in attributes and isinstance(kind, ir.RankedTensorType):
            found.append(_annotation(kind, attributes["sdy.sharding"]))
    return [each for each in found if each]


def _annotation(kind: ir.Type, attribute: ir.Attribute) -> Annotation | None:
    sharding = sdy.TensorShardingAttr(attribute)
    dimensions = [sdy.DimensionShardingAttr(each) for each in sharding.dimension_shardings]
    spec = tuple(tuple(sdy.AxisRefAttr(axis).name for axis in each.axes) for each in dimensions)
    if not any(spec) and not all(each.is_closed for each in dimensions):
        return None  # it leaves the choice to the partitioner
    mesh = None
    if sdy.MeshAttr.isinstance(sharding.mesh_or_ref):
        axes = [sdy.MeshAxisAttr(axis) for axis in sdy.MeshAttr(sharding.mesh_or_ref).axes]
        mesh = AbstractMesh(tuple(a.size for a in axes), tuple(a.name for a in axes))
    return Annotation(tuple(ir.ShapedType(kind).shape), spec, mesh)


def mesh(annotated: Sequence[Annotation], devices: int) -> AbstractMesh:
    """The program's mesh, for a call whose arrays' types do not name it."""
    meshes = (each.mesh for each in annotated if each.mesh and each.mesh.size == devices)
    return next(meshes, AbstractMesh((devices,), ("devices",)))


def infer_split(
    annotated: Sequence[Annotation],
    mesh: AbstractMesh,
    free: Sequence[Hashable],
    labels: Sequence[str],
    shapes: Sequence[Shape],
) -> Split:
    """Follows annotations on arrays of the op's shapes or, failing that, of its batch size."""
    sizes = splits.label_sizes(labels, shapes)
    alike = [
        (roles, each.spec)
        for roles, shape in zip(labels, shapes, strict=True)
        for each in annotated
        if each.shape == shape
    ]
    if any(each.shape == shapes[0] for each in annotated):
        return splits.propagate(mesh, free, sizes, alike)
    # Labels that vmap added are digits, which sort last and so get the last pick of mesh axes.
    batches = sorted(sizes.keys() - {HEADS, HEADS.upper()}, reverse=True)
    leading = [
        (label, each.spec)
        for label in batches
        for each in annotated
        if len(each.shape) > 1 and sizes[label] in itertools.accumulate(each.shape, operator.mul)
    ]
    unannotated = [label for label in batches if all(label != roles for roles, _ in leading)]
    # Sharding over a mesh axis that no other array uses would only add an all-gather.
    named = {axis for each in annotated for axes in each.spec for axis in axes}
    spare = tuple(axis for axis in free if axis in named or not named)
    rest = [(label, [spare]) for label in (HEADS, *unannotated) if label in sizes]
    return splits.propagate(mesh, free, sizes, [*leading, *alike, *rest])
