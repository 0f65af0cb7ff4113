"""The table of backends, and how each one's process is started."""

import dataclasses
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from lab import devices, runner_process
from lab.backends import user_files
from npu_runner.core.loading import FRAMEWORKS
from npu_runner.core.sources import changed, source_hash
from npu_runner.core.supervisor import Launch
from npu_runner.store import Run, check_name

REFERENCE = "reference"
# The keys of `--option` that some backend reads
OPTIONS = ("abi", "compile", "device", "framework", "kernel", "op", "timer", "torch_device")
RUNNER = "npu_runner"


@dataclasses.dataclass(frozen=True)
class Entry:
    name: str
    factory: str  # "module:function" of the worker's Settings, or RUNNER for the runner's table
    device: str = "cpu"  # "cpu", "cuda", "tpu", "ascend", or "any" for JAX's default
    interpreted: bool = False
    ordered_ties: bool = False  # whether it promises equal scores to the lower index
    options: Mapping[str, str] = dataclasses.field(default_factory=dict)
    source: str | None = None  # the hash of a user's file

    @property
    def in_lab(self) -> bool:
        """Whether it runs in the lab's Python, and not in the runner's."""
        return self.factory != RUNNER

    @property
    def timed(self) -> bool:
        return not self.interpreted and self.name != REFERENCE


def _ours(name: str, device: str) -> Entry:
    factory = f"lab.backends.library:{name.replace('-', '_')}"
    return Entry(name, factory, device, name.endswith("-interpret"), ordered_ties=True)


BACKENDS = {
    entry.name: entry
    for entry in (
        Entry(REFERENCE, "lab.backends.on_numpy:Reference", "any"),
        _ours("pallas-gpu", "cuda"),
        _ours("pallas-tpu", "tpu"),
        _ours("pallas-gpu-interpret", "cpu"),
        _ours("pallas-tpu-interpret", "cpu"),
        _ours("xla", "any"),
        Entry("cudnn", "lab.backends.cudnn:make", "cuda"),
        Entry("ascend", RUNNER, "ascend"),
        Entry("torch-cuda", RUNNER, "cuda"),
        Entry("torch-cpu", RUNNER),
    )
}
# These run only when they are named.
ESTIMATES = {
    name: Entry(name, "lab.backends.tpu_estimate:Estimate", options={"chip": chip})
    for name, chip in (
        ("pallas-tpu-estimate", "v6e"),
        *((f"pallas-tpu-estimate-{chip}", chip) for chip in ("v4", "v5e", "v5p", "v6e", "v7x")),
    )
}
_PACKAGES = FRAMEWORKS | dict.fromkeys(("numpy", "scipy"), "numpy")
_FUNCTION_FACTORIES = {
    "jax": ("lab.backends.on_jax:Function", "any"),
    "numpy": ("lab.backends.on_numpy:Function", "cpu"),
    "torch": (RUNNER, "any"),
}


def split(listed: Iterable[str] | None) -> list[str] | None:
    """The names in `--backends a,b --backends c`, each once."""
    if listed is None:
        return None
    names = [name.strip() for item in listed for name in item.split(",") if name.strip()]
    if not names:
        raise ValueError(f"--backends names no backend; use some of {', '.join(BACKENDS)}")
    return list(dict.fromkeys(name.lower() if name.lower() in BACKENDS else name for name in names))


def stored_name(name: str) -> str:
    """The folder of a backend's runs. A function's leaves out the folders of its file."""
    return check_name(Path(name).name if ".py:" in name else name, "backend")


def resolve(name: str, framework: str | None = None) -> Entry:
    """The entry of a backend's name, of FILE.py:FUNCTION, or of MODULE:FUNCTION."""
    if entry := BACKENDS.get(name) or ESTIMATES.get(name.lower()):
        return entry
    place, _, function = name.rpartition(":")
    source, package = None, place.partition(".")[0]
    if place.endswith(".py") and function.isidentifier():
        path = Path(place).expanduser().absolute()
        framework = framework or user_files.framework_of(path, function)
        options, source = {"file": str(path)}, source_hash(path)
    elif all(word.isidentifier() for word in f"{place}.{function}".split(".")):
        framework = _PACKAGES.get(package, framework)
        if framework is None:
            raise ValueError(
                f"there is no backend {name!r}; name a file as {place}.py:{function}, or say which "
                f"arrays the module {place} takes with --option framework=jax, torch or numpy"
            )
        options = {"module": place}
    else:
        raise ValueError(
            f"there is no backend {name!r}; use one of {', '.join(BACKENDS)}, "
            "pallas-tpu-estimate[-CHIP], FILE.py:FUNCTION or MODULE:FUNCTION"
        )
    if framework not in _FUNCTION_FACTORIES:
        raise ValueError(f"framework={framework} must be one of {', '.join(_FUNCTION_FACTORIES)}")
    factory, device = _FUNCTION_FACTORIES[framework]
    options |= {"function": function, "framework": framework}
    return Entry(stored_name(name), factory, device, options=options, source=source)


def name_to_type(run: Run) -> str | None:
    """What a user would type to run a stored run's backend here; None if there is nothing.

    It is only ever shown: a store may come from elsewhere, and must not choose code to run.
    """
    if run.backend in BACKENDS:
        return run.backend
    file, _, function = run.backend.rpartition(":")
    path = _file_of(run)
    return f"{path}:{function}" if path.name == file and os.path.isfile(path) else None


def edited_files(run: Run, file: Path | None = None) -> list[str] | None:
    """The files of a user's function that differ from what `run` ran; None if they are not here.

    `file` is the function's file, if it is no longer where it was.
    """
    if "source" not in run.versions:
        return []
    main = file or _file_of(run)
    if not os.path.isfile(main):
        return None
    return changed(main, {main.name: run.versions["source"], **run.details.get("imports", {})})


def _file_of(run: Run) -> Path:
    """A run from a host ran a copy, and `origin` is the file that was copied."""
    return Path(str(run.versions.get("origin") or run.versions.get("file", "")))


def launch(entry: Entry, arguments: Sequence[str], runner_python: str | None = None) -> Launch:
    """The local process of a backend. `arguments` are those of `npu_runner.worker`."""
    if not entry.in_lab:
        command = runner_process.command(arguments, runner_python)
        return Launch(command, runner_process.environment(runner_python))
    # -P: the working folder must not shadow a package. Ours is found in a plain checkout too.
    command = [sys.executable, "-P", "-m", "lab.backends", entry.factory, *arguments]
    return Launch(command, environment(entry.device))


def environment(device: str) -> dict[str, str]:
    """For a JAX process on this kind of device."""
    variables = dict(os.environ)
    root = Path(__file__).resolve().parents[2]
    if (root / "pyproject.toml").exists():
        paths = [str(root), variables.get("PYTHONPATH", "")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    present = [kind for kind in ("tpu", "cuda") if not devices.absent(kind)]
    if "tpu" not in present:
        variables["TPU_SKIP_MDS_QUERY"] = "1"  # or libtpu asks a cloud's metadata server
    if device != "any":
        variables["JAX_PLATFORMS"] = f"{device},cpu" if device in present else "cpu"
    elif not present:
        variables.setdefault("JAX_PLATFORMS", "cpu")
    variables.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return variables
