"""The process that holds the TPU compiler. It answers one job after another with a row."""

import dataclasses
import re
import shutil
import signal
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle
import jax
from jax.experimental import topologies

from lab.cycles import chips, dump, roofline
from lab.cycles.programs import BadProgram, Lower, OnOneDevice
from lab.cycles.row import Row
from lab.cycles.targets import Target
from pallas_fa import _jax_compat, backends

REASON_LENGTH = 600


@dataclasses.dataclass(frozen=True)
class Job:
    lower: Lower
    name: str
    chip: str
    trips: int
    keep: Path | None  # a folder for the compiler's listings
    floor_only: bool = False  # lowers `lower`, which is an `OnOneDevice`, and compiles nothing


def main() -> None:
    connection, folder = Connection(int(sys.argv[1])), Path(sys.argv[2])
    while True:
        try:
            path, pickled = connection.recv()
        except EOFError:
            return
        sys.path[:] = dict.fromkeys([*path, *sys.path])
        connection.send(_answer(pickled, folder))


def _answer(pickled: bytes, folder: Path) -> Row | BadProgram:
    try:
        job = cloudpickle.loads(pickled)
    except (ImportError, AttributeError) as error:
        return BadProgram(f"the compiler's process cannot import the function: {error}")
    try:
        return _floor(job) if job.floor_only else _compile(job, folder)
    except BadProgram as error:
        return error
    except Exception as error:
        return Row(job.name, job.chip, "failed", _reason(error))


def offline_devices(chip: str, megacore: bool = True) -> list[jax.Device]:
    """The devices of a 2x2 slice, to compile for. The process needs `compiler.environment`."""
    _jax_compat.target_installed_libtpu()
    # A rented v4 runs both cores as one device. A v5p's topology does so by default.
    options = {"chip_config_name": "megacore"} if chip == "v4" and megacore else {}
    return topologies.get_topology_desc(chips.TABLE[chip].topology, "tpu", **options).devices


def _floor(job: Job) -> Row:
    assert isinstance(job.lower, OnOneDevice)
    chip, own = chips.TABLE[job.chip], job.lower
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), own.shapes)
    with chip.as_abstract_device(), backends.targeting("tpu"):
        traced = jax.jit(own.program).trace(*shapes)
        traced.lower(lowering_platforms=("tpu",))
    work = own.function.work(own.shapes) if isinstance(own.function, Target) else None
    return roofline.row(job.name, chip, work or roofline.of_jaxpr(traced.jaxpr))


def _compile(job: Job, folder: Path) -> Row:
    devices = offline_devices(job.chip)
    # libtpu's handlers would spend seconds on a crash report that nobody receives.
    for number in (signal.SIGABRT, signal.SIGSEGV, signal.SIGILL, signal.SIGFPE, signal.SIGBUS):
        signal.signal(number, signal.SIG_DFL)
    own = job.lower if isinstance(job.lower, OnOneDevice) else None
    if own and job.chip == "v4" and not own.can_use_two_cores(devices):
        devices = offline_devices(job.chip, megacore=False)  # as the published counts were
    lowered = job.lower(devices)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    hlo = lowered.compile().as_text() or ""
    dump.complete(folder, hlo, own.launches(devices) if own else [])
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
