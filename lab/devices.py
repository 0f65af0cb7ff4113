"""Which accelerators this machine has, from its device files: no driver or framework is loaded."""

import contextlib
import os
import platform
import shutil
from pathlib import Path
from typing import Any

NO_LIBTPU = (
    "the TPU compiler (libtpu) is not installed; in a clone, run: pip install '.[tpu]' "
    "(Linux on x86-64; no TPU is needed)"
)
_GOOGLE_PCI_VENDOR = "0x1ae0"


def absent(kind: str) -> str | None:
    """Why there is no "cuda", "tpu" or "ascend" device; None if there is one, and for "cpu"."""
    if kind == "cuda":
        if not (_has_device_file("nvidiactl") or shutil.which("nvidia-smi")):
            return "no NVIDIA GPU"
        if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
            return "no NVIDIA GPU: CUDA_VISIBLE_DEVICES hides them all"
    if kind == "tpu" and not (_has_device_file("accel[0-9]*", "vfio/[0-9]*") and _has_google_pci()):
        return "no TPU"
    if kind == "ascend" and not _has_device_file("davinci*"):
        return "no Ascend device"
    return None


def cpu_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_name() -> str:
    model = platform.machine()
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        model = next(line for line in lines if line.startswith("model name")).split(":", 1)[1]
    return f"CPU ({' '.join(model.split())})"


def name_of(device: Any) -> str:
    """Of one of JAX's."""
    return cpu_name() if device.platform == "cpu" else device.device_kind


def _has_device_file(*patterns: str) -> bool:
    return any(any(Path("/dev").glob(pattern)) for pattern in patterns)


def _has_google_pci() -> bool:
    vendors = Path("/sys/bus/pci/devices").glob("*/vendor")
    return any(path.read_text().strip() == _GOOGLE_PCI_VENDOR for path in vendors)
