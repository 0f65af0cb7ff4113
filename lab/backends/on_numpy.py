"""The backends that need only NumPy: the reference, and a user's NumPy function."""

import time

import numpy as np

from lab import devices, expected, output, turns
from npu_runner.core.user_function import UserFunction
from npu_runner.store import Case, Timing
from npu_runner.worker import KeepLast, Result, Settings, time_wall


class Reference:
    """Option: `sample_rows`, the query positions checked in each sequence; 0 for all."""

    def __init__(self, settings: Settings) -> None:
        self.device, self.versions = devices.cpu_name(), output.versions("numpy")
        turns.OF_THIS_PROCESS.update(settings.options)
        rows = settings.options.get("sample_rows")
        self._sample_rows = None if rows is None else int(rows)

    def run(self, case: Case, inputs: dict[str, np.ndarray]) -> Result:
        result = expected.compute(case, inputs, self._sample_rows)
        return Result(expected.packed(result), expected.OP_CALLED, notes=expected.notes(result))


class Function:
    def __init__(self, settings: Settings) -> None:
        self._function, self._settings = UserFunction(settings, "numpy"), settings
        self.device = devices.cpu_name()
        self.versions = output.versions("numpy") | self._function.versions

    def run(self, case: Case, inputs: dict[str, np.ndarray]) -> Result:
        forward, notes = self._function.bind(case)
        start = time.perf_counter()
        results = forward(inputs)
        first_call_s = time.perf_counter() - start
        outputs = {name: np.array(value) for name, value in results.items()}
        if not self._settings.repeats:
            return Result(outputs, self._function.name, None, notes)
        timed = KeepLast(lambda: forward(inputs))
        with turns.take(self._settings.options):
            samples = time_wall(timed, self._settings)
        timing = Timing("wall", samples, first_call_s, "time.perf_counter")
        return Result(outputs, self._function.name, timing, notes, last=timed.last)
