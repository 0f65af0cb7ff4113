"""The one way into the library: backend choice, jit, sharding, derivatives and vmap.

A public function checks its arguments, reduces them to a hashable `spec` and some arrays, and
calls its `Op`. From the outside in, a call is then: one jit, a shard of the explicit mesh axes, the
derivative rule, a shard of the automatic axes, the vmap rule, and the backend's function.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax

from pallas_fa import backends, sharding
from pallas_fa.sharding.splits import PyTree

type Launch = Callable[..., PyTree]  # (spec, *arrays) -> results
type Shard = Callable[..., sharding.Op]  # (launch, spec, *arrays)


def by_axes(labels: Callable[..., tuple[tuple[PyTree, ...], PyTree]]) -> Shard:
    """For a spec that holds no size which a mesh may cut.

    `labels(spec, *arrays)` gives those of the arrays and of the results, as `sharding.Op` has them.
    """

    def shard(launch: Launch, spec: Any, *arrays: PyTree) -> sharding.Op:
        return sharding.Op(lambda _, *local: launch(spec, *local), *labels(spec, *arrays))

    return shard


def loop(launch: Launch, spec: Any, size: int, mapped: PyTree, *arrays: PyTree) -> PyTree:
    """A vmap rule. The launches share what is not mapped (a cache, say) without copying it."""
    leaves, tree = jax.tree.flatten(arrays)

    def one(slices: list[Any]) -> PyTree:
        merged = [whole if x is None else x for x, whole in zip(slices, leaves, strict=True)]
        return launch(spec, *jax.tree.unflatten(tree, merged))

    pairs = zip(leaves, jax.tree.leaves(mapped), strict=True)
    return jax.lax.map(one, [x if is_mapped else None for x, is_mapped in pairs])


def call_forward(module: ModuleType, spec: Any, *arrays: PyTree, interpret: bool) -> PyTree:
    return module.forward(spec, *arrays, interpret)


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """A forward or a backward pass: what one device launches."""

    shard: Shard
    # (backend, spec, *arrays) -> why that backend cannot run it, if it cannot
    unsupported: Callable[..., str | None] = lambda *_: None
    run: Callable[..., PyTree] = call_forward  # on the chosen backend's module
    # Like `loop`: mapped axes lead, and `mapped` mirrors the arrays. None leaves it to the backend.
    vmap: Callable[..., PyTree] | None = loop
    plain_xla: bool = False  # "xla" is traced in place: XLA shards it, and it may use 64 bits


def jvp_by_xla(call: Call, primals: PyTree, tangents: PyTree) -> tuple[PyTree, PyTree]:
    """The derivative of the op's "xla" backend."""
    module = backends.load(call.op.backends, "xla")
    plain = functools.partial(call.op.forward.run, module, call.spec, interpret=False)
    with backends.own_settings():
        results, dots = jax.jvp(plain, primals, tangents)
    return results if call.backend == "xla" else call.differentiable(*primals), dots


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    name: str  # of the public function
    backends: backends.Table
    forward: Pass
    jvp: Callable[..., PyTree] = jvp_by_xla  # (call, primals, tangents)
    # In place of `jvp`: fwd(call, *primals) and bwd(call, residuals, cotangents), which get
    # `jax.custom_vjp`'s symbolic zeros. Each calls `call.launch` with a pass.
    vjp: tuple[Callable[..., PyTree], Callable[..., PyTree]] | None = None

    def __call__(
        self, spec: Any, *arrays: PyTree, backend: str, interpret: bool, trivial: bool = False
    ) -> PyTree:
        """A `trivial` call, such as an empty one, is checked like any other but runs on "xla"."""
        with backends.beside(jax.tree.leaves(arrays[0])[0]):
            call, arrays = self.choose(spec, arrays, backend, interpret, trivial)
            return self.compiled(call, *arrays)

    def choose(
        self, spec: Any, arrays: PyTree, backend: str, interpret: bool, trivial: bool = False
    ) -> tuple[Call, PyTree]:
        """The call, and the arrays tied to the error that a missing device raises."""
        name = Call(self, spec, backend, interpret).resolve(self.forward, *arrays)
        if not (interpret or backends.available(name)):
            (first, *rest), tree = jax.tree.flatten(arrays)
            tied = backends.require_device(name, interpret, first)
            arrays = jax.tree.unflatten(tree, [tied, *rest])
        name = "xla" if trivial else "auto" if backend == "auto" and not interpret else name
        return Call(self, spec, name, interpret and name != "xla"), arrays

    @functools.cached_property
    def compiled(self) -> Callable[..., PyTree]:
        """(call, *arrays) -> results."""

        def run(call: Call, *arrays: PyTree) -> PyTree:
            def on_shard(spec: Any, *local: PyTree) -> PyTree:
                return call._replace(spec=spec).differentiable(*local)

            op = self.forward.shard(on_shard, call.spec, *arrays)
            return sharding.over_explicit_axes(op, *arrays)

        run.__name__ = self.name  # which profiles show
        return jax.jit(run, static_argnums=0)

    @functools.cached_property
    def _with_derivative(self) -> Callable[..., PyTree]:
        def run(call: Call, *arrays: PyTree) -> PyTree:
            return call.launch(self.forward, *arrays)

        if self.vjp:
            with_vjp = jax.custom_vjp(run, nondiff_argnums=(0,))
            with_vjp.defvjp(*self.vjp, symbolic_zeros=True)
            return with_vjp
        with_jvp = jax.custom_jvp(run, nondiff_argnums=(0,))
        with_jvp.defjvp(self.jvp)
        return with_jvp


