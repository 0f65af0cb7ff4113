"""Makes the real torch_npu, imported over stub libraries, believe that the CPU is a card.

    python card.py JOBS.json

Each job is {"soc": N, "environment": {...}} with "argv" for the runner or "script" to execute.
Jobs share this process, since importing torch_npu takes seconds.
"""

import contextlib
import importlib
import json
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
import torch_npu
from scores import LAUNCHES

from npu_runner import cli

importlib.import_module("npu_ops")
importlib.import_module("expert_ops")
importlib.import_module("delta_ops")
importlib.import_module("indexer_op")
importlib.import_module("sparse_ops")
KERNEL_US, EVENT_MS = 7.0, 0.25


class Event:
    def __init__(self, enable_timing):
        assert enable_timing

    def record(self):
        pass

    def elapsed_time(self, end):
        return EVENT_MS


class Profile(contextlib.nullcontext):
    """Follows torch_npu's real schedule, and writes the table that its profiler writes."""

    def __init__(self, *, activities, schedule, on_trace_ready):
        super().__init__(self)
        assert torch_npu.profiler.ProfilerActivity.NPU in activities
        self.schedule, self.folder, self.steps = schedule, Path(on_trace_ready), 0
        LAUNCHES.clear()

    def step(self):
        if self.schedule(self.steps) == torch_npu.profiler.ProfilerAction.RECORD_AND_SAVE:
            path = self.folder / "host_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv"
            path.parent.mkdir(parents=True)
            rows = [f"0,{name},{at}.5\t,{KERNEL_US}" for at, name in enumerate(LAUNCHES)]
            path.write_text("\n".join(["Step Id,Name,Start Time(us),Duration(us)", *rows]))
        LAUNCHES.clear()
        self.steps += 1


def card(soc):
    return mock.patch.multiple(
        torch_npu.npu,
        is_available=lambda: True,
        device_count=lambda: 2,
        set_device=lambda index: None,
        get_device_name=lambda index: f"CPU stand-in {index} for SoC {soc}",
        get_soc_version=lambda: soc,
        synchronize=lambda: None,
        reset_peak_memory_stats=lambda: None,
        max_memory_allocated=lambda: 1,
        set_deterministic_level=lambda level: None,
        Event=Event,
    )


def main():
    torch.set_num_threads(1)
    torch.Tensor.npu = torch.Tensor.clone
    torch_npu.profiler.profile, torch_npu.profiler.tensorboard_trace_handler = Profile, str
    for job in json.loads(Path(sys.argv[1]).read_text()):
        with (
            card(job["soc"]) if job["soc"] else contextlib.nullcontext(),
            mock.patch.dict(
                os.environ, job.get("environment", {}), STANDIN_SOC=str(job["soc"] or 0)
            ),
        ):
            if "script" in job:
                runpy.run_path(job["script"], run_name="__main__")
            else:
                cli.main(job["argv"])


if __name__ == "__main__":
    main()
