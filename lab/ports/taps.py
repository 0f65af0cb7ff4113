"""What a tap becomes in a replay's program: a trip to the host, with a gradient of its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import numpy as jnp
from jax.extend.core import get_opaque_trace_state

from lab.ports import flax_modules, on_host
from lab.ports.on_host import Arrays
from lab.ports.reporter import Refused, Reporter, Site
from npu_runner.signoff.cases import flatten, mapped


class Taps:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        # While gradients are taken, every tap depends on it, so that none is left out of them.
        self.anchor: jax.Array | None = None
        self._links: list[tuple[object, jax.Array]] = []  # by trace
        self._running: list[tuple[str, object]] = []  # Flax's modules

    def link(self) -> jax.Array | None:
        """The anchor, by way of this trace's taps so far. JAX would skip the backward half of a tap
        that no gradient reaches, and a `stop_gradient` would go unseen."""
        here = get_opaque_trace_state()
        return next((x for trace, x in reversed(self._links) if trace == here), self.anchor)

    def reset(self) -> None:
        self.anchor, self._links = None, []

    def tap(self, path: str, x: Any, index: Sequence[Any], is_input: bool, spec: Any) -> Any:
        if not flatten(x):
            raise Refused(f"lab.tap({path!r}) got no array, but {type(x).__name__}")
        site = self._reporter.named_site(path, len(index), is_input)
        if site.is_parameter and self.anchor is None:
            return x
        return self._through(site, x, index, spec)[0]

    def around(self, path: str, module: object, method: Callable[..., Any], *given: Any) -> Any:
        """A Flax module's call. Its first argument and its result are tapped."""
        (args, kwargs), level = given, sum(path == x for x, _ in self._running)
        if not path or (self._running and self._running[-1][1] is module):  # as from `super()`
            return method(*args, **kwargs)
        sites, ticket = self._reporter.module_sites(path, level), None
        if sites and args and hasattr(args[0], "shape") and on_host.is_whole(args[0]):
            first, ticket = self._through(sites[0], args[0])
            args = (first, *args[1:])
        self._running.append((path, module))
        try:
            if ticket is None or jax.sharding.get_abstract_mesh().manual_axes:
                result = method(*args, **kwargs)
            else:
                tap = functools.partial(self._parameter, ticket)
                with flax_modules.with_parameters(module, method, tap) as tapped:
                    result = tapped(*args, **kwargs)
        finally:
            self._running.pop()
        is_whole = all(map(on_host.is_whole, flatten(result).values()))
        return self._through(sites[1], result)[0] if sites and is_whole else result

    def _parameter(self, ticket: jax.Array, name: str, x: jax.Array, is_transposed: bool) -> Any:
        """Of the Flax module whose run has that ticket."""
        site = Site(name, False, is_parameter=True, level=0, is_transposed=is_transposed)
        return self._through(site, x, [ticket])[0]

    def _through(
        self, site: Site, x: Any, index: Sequence[Any] = (), spec: Any = None
    ) -> tuple[Any, jax.Array | None]:
        """Also the ticket that names this run of the tap, while gradients are taken."""
        found = {key: x for key, x in flatten(x).items() if isinstance(x, jax.typing.ArrayLike)}
        keys, arrays = list(found), [on_host.gather(jnp.asarray(x), spec) for x in found.values()]
        if not all(map(on_host.is_whole, arrays)):
            raise Refused(
                f"lab.tap({site.path!r}) got a part of an array, under shard_map; give it "
                "spec=PartitionSpec(...), or tap a sum after its psum"
            )
        if self.anchor is None:
            report = functools.partial(self._reporter.forward, site, keys)
            arrays, ticket = on_host.through(report, arrays, index)[0], None
        else:
            given = arrays, list(index), self.link()
            arrays, ticket, link = _edge(self._reporter, site, tuple(keys), *given)
            self._links.append((get_opaque_trace_state(), link))
        parts = {key: on_host.own_part(y, spec) for key, y in zip(keys, arrays, strict=True)}
        return mapped(x, parts.get), ticket


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _edge(reporter: Reporter, site: Site, keys: Sequence[str], *given: Any) -> Any:
    return _edge_forward(reporter, site, keys, *given)[0]


def _edge_forward(
    reporter: Reporter, site: Site, keys: Sequence[str], *given: Any
) -> tuple[Any, Arrays]:
    arrays, index, link = given
    if site.is_parameter:
        return (arrays, None, link), index
    arrays, ticket = on_host.through(functools.partial(reporter.again, site, keys), arrays, index)
    return (arrays, ticket, link), [ticket]


def _edge_backward(
    reporter: Reporter, site: Site, keys: Sequence[str], numbers: Arrays, cotangents: Any
) -> tuple[Arrays, None, jax.Array]:
    floats = {k: x for k, x in zip(keys, cotangents[0], strict=True) if x.dtype != jax.float0}
    report = functools.partial(reporter.backward, site, list(floats))
    arrays, axes = list(floats.values()), on_host.unchecked_axes()
    arrays, done = on_host.through(report, jax.lax.psum(arrays, axes), numbers)
    arrays = [x / jax.lax.axis_size(axes) for x in arrays] if axes else arrays
    forced = dict(zip(floats, arrays, strict=True))
    return [forced.get(key) for key in keys], None, done + cotangents[2]


_edge.defvjp(_edge_forward, _edge_backward)
