"""Replaying a JAX port against a golden run: freely, then module by module, then backwards."""

import contextlib
import inspect
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from lab import devices, frameworks, output, ports
from lab.ports import flax_modules
from lab.ports.reporter import Refused, Reporter
from lab.ports.taps import Taps
from npu_runner.signoff.cases import Golden, flatten
from npu_runner.signoff.free import FreeRun
from npu_runner.signoff.names import NameMap, Names
from npu_runner.signoff.observer import Observer
from npu_runner.signoff.rounding import UNITS
from npu_runner.signoff.session import Replay
from npu_runner.store import Store
from npu_runner.worker import one_line

# It is part of jit's cache key, so a program with taps and one without never stand for each other.
_PROGRAMS = jax.make_user_context()
_NUMBERS = itertools.count()
_CPU_SUMS = 4.0  # XLA's CPU backend sums over tokens in 16 bits: up to 2.6% off in bfloat16


def replay(
    store: Store | str | os.PathLike[str],
    function: Callable[..., Any],
    name: str = "port",
    *,
    names: NameMap | None = None,
    precision: str | None = None,
    versions: Mapping[str, str] | None = None,
) -> list[str]:
    """Stores a JAX port's results beside those of the store's golden run, as the backend `name`.

    `function` gets the stored inputs that it names, and returns the model's result. With a
    parameter `cache`, it gets None at first, and returns (result, the next step's cache). `names`
    maps the port's names to the golden model's. `precision` is the dtype that the port may round
    to; by default, that of most tapped values. `versions` are stored. Returns the cases' names.
    """
    if "torch" in frameworks.of_values([function]):
        raise Refused("lab.replay takes a JAX port; give a PyTorch one to npu_runner.replay")
    try:
        port = _Port(Golden(store), function, Names(names))
        Replay.check(name, precision)
    except ValueError as error:
        raise Refused(str(error)) from None
    device = jax.devices()[0]
    about = devices.name_of(device), output.versions("jax") | dict(versions or {})
    free, judged = FreeRun(port.golden), None
    try:
        with port.tapped():
            port.run(free)
            port.check_taps()
            judged = Replay(port.golden, name, precision or port.precision(), *about)
            if device.platform == "cpu" and judged.precision != "float32":
                judged.parameter_slack = _CPU_SUMS
            port.run(judged)
        if port.golden.has_gradients:
            with port.tapped():
                port.run_backwards(judged)
    except Exception as error:
        if judged or not isinstance(error, Refused):  # an earlier replay must not stand for this
            (judged or Replay(port.golden, name, "float32", *about)).fail(None, one_line(error))
        raise
    judged.finish(free)
    return [case.name for case in port.golden.cases]


class _Port:
    def __init__(self, golden: Golden, function: Callable[..., Any], names: Names) -> None:
        self.golden, self._function, self._names = golden, function, names
        self._reporter = Reporter(golden, names)
        self._taps = Taps(self._reporter)
        self._signature = inspect.signature(function)
        self._takes = self._signature.parameters
        if golden.decode and not self._takes.keys() & {"cache", "step"}:
            raise ValueError(
                "the golden run has decode steps, so the port needs a parameter `cache`, and must "
                "return (result, cache); one that keeps its own may take `step` instead"
            )
        for step in range(len(golden.roots)):
            try:
                self._signature.bind(**self._arguments(step, None))
            except TypeError as error:
                stored = ", ".join(golden.inputs(step))
                raise ValueError(f"the port gets {stored} by name, and is {error}") from None

    @contextlib.contextmanager
    def tapped(self) -> Iterator[None]:
        if ports.active:
            raise Refused("another replay is running in this process; run them one at a time")
        ports.active = self._taps.tap
        try:
            with _PROGRAMS(next(_NUMBERS)), flax_modules.tapped(self._taps.around):
                yield
        finally:
            ports.active = None
            self._taps.reset()

    def run(self, observer: Observer) -> None:
        cache = None
        for step, root in enumerate(self.golden.roots):
            self._reporter.begin(observer, step)
            results, cache = self._call(step, cache)
            arrays = {key: np.asarray(x) for key, x in results.items()}
            jax.block_until_ready(cache)
            self._reporter.check()
            if not arrays:
                raise Refused("the port returned no array; return the model's logits or its result")
            self._results = {key: x.dtype.name for key, x in arrays.items()}
            observer.outputs(root, arrays)

    def run_backwards(self, observer: Replay) -> None:
        """From the golden gradient of the model's result."""
        root = self.golden.roots[0]

        def forward(anchor: jax.Array) -> tuple[dict[str, jax.Array], jax.Array | None]:
            self._taps.anchor = anchor
            results = self._call(0, None)[0]
            results = {key: x for key, x in results.items() if observer.has_gradient(root, key)}
            return results, self._taps.link()

        if not any(observer.has_gradient(root, key) for key in self._results):
            starts = ", ".join(x for x in root.outputs if self.golden.spec(root.of_gradient(x)))
            warnings.warn(f"no gradient is judged: the port does not return {starts}", stacklevel=3)
            return
        self._reporter.begin(observer, 0)
        try:
            (results, link), pull_back = jax.vjp(forward, jnp.zeros((), jnp.float32))
        except jax.errors.TracerArrayConversionError:
            warnings.warn("no gradient is judged: the port goes through NumPy", stacklevel=3)
            return
        seeds = {
            key: x * 0 + jnp.asarray(observer.gradient(root, key, np.asarray(x)), x.dtype)
            for key, x in results.items()
        }
        jax.block_until_ready(pull_back((seeds, link)))
        self._reporter.check()
        self._reporter.report_cut()

    def precision(self) -> str:
        counts = self._reporter.dtypes or dict.fromkeys(self._results.values(), 1)
        known = [name for name in UNITS if name in counts]
        return max(known, key=lambda name: (counts[name], UNITS[name]), default="float32")

    def check_taps(self) -> None:
        reporter = self._reporter
        try:
            paths = {site.path.replace("{}", "0") for site in reporter.traced}
            self._names.check(paths, [*reporter.known_paths(), *self.golden.owners])
        except ValueError as error:
            raise Refused(str(error)) from None
        modules = [site for site in reporter.traced if site.level is not None]
        if modules and not reporter.ran:
            warnings.warn(
                f"no Flax module, such as {min(x.path for x in modules)}, has a golden module's "
                "path, so only the model's result is judged; map them with names=",
                stacklevel=3,
            )
        idle = (x for x in reporter.traced - reporter.ran if x.level is None and not x.is_parameter)
        if unused := sorted(site.path for site in idle):
            warnings.warn(
                f"the taps {', '.join(unused)} never ran; go on with what lab.tap returns",
                stacklevel=3,
            )

    def _call(self, step: int, cache: object) -> tuple[dict[str, Any], object]:
        result = self._function(**self._arguments(step, cache))
        if "cache" in self._takes:
            if not (isinstance(result, tuple) and len(result) == 2):
                raise Refused("a port that takes `cache` must return (result, cache)")
            result, cache = result
        return flatten(result), cache

    def _arguments(self, step: int, cache: object) -> dict[str, Any]:
        takes_all = any(x.kind is x.VAR_KEYWORD for x in self._takes.values())
        inputs = self.golden.inputs(step)
        stored = {key: x for key, x in inputs.items() if takes_all or key in self._takes}
        given = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, stored)
        return given | {k: x for k, x in (("cache", cache), ("step", step)) if k in self._takes}
