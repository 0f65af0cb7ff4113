"""Recording in vLLM's workers, which run the model in other processes."""

from __future__ import annotations

import os
from typing import Any

from npu_runner.capture.recorder import Recorder
from npu_runner.store import Store
from npu_runner.worker import one_line

EXTENSION = f"{__name__}.WorkerExtension"


class WorkerExtension:
    """vLLM adds these methods to each worker. An exception in one would end the engine."""

    def npu_runner_start(self, *arguments: Any) -> str:
        """Why the recording could not start; empty if it has."""
        try:
            self._npu_runner = Recorder(*arguments).__enter__()
        except Exception as error:
            return one_line(error)
        return ""

    def npu_runner_stop(self) -> tuple[list[str], list[tuple[str, str]]]:
        if (recorder := vars(self).pop("_npu_runner", None)) is None:
            return [], []
        recorder.__exit__(None, None, None)
        return recorder.cases, recorder.skipped


class EngineRecorder:
    """Takes `Recorder`'s arguments. It has all workers' `cases` and `skipped` once it has ended."""

    def __init__(self, engine: Any, store: Store | str | os.PathLike[str], *arguments: Any) -> None:
        config = engine.llm_engine.vllm_config
        if config.parallel_config.worker_extension_cls != EXTENSION or (
            not config.model_config.enforce_eager
        ):
            raise ValueError(
                f"give vLLM enforce_eager=True and worker_extension_cls={EXTENSION!r}: "
                "the recorder must be in its workers, and cannot see a replayed graph"
            )
        root = os.path.abspath(store.root if isinstance(store, Store) else store)
        self._engine, self._arguments = engine, (root, *arguments)
        self.cases: list[str] = []
        self.skipped: list[tuple[str, str]] = []

    def __enter__(self) -> EngineRecorder:
        problems = self._engine.collective_rpc("npu_runner_start", args=self._arguments)
        if problem := next(filter(None, problems), ""):
            self._engine.collective_rpc("npu_runner_stop")
            raise ValueError(f"a worker cannot record: {problem}")
        return self

    def __exit__(self, *_: object) -> None:
        for cases, skipped in self._engine.collective_rpc("npu_runner_stop"):
            self.cases += cases
            self.skipped += [(op, reason) for op, reason in skipped]
        self.cases.sort()
