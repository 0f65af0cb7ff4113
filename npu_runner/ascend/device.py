"""The card as torch_npu sees it. Importing this module imports no torch."""

from __future__ import annotations

import csv
import importlib
import importlib.util
import os
import platform
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from npu_runner.ascend.errors import ERROR_SETTINGS, cann_text
from npu_runner.ascend.launch import Samples
from npu_runner.worker import Unavailable, one_line, require

if TYPE_CHECKING:
    import torch

SOURCE_CANN = "source CANN's set_env.sh, such as /usr/local/Ascend/ascend-toolkit/set_env.sh"
_CANN_LIBRARIES = ("libascend", "libhccl", "libacl", "libge_", "libgraph", "libopapi")
# By `get_soc_version`.
_FAMILIES = {"910B": range(220, 240), "A3": range(250, 260), "950": range(260, 270)}


def load_torch_npu() -> ModuleType:
    """The module, once it has a card. Otherwise Unavailable says which part is missing."""
    for name in ("torch", "torch_npu"):
        if name not in sys.modules and importlib.util.find_spec(name) is None:
            raise Unavailable(
                f"{name} is not installed for {sys.executable}; install torch and torch_npu of "
                "one version there, or name another Python with --runner-python (a 950 can do "
                "without them, given --option abi=A, A2, B or C)"
            )
    try:
        importlib.import_module("torch")
        torch_npu = importlib.import_module("torch_npu")
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:  # torch wraps the error of a backend that it loads
            cause = cause.__cause__
        raise Unavailable(_import_problem(one_line(cause).removeprefix("ImportError: "))) from error
    if not torch_npu.npu.is_available():
        raise Unavailable(no_card())
    return torch_npu


def _import_problem(cause: str) -> str:
    if "libascend_hal" in cause:
        return f"no Ascend driver: {cause}; install it, or mount it into this container"
    if "cannot open shared object" in cause and any(name in cause for name in _CANN_LIBRARIES):
        return f"no CANN: {cause}; {SOURCE_CANN}"
    return f"torch_npu fails on import: {cause}; its version must match torch's and CANN's"


def current_family() -> str:
    """The chip that torch_npu is using; empty if it is not loaded, or on any other."""
    soc = sys.modules["torch_npu"].npu.get_soc_version() if "torch_npu" in sys.modules else None
    return next((name for name, socs in _FAMILIES.items() if soc in socs), "")


def no_card() -> str:
    visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    hint = "" if visible is None else f" with ASCEND_RT_VISIBLE_DEVICES={visible!r}"
    return f"no Ascend card: CANN loads but finds no device{hint}; check `npu-smi info`"


def check_index(index: int, count: int) -> None:
    if index >= count:
        raise Unavailable(
            f"there is no device {index}: {count} can be seen, numbered from 0 after "
            "ASCEND_RT_VISIBLE_DEVICES is applied"
        )


def cann_version() -> str:
    """From torch_npu if it is loaded and knows, or else from the toolkit's own files."""
    try:
        version = sys.modules["torch_npu"].npu.utils.get_cann_version()
    except (KeyError, AttributeError, RuntimeError):
        version = ""
    if version:
        return str(version)
    home = os.environ.get("ASCEND_HOME_PATH")
    for path in sorted(Path(home).glob("*/version.info")) if home else ():
        for line in path.read_text(errors="replace").splitlines():
            if line.lower().startswith("version="):
                return line.partition("=")[2].strip()
    return "unknown"


class TorchDevice:
    def __init__(self, index: int, profile: bool) -> None:
        os.environ.update(ERROR_SETTINGS)
        self.torch_npu = load_torch_npu()
        self.npu, self._profile, self._deterministic = self.torch_npu.npu, profile, False
        check_index(index, self.npu.device_count())
        try:
            self.npu.set_device(index)
            self.name: str = self.npu.get_device_name(index)
            soc = self.npu.get_soc_version()
        except RuntimeError as error:
            raise Unavailable(
                f"Ascend device {index} does not start: {cann_text(error)}"
            ) from error
        self.family = current_family()
        if not self.family:
            raise Unavailable(f"{self.name} (SoC version {soc}) is not a 910B, an A3 or a 950")
        self.versions = {
            "python": platform.python_version(),
            "torch": str(sys.modules["torch"].__version__),
            "torch_npu": str(self.torch_npu.__version__),
            "cann": cann_version(),
        }

    @property
    def target(self) -> torch.device:
        return sys.modules["torch"].zeros(1).npu().device

    def op(self, name: str) -> Callable[..., Any]:
        require(hasattr(self.torch_npu, name), f"torch_npu {self.versions['torch_npu']} lacks it")
        return getattr(self.torch_npu, name)

    def synchronize(self) -> None:
        self.npu.synchronize()

    def reset_peak(self) -> None:
        self.npu.reset_peak_memory_stats()

    def peak_bytes(self) -> int:
        return int(self.npu.max_memory_allocated())

    def set_deterministic(self, wanted: bool) -> None:
        if wanted != self._deterministic:
            if hasattr(self.npu, "set_deterministic_level"):
                self.npu.set_deterministic_level(int(wanted))
            else:
                sys.modules["torch"].use_deterministic_algorithms(wanted)
            self._deterministic = wanted

    def time(self, call: Callable[[], object], count: int) -> Samples:
        if self._profile:
            try:
                if samples := self._kernel_times(call, count):
                    return samples
            except Exception:  # it needs CANN's profiling tools and their Python packages
                traceback.print_exc()
                self._profile = False
        pairs = [[self.npu.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
        for start, end in pairs:
            start.record()
            call()
            end.record()
        self.synchronize()
        return Samples([1000 * start.elapsed_time(end) for start, end in pairs], [])

    def _kernel_times(self, call: Callable[[], object], count: int) -> Samples | None:
        profiler = self.torch_npu.profiler
        with tempfile.TemporaryDirectory(prefix="npu-profile-") as folder:
            with profiler.profile(
                activities=[profiler.ProfilerActivity.CPU, profiler.ProfilerActivity.NPU],
                schedule=profiler.schedule(wait=0, warmup=1, active=1, repeat=1),
                on_trace_ready=profiler.tensorboard_trace_handler(folder),
            ) as session:
                for calls in (1, count):
                    for _ in range(calls):
                        call()
                    self.synchronize()
                    session.step()
            rows = []
            for path in Path(folder).rglob("kernel_details.csv"):
                with open(path, newline="", encoding="utf-8-sig") as file:
                    rows += list(csv.DictReader(file))
        if not rows or len(rows) % count:
            return None
        rows.sort(key=lambda row: float(row["Start Time(us)"]))
        times = np.reshape([float(row["Duration(us)"]) for row in rows], (count, -1))
        return Samples(times.sum(1).tolist(), list(dict.fromkeys(row["Name"] for row in rows)))
