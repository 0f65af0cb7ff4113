"""The estimated time of our TPU kernel on a stored case. It computes nothing, so has no verdict."""

import jax
import numpy as np

from lab import cycles, devices, output
from lab.backends import library, on_jax
from npu_runner.ops import OPS
from npu_runner.store import ESTIMATE, Case, Timing
from npu_runner.worker import Result, Settings, Unavailable


class Estimate:
    def __init__(self, settings: Settings) -> None:
        chip = settings.options["chip"]
        if not cycles.available():
            raise Unavailable(devices.NO_LIBTPU)
        self.chip, self.device = chip, f"TPU {chip} (estimate)"
        self.versions = output.versions("jax", "libtpu")

    def run(self, case: Case, inputs: dict[str, np.ndarray]) -> Result:
        call = library.prepare("tpu", False, case, inputs)
        program = on_jax.with_gradients(call.forward, OPS[case.op]) if case.grad else call.forward
        jax.eval_shape(program, inputs)  # so that what the kernels lack is "unsupported"
        row = cycles.estimate(program, inputs, chip=self.chip)
        if row.microseconds is None:
            raise ValueError(row.reason or row.notes[0])
        what = f"estimated, not measured; bound by {row.bound}"
        notes = [what, *filter(None, [row.error_text]), *row.notes]
        timing = Timing(ESTIMATE, [row.microseconds], method="oplab cycles")
        return Result({}, call.op_called, timing, notes, {"bound": row.bound, "error": row.error})
