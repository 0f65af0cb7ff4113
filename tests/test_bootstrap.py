"""The set-up script's decisions, with a stand-in for the one program that each depends on."""

import itertools
import os
import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from scripts import bootstrap


def program(folder, name, body):
    path = folder / name
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("nvidia_smi", "extras", "torch"),
    [
        ("echo 580.65.06", ["cuda"], "torch===2.13.0"),
        ("echo 550.54.15; echo 550.54.15", ["cuda12"], "torch===2.13.0"),
        ("echo No devices were found; exit 6", [], "torch==2.13.0"),
    ],
)
def test_an_nvidia_gpu_gets_the_cuda_builds(tmp_path, monkeypatch, nvidia_smi, extras, torch):
    program(tmp_path, "nvidia-smi", nvidia_smi)
    monkeypatch.setenv("PATH", str(tmp_path))
    cuda = bootstrap.cuda_extra()
    assert bootstrap.lab_extras(False, cuda) == extras
    assert torch in bootstrap.runner_requirements(False, cuda)


@pytest.mark.parametrize("named", [True, False])
def test_no_suitable_python_is_said_with_its_fix(tmp_path, repository, named):
    shutil.copy(repository / "scripts/bootstrap.sh", tmp_path)
    program(tmp_path, "find_python.sh", "exit 1")
    python = str(program(tmp_path, "old-python", "exit 1")) if named else ""
    finished = subprocess.run(
        ["sh", tmp_path / "bootstrap.sh", "demo"],
        env=os.environ | {"PYTHON": python},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 2
    assert "3.12 or newer" in finished.stderr and "PYTHON=" in finished.stderr


def test_only_a_finished_install_is_skipped_later(tmp_path):
    (tmp_path / "bin").mkdir()
    log, broken = tmp_path / "log", tmp_path / "broken"
    pip = f'echo "$*" >> "{log}"; [ ! -e "{broken}" ] || {{ echo no network; exit 1; }}'
    program(tmp_path / "bin", "python", f'[ "$3" = install ] || exit 0; {pip}')

    def install(*names):
        bootstrap.Environment(tmp_path, sys.executable).install(names, names)
        return len(log.read_text().splitlines())

    broken.touch()
    with pytest.raises(bootstrap.SetupError, match="no network"):
        install("a")
    broken.unlink()
    assert [install("a"), install("a"), install("a", "b"), install("b")] == [2, 2, 3, 3]


@pytest.mark.parametrize(("offered", "tpu_host"), [(False, False), (True, False), (False, True)])
def test_set_up_goes_on_without_libtpu_only_if_pip_has_none_and_no_tpu_needs_it(
    tmp_path, monkeypatch, capsys, offered, tpu_host
):
    (tmp_path / "bin").mkdir()
    answers = f"install) echo conflict; exit 1;; index) exit {int(not offered)};; *) echo 0.11.2;;"
    program(tmp_path / "bin", "python", f'case "$3" in {answers} esac')
    monkeypatch.setattr(bootstrap, "device_is_absent", lambda _: None if tpu_host else "no TPU")
    environment = bootstrap.Environment(tmp_path, sys.executable)
    if offered or tpu_host:
        with pytest.raises(bootstrap.SetupError, match=r"(?s)jax\[tpu\]==0\.11\.2.*conflict"):
            bootstrap.add_libtpu(environment, ["tpu"])
    else:
        bootstrap.add_libtpu(environment, ["tpu"])
        assert "going on without libtpu" in capsys.readouterr().err
    assert not (tmp_path / "installed.txt").exists()  # so the next set-up tries again


def test_a_folder_that_is_no_environment_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(bootstrap.SetupError, match="not a virtual environment"):
        bootstrap.Environment(tmp_path, sys.executable)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    ("version", "fits"),
    [
        ("0.11.1", False),
        ("0.11.2", True),
        ("0.12.0.1", True),
        ("0.12.3.dev1", True),
        ("0.13.0", False),
    ],
)
def test_a_machines_own_jax_is_used_if_it_is_in_the_range(monkeypatch, version, fits):
    monkeypatch.setattr(
        bootstrap.metadata, "version", lambda name: version if name == "jax" else "999"
    )
    assert bootstrap.this_python_runs_the_demo(cuda=None) == fits


def test_the_constraints_pin_all_that_set_up_names_within_its_range(repository):
    lines = (repository / bootstrap.CONSTRAINTS).read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    project = tomllib.loads((repository / "pyproject.toml").read_text())["project"]
    extras = (project["optional-dependencies"][name] for name in ("tpu", "dev", "examples"))
    named = itertools.chain(
        project["dependencies"], *extras, bootstrap.runner_requirements(True, None)
    )
    for wanted in map(Requirement, named):
        own = [pin for pin in pins if pin.name == canonicalize_name(wanted.name)]
        assert own and all(
            exact.version in wanted.specifier for pin in own for exact in pin.specifier
        ), wanted
