"""Automatic mesh axes, whose shardings are unknown while a function is traced.

XLA cannot partition a Pallas kernel, so a launch is held in one primitive until lowering. On one
device it lowers to what was traced. On several it is traced again at a shard's shape.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NoReturn

import jax
from jax.extend.core import ClosedJaxpr, Effect, Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir

from pallas_fa import _jax_compat, backends
from pallas_fa.backends import own_settings
from pallas_fa.sharding import inference, partitioner, splits
from pallas_fa.sharding.explicit import over_explicit_axes, varying_axes
from pallas_fa.sharding.splits import Op, PyTree, Split


def over_auto_axes(op: Op, *arguments: PyTree, by_platform: bool = False) -> PyTree:
    """Runs `op` on each shard of the automatic axes. It supports `vmap`, but has no derivative.

    Under a caller's `shard_map`, the results vary over every axis that an argument varies over.
    With `by_platform`, it is traced again when lowered for another platform than the default.
    """
    arrays, tree = jax.tree.flatten(arguments)

    def flat(split: Split, *arrays: jax.Array) -> list[jax.Array]:
        with own_settings():
            return jax.tree.leaves(op.function(split, *jax.tree.unflatten(tree, arrays)))

    outputs, result_tree = jax.tree.flatten(op.outputs)
    results = _bind(Op(flat, (*jax.tree.leaves(op.inputs),), outputs, by_platform), arrays)
    return jax.tree.unflatten(result_tree, results)


def _bind(op: Op, arrays: list[jax.Array]) -> list[jax.Array]:
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    # Pallas reads the TPU's generation from the mesh.
    with _jax_compat.without_vma_checks(), jax.sharding.use_abstract_mesh(splits.mesh_of(arrays)):
        jaxpr = jax.make_jaxpr(functools.partial(op.function, {}))(*shapes)
    if _jax_compat.external_effects(jaxpr.effects):
        _jax_compat.allow_remat_of_callbacks()
    return _per_shard_p.bind(*arrays, jaxpr=_jax_compat.without_hijax(jaxpr), op=op)


def _abstract_eval(
    *types: jax.core.ShapedArray, jaxpr: ClosedJaxpr, op: Op
) -> tuple[list[jax.core.ShapedArray], set[Effect]]:
    varying = jax.sharding.ManualAxisType(varying=varying_axes(types))
    mesh = splits.mesh_of(types)
    whole = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    results = [x.update(sharding=whole, manual_axis_type=varying) for x in jaxpr.out_avals]
    return results, _jax_compat.external_effects(jaxpr.effects)


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, jaxpr: ClosedJaxpr, op: Op
) -> tuple[list[jax.Array], list[int]]:
    """The `vmap` rule. The mapped axis becomes one more logical axis, labelled by a digit."""
    label = str(sum(map(str.isdigit, op.outputs[0])))
    in_axes = [None if axis is None else 0 for axis in axes]

    def mapped(split: Split, *arrays: jax.Array) -> list[jax.Array]:
        inner = {name: mesh_axes for name, mesh_axes in split.items() if name != label}
        return jax.vmap(functools.partial(op.function, inner), in_axes)(*arrays)

    inputs = (
        roles if axis is None else label + roles
        for roles, axis in zip(op.inputs, axes, strict=True)
    )
    arrays = [
        x if axis is None else jax.numpy.moveaxis(x, axis, 0)
        for x, axis in zip(arrays, axes, strict=True)
    ]
    batched = Op(mapped, tuple(inputs), [label + roles for roles in op.outputs], op.by_platform)
    # Inside vmap, types did not show an explicit mesh axis that shards the mapped axis.
    outer = dataclasses.replace(batched, function=lambda _, *local: _bind(batched, list(local)))
    results = over_explicit_axes(outer, *arrays)
    return results, [0] * len(results)


def _refuse_derivative(*_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        "this op of pallas_fa has first derivatives in reverse mode only (jax.grad, jax.vjp); "
        "it has no second derivative"
    )


def _shard_program(op: Op, split: Split) -> partitioner.ShardProgram:
    """The function of one shard, and the specs of its arguments and of its results."""

    def all_reduce(x: jax.Array, labels: str) -> jax.Array:
        summed = splits.summed_axes(split, labels)
        return jax.lax.psum(x, summed) if summed else x

    def on_shard(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        # custom_partitioning refuses the effects of a launch's own refs. The primitive hides them.
        shard = dataclasses.replace(op, function=lambda _, *local: op.function(split, *local))
        return tuple(map(all_reduce, _bind(shard, list(arrays)), op.outputs))

    spec = functools.partial(splits.partition_spec, split)
    return on_shard, tuple(map(spec, op.inputs)), tuple(map(spec, op.outputs))


def _for_platforms(op: Op, platforms: Sequence[str], *arrays: jax.Array) -> list[jax.Array]:
    def launch(platform: str, *arrays: jax.Array) -> list[jax.Array]:
        def function(split: Split, *local: jax.Array) -> PyTree:
            with backends.targeting(platform):
                return op.function(split, *local)

        return _bind(Op(function, op.inputs, op.outputs, platform=platform), list(arrays))

    branches = {platform: functools.partial(launch, platform) for platform in platforms}
    if len(platforms) == 1:
        return launch(platforms[0], *arrays)
    return jax.lax.platform_dependent(*arrays, **branches)  # type: ignore[arg-type]


def _lower(
    context: mlir.LoweringRuleContext, *values: ir.Value, jaxpr: ClosedJaxpr, op: Op
) -> Sequence[ir.Value]:
    module, mesh = context.module_context, splits.mesh_of(context.avals_in)
    devices = getattr(module.axis_context, "num_devices", 1)  # 1 within a shard_map
    function, inner = jaxpr_as_fun(jaxpr), context.replace(avals_in=jaxpr.in_avals)
    if op.platform:  # Mosaic GPU refuses to lower in a module for several platforms
        module = module.replace(platforms=(op.platform,))
        inner = inner.replace(module_context=module)
    platforms = tuple(context.platforms or module.platforms)
    if op.by_platform and platforms != (backends.default_platform(),):
        function, inner = functools.partial(_for_platforms, op, platforms), context.replace()
    elif devices > 1 or (mesh.manual_axes and not mesh.are_all_axes_manual):
        annotated = inference.read_annotations(module.module)
        mesh = inference.mesh(annotated, devices) if mesh.empty else mesh
        program = functools.partial(_shard_program, op)
        if partitioner.is_available(context):
            axis_context, function = partitioner.partitioned(module, mesh, op, jaxpr, program)
            inner = inner.replace(module_context=module.replace(axis_context=axis_context))
        else:
            free = [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]
            shapes = [x.shape for x in jaxpr.in_avals]
            split = inference.infer_split(annotated, mesh, free, op.inputs, shapes)
            on_shard, in_specs, out_specs = program(split)
            function = jax.shard_map(
                on_shard,
                mesh=mesh,
                in_specs=in_specs,
                out_specs=out_specs,
                axis_names=set(free),
                check_vma=False,
            )
    with _jax_compat.without_vma_checks(), own_settings():
        results = mlir.lower_fun(function)(inner, *values)
    context.set_tokens_out(inner.tokens_out)
    return results


_per_shard_p = Primitive("pallas_fa_per_shard")
_per_shard_p.multiple_results = True
_per_shard_p.def_impl(lambda *arrays, jaxpr, op: jaxpr_as_fun(jaxpr)(*arrays))
_per_shard_p.def_effectful_abstract_eval(_abstract_eval)
batching.primitive_batchers[_per_shard_p] = _batch
ad.primitive_jvps[_per_shard_p] = _refuse_derivative
mlir.register_lowering(_per_shard_p, _lower)