class Call(NamedTuple):
    """All that is fixed at compile time."""

    op: Op
    spec: Any
    backend: str  # "auto" is resolved at each launch, for the platform that it is lowered for
    interpret: bool

    def with_spec(self, **changes: Any) -> Call:
        return self._replace(spec=dataclasses.replace(self.spec, **changes))

    def resolve(self, step: Pass, *arrays: PyTree) -> str:
        def reason(backend: str) -> str | None:
            return step.unsupported(backend, self.spec, *arrays)

        return backends.choose(self.op.name, self.op.backends, self.backend, self.interpret, reason)

    def differentiable(self, *arrays: PyTree) -> PyTree:
        """The forward pass with its derivative rule, which may itself call this."""
        return self.op._with_derivative(self, *arrays)

    def launch(self, step: Pass, *arrays: PyTree) -> PyTree:
        """Runs a pass on each shard of the automatic mesh axes. It has no derivative."""

        def on_backend(spec: Any, *local: PyTree) -> PyTree:
            name = self.backend
            name = self._replace(spec=spec).resolve(step, *local) if name == "auto" else name
            module = backends.load(self.op.backends, name)
            return step.run(module, spec, *local, interpret=self.interpret)

        def with_vmap(spec: Any, *local: PyTree) -> PyTree:
            if (rule := step.vmap) is None:
                return on_backend(spec, *local)
            run = jax.custom_batching.custom_vmap(functools.partial(on_backend, spec))

            @run.def_vmap
            def _(size: int, mapped: PyTree, *local: PyTree) -> PyTree:
                results = rule(with_vmap, spec, size, mapped, *local)
                return results, jax.tree.map(lambda _: True, results)

            with backends.own_settings():
                return run(*local)

        if step.plain_xla and self.backend == "xla":
            return on_backend(self.spec, *arrays)
        op = step.shard(with_vmap, self.spec, *arrays)
        return sharding.over_auto_axes(op, *arrays, by_platform=self.backend == "auto")


def instantiate(cotangents: PyTree) -> PyTree:
    """Arrays of zeros in place of symbolic ones."""

    def dense(x: Any) -> Any:
        symbolic = isinstance(x, jax.custom_derivatives.SymbolicZero)
        return jax.interpreters.ad.zeros_like_aval(x.aval) if symbolic else x

    return jax.tree.map(dense, cotangents)
