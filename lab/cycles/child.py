"""The process that holds the TPU compiler. It answers one job after another with a row."""

from __future__ import annotations

import dataclasses
import re
import shutil
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

import cloudpickle

from lab.cycles import chips, dump, roofline
from lab.cycles.programs import BadProgram, Lower, OnOneDevice
from lab.cycles.row import Row
from lab.cycles.targets import Target

if TYPE_CHECKING:
    import jax

REASON_LENGTH = 600


@dataclasses.dataclass(frozen=True)
class Job:
    lower: Lower
    name: str
    chip: str
    trips: int
    keep: Path | None  # a folder for the compiler's listings
    floor_only: bool = False  # lowers `lower`, which is an `OnOneDevice`, and compiles nothing


def serve(connection: Connection, folder: Path) -> None:
    while True:
        try:
            path, pickled = connection.recv()
        except EOFError:
            return
        sys.path[:] = dict.fromkeys([*path, *sys.path])
        try:
            job = _unpickle(pickled)
            answer: Row | BadProgram = _floor(job) if job.floor_only else _compile(job, folder)
        except BadProgram as error:
            answer = error
        connection.send(answer)


def _unpickle(pickled: bytes) -> Job:
    try:
        return cloudpickle.loads(pickled)
    except (ImportError, AttributeError) as error:
        raise BadProgram(f"the compiler's process cannot import the function: {error}") from None


def offline_devices(chip: str, megacore: bool = True) -> list[jax.Device]:
    """The devices of a 2x2 slice, to compile for. The process needs `compiler.environment`."""
    from jax.experimental import topologies

    from pallas_fa import _jax_compat

    _jax_compat.target_installed_libtpu()
    # A rented v4 runs both cores as one device. A v5p's topology does so by default.
    options = {"chip_config_name": "megacore"} if chip == "v4" and megacore else {}
    return topologies.get_topology_desc(chips.TABLE[chip].topology, "tpu", **options).devices


def _floor(job: Job) -> Row:
    import jax

    from pallas_fa import backends

    assert isinstance(job.lower, OnOneDevice)
    chip, own = chips.TABLE[job.chip], job.lower
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), own.shapes)
    try:
        with chip.as_abstract_device(), backends.targeting("tpu"):
            traced = jax.jit(own.program).trace(*shapes)
            traced.lower(lowering_platforms=("tpu",))
        work = own.function.work(own.shapes) if isinstance(own.function, Target) else None
        return roofline.row(job.name, chip, work or roofline.of_jaxpr(traced.jaxpr))
    except BadProgram:
        raise
    except Exception as error:
        return Row(job.name, job.chip, "failed", _reason(error))


def _compile(job: Job, folder: Path) -> Row:
    devices = offline_devices(job.chip)
    # libtpu's handlers would spend seconds on a crash report that nobody receives.
    for number in (signal.SIGABRT, signal.SIGSEGV, signal.SIGILL, signal.SIGFPE, signal.SIGBUS):
        signal.signal(number, signal.SIG_DFL)
    try:
        own = job.lower if isinstance(job.lower, OnOneDevice) else None
        if own and job.chip == "v4" and not own.can_use_two_cores(devices):
            devices = offline_devices(job.chip, megacore=False)  # as the published counts were
        lowered = job.lower(devices)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        hlo = lowered.compile().as_text() or ""
        dump.complete(folder, hlo, own.launches(devices) if own else [])
    except BadProgram:
        raise
    except Exception as error:
        return Row(job.name, job.chip, "failed", _reason(error))
    if job.keep:
        shutil.copytree(folder, job.keep, dirs_exist_ok=True)
    try:
        return dump.Dump(folder, chips.TABLE[job.chip]).row(job.name, job.trips)
    except (LookupError, ValueError) as error:
        reason = f"it compiles, but its listings cannot be read: {_reason(error)}"
        return Row(job.name, job.chip, "failed", reason)


def _reason(error: Exception) -> str:
    text = re.split(r"Please report a bug|\n-{20}|\n\s*at location:", str(error))[0]
    return f"{type(error).__name__}: {' '.join(text.split())}"[:REASON_LENGTH]


def main() -> None:
    serve(Connection(int(sys.argv[1])), Path(sys.argv[2]))
