"""Runs stored cases with PyTorch. Importing this package, `store` or `worker` needs only NumPy."""

from __future__ import annotations

TYPE_CHECKING = False  # `python -m` would look for `typing` in the current folder
if TYPE_CHECKING:
    import os
    from collections.abc import Callable, Iterable
    from typing import Any

    from npu_runner.capture.recorder import Recorder
    from npu_runner.capture.vllm import EngineRecorder
    from npu_runner.signoff.names import NameMap
    from npu_runner.store import Store


def record(
    store: Store | str | os.PathLike[str],
    *,
    prefix: str = "call",
    limit: int | None = None,
    ops: str | Iterable[str] = (),
    engine: object = None,
    max_weights_gib: float | None = None,
) -> Recorder | EngineRecorder:
    """Within `with record(store):`, stores this thread's calls of the ops that a store holds.

    A call becomes the case PREFIX-NUMBER, and its output the run `recorded-npu`, `recorded-cuda`
    or `recorded-cpu`. `limit` stops after that many cases. `ops` names other ATen or vendor
    ops to store. A call that no case can express gives a warning and is listed in the store, and
    the model goes on. The model must run eagerly. With a vLLM `engine`, its workers record.

    The cases of experts hold their weights, up to `max_weights_gib` (4) in all; 0 leaves them out.
    """
    from npu_runner.capture.recorder import Recorder
    from npu_runner.capture.vllm import EngineRecorder
    from npu_runner.core.room import MAX_WEIGHTS_GIB

    max_weights_gib = MAX_WEIGHTS_GIB if max_weights_gib is None else max_weights_gib
    arguments = store, prefix, limit, ops if isinstance(ops, str) else [*ops], None, max_weights_gib
    return Recorder(*arguments) if engine is None else EngineRecorder(engine, *arguments)


def golden(
    store: Store | str | os.PathLike[str],
    model: Any,
    *,
    decode: int = 0,
    loss: Callable[[Any], Any] | None = None,
    **inputs: Any,
) -> list[str]:
    """Runs the trusted PyTorch model on `inputs`, and stores each module's call as a case.

    `decode` feeds that many last tokens one by one through the cache. The backward pass is stored
    too if the model returns a loss, or `loss` makes one of its result. Returns the cases' names.
    """
    from npu_runner.signoff.golden import make

    return make(store, model, inputs, decode=decode, loss=loss)


def replay(
    store: Store | str | os.PathLike[str],
    port: Any,
    name: str = "port",
    *,
    names: NameMap | None = None,
    precision: str | None = None,
) -> list[str]:
    """Runs a PyTorch port on the golden run's inputs, and stores its values as the backend `name`.

    Each module's result is then replaced by the golden one, so that a fault shows once. `names`
    maps the port's modules to the golden ones, and `precision` is the dtype that it computes in,
    if that is not plain from its weights and results. `oplab compare` gives the verdicts.
    """
    from npu_runner.signoff.cases import Golden
    from npu_runner.signoff.replay import run

    return run(Golden(store), port, name, names, precision)
