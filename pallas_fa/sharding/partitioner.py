"""Asks XLA's partitioner how an op's arguments are sharded, through `custom_partitioning`."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from pallas_fa.sharding import splits
from pallas_fa.sharding.splits import Op, Split

type ShardFunction = Callable[..., tuple[jax.Array, ...]]
# A function of one shard, and the specs of its arguments and of its results.
type ShardProgram = tuple[ShardFunction, tuple[PartitionSpec, ...], tuple[PartitionSpec, ...]]
type Shardings = tuple[NamedSharding, ...]

# The partitioner answers by calling back into Python, which libtpu's cannot do.
_PLATFORMS = ("cpu", "cuda")


def is_available(context: mlir.LoweringRuleContext) -> bool:
    """Whether this process will compile the module, with a partitioner that calls back."""
    module = context.module_context
    if not isinstance(module.axis_context, mlir.ShardingContext):
        return False
    # An interpreter's host callbacks would be lost in the separately lowered shard.
    if len(context.tokens_in) or module.lowering_parameters.for_export:
        return False
    return (
        jax.config.jax_use_shardy_partitioner  # type: ignore[attr-defined]
        and len(_devices(module)) >= module.axis_context.num_devices
    )


def _devices(module: mlir.ModuleContext) -> list[jax.Device]:
    platform, *others = module.platforms
    if others or platform not in _PLATFORMS:
        return []
    try:
        return jax.devices(platform)
    except RuntimeError:  # lowering for a platform that this machine lacks
        return []


def partitioned(
    module: mlir.ModuleContext,
    mesh: AbstractMesh,
    op: Op,
    jaxpr: ClosedJaxpr,
    program: Callable[[Split], ShardProgram],
) -> tuple[mlir.ShardingContext, ShardFunction]:
    """An axis context, and a function to lower in it that XLA will replace by `program`'s."""
    sizes = splits.label_sizes(op.inputs, [x.shape for x in jaxpr.in_avals])

    def partition(
        mesh: Mesh, arguments: Sequence[jax.ShapeDtypeStruct], _: object
    ) -> tuple[Mesh, ShardFunction, Shardings, Shardings]:
        given = zip(op.inputs, (x.sharding.spec for x in arguments), strict=True)
        on_shard, *specs = program(splits.propagate(mesh, mesh.axis_names, sizes, given))
        inputs, outputs = (tuple(NamedSharding(mesh, spec) for spec in side) for side in specs)
        return mesh, on_shard, outputs, inputs

    unsplit = jax.jit(jaxpr_as_fun(jaxpr))
    function = custom_partitioning(lambda *arrays: tuple(unsplit(*arrays)))
    function.def_partition(partition, sharding_rule=_sharding_rule(op, jaxpr))
    # The callback uses devices only to count and number them, so any will do.
    devices = tuple(_devices(module)[: mesh.size])
    return mlir.ShardingContext(mesh.size, devices, _prime_mesh(mesh, sizes)), function


def _sharding_rule(op: Op, jaxpr: ClosedJaxpr) -> str:
    """Shardy's einsum-like rule. Axes of one label and size pass their shardings to each other."""
    fresh = (f"own{number}" for number in itertools.count())

    def name(label: str, size: int) -> str:
        return next(fresh) if label == splits.WHOLE else f"shared{label.lower()}_{size}"

    sides = zip((op.inputs, op.outputs), (jaxpr.in_avals, jaxpr.out_avals), strict=True)
    return " -> ".join(
        ", ".join(" ".join(map(name, roles, x.shape)) for roles, x in zip(*side, strict=True))
        for side in sides
    )


def _prime_mesh(mesh: AbstractMesh, sizes: dict[str, int]) -> AbstractMesh:
    """`mesh` factored into axes of prime size, so that every sub-axis has a name.

    XLA may shard two KV heads over only the major half of a mesh axis of four.
    """
    kv_heads = math.prod(size for label, size in sizes.items() if label.isupper())
    primes: list[int] = []
    for size in mesh.axis_sizes:
        major = math.gcd(size, kv_heads)
        primes += [*_prime_factors(major), *_prime_factors(size // major)]
    return AbstractMesh(tuple(primes), tuple(f"part{number}" for number in range(len(primes))))


def _prime_factors(number: int) -> Iterator[int]:
    for factor in range(2, number + 1):
        while number % factor == 0:
            number //= factor
            yield factor
