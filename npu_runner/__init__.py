"""Runs stored cases with PyTorch. Importing this package, `store` or `worker` needs only NumPy."""

from __future__ import annotations

TYPE_CHECKING = False  # `python -m` would look for `typing` in the current folder
if TYPE_CHECKING:
    import os
    from collections.abc import Iterable

    from npu_runner.capture.recorder import Recorder
    from npu_runner.capture.vllm import EngineRecorder
    from npu_runner.store import Store


def record(
    store: Store | str | os.PathLike[str],
    *,
    prefix: str = "call",
    limit: int | None = None,
    ops: str | Iterable[str] = (),
    engine: object = None,
) -> Recorder | EngineRecorder:
    """Within `with record(store):`, stores this thread's calls of the ops that a store holds.

    A call becomes the case PREFIX-NUMBER, and its output the run `recorded-npu`, `recorded-cuda`
    or `recorded-cpu`. `limit` stops after that many cases. `ops` names other ATen or vendor
    ops to store. A call that no case can express gives a warning and is listed in the store, and
    the model goes on. The model must run eagerly. With a vLLM `engine`, its workers record.
    """
    from npu_runner.capture.recorder import Recorder
    from npu_runner.capture.vllm import EngineRecorder

    if engine is not None:
        return EngineRecorder(engine, store, prefix, limit, ops)
    return Recorder(store, prefix, limit, ops)
