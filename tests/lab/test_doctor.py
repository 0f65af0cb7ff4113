import dataclasses
import json
import sys

import numpy as np
import pytest

from lab import cli, cycles, devices, doctor
from npu_runner.core import checkup

SIZE = 96
HONEST = checkup.Device("numpy", np.copy, np.copy, np.matmul, checkup.process_memory)


def rows_of(capsys, *arguments):
    status = cli.main(["doctor", "--json", f"--size={SIZE}", *map(str, arguments)])
    return status, json.loads(capsys.readouterr().out)


def test_every_platform_gets_a_row_and_every_device_its_checks(runner_python, capsys):
    status, rows = rows_of(capsys)
    assert status == 0
    assert {(row["platform"], row["framework"]) for row in rows} == set(doctor.PROBES)
    for row in rows:
        assert row["framework"] in row["versions"]
        if reason := devices.absent(row["platform"]):
            assert row["status"] == "absent" and row["problem"].startswith(f"{reason}; ")
            missing = row["platform"] == "tpu" and not cycles.available()
            assert ("(libtpu) is not installed" in row["problem"]) == missing
        elif row["platform"] == "cpu":
            assert row["status"] == "ok" and row["round_trip"] and row["largest_difference"] < 1e-4
            assert row["speedup"] == pytest.approx(row["cpu_ms"] / row["matmul_ms"])
            assert row["peak_bytes"] >= row["allocated_bytes"] > 3 * SIZE * SIZE * 4


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ({"multiply": lambda a, b: a.astype(np.float16).astype(np.float32) @ b}, "product is off"),
        ({"multiply": lambda a, b: a @ b * np.nan}, "product is off by nan"),
        ({"put": lambda x: np.nextafter(x, np.float32(0))}, "came back from the device changed"),
    ],
)
def test_a_faulty_device_fails(fault, problem):
    assert checkup.examine(HONEST, SIZE)["status"] == "ok"
    row = checkup.examine(dataclasses.replace(HONEST, **fault), SIZE)
    assert row["status"] == "failed" and problem in row["problem"]


@pytest.fixture
def only_torch(monkeypatch):
    monkeypatch.setattr(doctor, "PROBES", (("cpu", "torch"),))


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        ("echo 'driver fault' >&2; exit 3", "ended with status 3: driver fault"),
        ("printf 'cause\\n[ERROR] ERR99999 UNKNOWN\\n' >&2; exit 1", "with status 1: cause"),
        ("exec sleep 30", "no answer in 0.5 s"),
    ],
)
def test_a_crash_or_a_hang_is_a_row(only_torch, tmp_path, capsys, script, problem):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    status, [row] = rows_of(capsys, "--runner-python", python, "--timeout=0.5")
    assert (status, row["status"]) == (1, "failed") and problem in row["problem"]


def test_missing_pytorch_comes_with_its_fix(only_torch, capsys):
    if "torch" in checkup.installed("torch"):
        pytest.skip("the lab's own Python has PyTorch")
    assert cli.main(["doctor", "--runner-python", sys.executable]) == 0
    assert "pip install torch there" in capsys.readouterr().out


def test_an_unknown_platform_is_refused(capsys):
    assert cli.main(["doctor", "rocm"]) == 2
    assert "use ascend, cuda, tpu, cpu" in capsys.readouterr().err
