"""What each platform has and lacks on this machine, found by one process for each framework."""

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from lab import backends, devices, output, runner_process
from npu_runner.core.supervisor import last_words

type Row = dict[str, Any]

PROBES = (
    ("ascend", "torch"),
    ("cuda", "jax"),
    ("cuda", "torch"),
    ("tpu", "jax"),
    ("cpu", "jax"),
    ("cpu", "torch"),
)
PLATFORMS = tuple(dict(PROBES))
_WITHOUT_THE_DEVICE = {
    "ascend": "use another machine's with `oplab run --host` or `oplab pack`",
    "cuda": "if one is fitted, install its driver; pallas-gpu-interpret runs without one",
    "tpu": "pallas-tpu-interpret and `oplab cycles` run without one",
}
_HOPPER = "9.0"


def examine(
    platforms: list[str], size: int, runner_python: str | None, timeout_s: float
) -> list[Row]:
    """A row for each device that a framework sees, and one for each framework that sees none.

    Its status is ok, failed, absent (no such device) or missing (software that it needs).
    """
    probes = [probe for probe in PROBES if probe[0] in platforms]
    return [
        {"platform": platform, "framework": framework, **row}
        for platform, framework in output.track("doctor", probes)
        for row in _probe(platform, framework, size, runner_python, timeout_s)
    ]


def _probe(
    platform: str, framework: str, size: int, runner_python: str | None, timeout_s: float
) -> Iterator[Row]:
    absent = devices.absent(platform)
    # Without the device its driver is not loaded. Ascend's loader can say what else is lacking.
    arguments = [platform, "--size", str(0 if absent and platform != "ascend" else size)]
    if framework == "torch":
        command = runner_process.command(["doctor", *arguments], runner_python)
        variables = runner_process.environment(runner_python)
    else:
        command = [sys.executable, "-P", "-m", "lab.doctor.jax_probe", *arguments]
        variables = backends.environment(platform)
    lines, trouble = _run(command, variables, timeout_s)
    versions = lines[0]["versions"] if lines else {}
    rows = lines[1:]
    if trouble and not any(row["status"] == "failed" for row in rows):
        rows.append({"status": "failed", "problem": trouble})
    if absent and all(row["status"] != "ok" for row in rows):
        causes = [absent, _WITHOUT_THE_DEVICE[platform]]
        causes += [f"also, {row['problem']}" for row in rows if absent not in row["problem"]]
        if platform == "tpu" and "libtpu" not in versions:
            causes.append(f"{devices.NO_LIBTPU}. Until then `oplab cycles` gives only a floor")
        versions = rows[-1].get("versions", versions) if rows else versions
        rows = [{"status": "absent", "problem": "; ".join(causes)}]
    for row in rows or [{"status": "missing", "problem": f"{framework} lists no device"}]:
        row = {"device": "", "versions": versions, **row}
        if row["versions"].get("compute capability", _HOPPER) != _HOPPER and not row["problem"]:
            row["problem"] = "pallas-gpu needs a Hopper GPU (H100, H200); use xla on this one"
        yield row


def _run(command: list[str], variables: dict[str, str], timeout_s: float) -> tuple[list[Row], str]:
    """A probe's reports, and how it ended if that was badly."""
    try:
        ended = subprocess.run(
            command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout_s
        )
        text, trouble = ended.stdout, ""
        if ended.returncode:
            last = last_words(ended.stderr.decode(errors="replace"))
            trouble = f"{command[0]} ended with status {ended.returncode}: {last}".rstrip(": ")
            if "No module named 'numpy'" in last:
                trouble += "; pip install numpy there"
    except subprocess.TimeoutExpired as error:
        text = error.stdout or b""
        trouble = f"no answer in {timeout_s:g} s; check the driver, or raise --timeout"
    return [json.loads(line) for line in text.splitlines() if line.startswith(b'{"')], trouble
