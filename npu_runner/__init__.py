"""Runs stored cases with PyTorch. Importing this package, `store` or `worker` needs only NumPy."""

from __future__ import annotations

TYPE_CHECKING = False  # `python -m` would look for `typing` in the current folder
if TYPE_CHECKING:
    import os
    from collections.abc import Iterable

    from npu_runner.capture.recorder import Recorder
    from npu_runner.store import Store


def record(
    store: Store | str | os.PathLike[str],
    *,
    prefix: str = "call",
    limit: int | None = None,
    ops: str | Iterable[str] = (),
) -> Recorder:
    """Within `with record(store):`, stores each attention and router call of this thread.

    A call becomes the case PREFIX-NUMBER, and its output the run `recorded-npu`, `recorded-cuda`
    or `recorded-cpu`. `limit` stops after that many cases. `ops` names other ATen or torch_npu
    ops to store. A call that no case can express gives a warning and is listed in the store, and
    the model goes on. The model must run eagerly.
    """
    from npu_runner.capture.recorder import Recorder

    return Recorder(store, prefix, limit, ops)
