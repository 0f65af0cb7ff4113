"""Where the partitioner cannot be asked, infers a split from the shardings that a program states.

Those are on its arguments and its `with_sharding_constraint`s. A wrong inference costs
communication and never changes a result.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jax.sharding import AbstractMesh
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from pallas_fa.sharding import splits
from pallas_fa.sharding.splits import Axes, Shape, Split

HEADS = "h"  # the label that takes the mesh axes which cut no batch


class Statement(NamedTuple):
    shape: Shape
    spec: tuple[Axes, ...]
    mesh: AbstractMesh | None


def read(module: Any) -> list[Statement]:
    """The constraints lowered so far, the latest first, and then the program's arguments."""
    found = []

    def visit(operation: Any) -> Any:
        found.append(_statement(operation.result.type, operation.attributes["sharding"]))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit, op_class=sdy.ShardingConstraintOp)
    found.reverse()
    main: Any = ir.SymbolTable(module.operation)["main"]
    for kind, attributes in zip(
        main.type.inputs, main.attributes.get("arg_attrs", ()), strict=False
    ):
        if "sdy.sharding" in attributes and isinstance(kind, ir.RankedTensorType):
            found.append(_statement(kind, attributes["sdy.sharding"]))
    return [each for each in found if each]


def _statement(kind: Any, attribute: Any) -> Statement | None:
    sharding: Any = sdy.TensorShardingAttr(attribute)
    dimensions = [sdy.DimensionShardingAttr(each) for each in sharding.dimension_shardings]
    spec = tuple(tuple(sdy.AxisRefAttr(axis).name for axis in each.axes) for each in dimensions)
    if not any(spec) and not all(each.is_closed for each in dimensions):
        return None  # it leaves the choice to the partitioner
    mesh = None
    if sdy.MeshAttr.isinstance(sharding.mesh_or_ref):
        axes = [sdy.MeshAxisAttr(axis) for axis in sdy.MeshAttr(sharding.mesh_or_ref).axes]
        mesh = AbstractMesh(tuple(a.size for a in axes), tuple(a.name for a in axes))
    return Statement(tuple(kind.shape), spec, mesh)


def mesh(statements: Sequence[Statement], devices: int) -> AbstractMesh:
    """The program's mesh, for a call whose arrays' types do not name it."""
    meshes = (each.mesh for each in statements if each.mesh and each.mesh.size == devices)
    return next(meshes, AbstractMesh((devices,), ("devices",)))


def infer_split(
    statements: Sequence[Statement],
    mesh: AbstractMesh,
    free: Sequence[Hashable],
    labels: Sequence[str],
    shapes: Sequence[Shape],
) -> Split:
    """Follows the statements about arrays shaped like the op's; with none, about its batch."""
    sizes = splits.label_sizes(labels, shapes)
    alike = [
        (own, each.spec)
        for own, shape in zip(labels, shapes, strict=True)
        for each in statements
        if each.shape == shape
    ]
    if any(each.shape == shapes[0] for each in statements):
        return splits.follow(mesh, free, sizes, alike)
    # A label that vmap added is a digit, and chooses last.
    batches = sorted(sizes.keys() - {HEADS, HEADS.upper()}, reverse=True)
    leading = [
        (label, each.spec)
        for label in batches
        for each in statements
        if len(each.shape) > 1 and sizes[label] in itertools.accumulate(each.shape, operator.mul)
    ]
    unstated = [label for label in batches if all(label != own for own, _ in leading)]
    # Cutting along an axis that cuts nothing else would only make work to undo.
    named = {axis for each in statements for axes in each.spec for axis in axes}
    spare = tuple(axis for axis in free if axis in named or not named)
    rest = [(label, [spare]) for label in (HEADS, *unstated) if label in sizes]
    return splits.follow(mesh, free, sizes, [*leading, *alike, *rest])
