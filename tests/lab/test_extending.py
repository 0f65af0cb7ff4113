"""The made-up op of docs/contribute/extending.md, added to a copy of the project as it says."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from lab import runner_process

RECORD = """
import npu_runner, torch
with npu_runner.record("S"):
    torch.nn.functional.glu(torch.randn(2, 3, 16))
    torch.nn.functional.glu(torch.randn(2, 3, 16), dim=0)
"""
SWAPPED = """
import numpy as np
def glu(x):
    gate, value = np.split(x.astype("float32"), 2, -1)
    return (value / (1 + np.exp(-gate))).astype(x.dtype)
"""


@pytest.fixture
def project(tmp_path, repository):
    for package in ("pallas_fa", "npu_runner", "lab"):
        shutil.copytree(repository / package, tmp_path / package)
    page = (repository / "docs/contribute/extending.md").read_text("utf-8")
    for path, code in re.findall(r"```python\n# (\S+/glu/\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(code)
    with open(tmp_path / "pallas_fa/__init__.py", "a") as front:
        front.write("from pallas_fa.glu.api import glu\n")
    for listed in (tmp_path / "npu_runner/ops/__init__.py", tmp_path / "lab/ops/__init__.py"):
        listed.write_text(listed.read_text().replace("FOLDERS = (", 'FOLDERS = ("glu", '))
    return tmp_path


def test_the_made_up_op_is_run_recorded_judged_explained_and_shrunk(project, runner_python):
    def oplab(command):
        variables = os.environ | {"PYTHONPATH": str(project), "OPLAB_RUNNER_PYTHON": runner_python}
        words = [sys.executable, "-m", "lab", *command.split(), "--json"]
        ended = subprocess.run(words, cwd=project, env=variables, capture_output=True, text=True)
        assert ended.stdout, ended.stderr
        return json.loads(ended.stdout)

    rows = oplab("glu --T 4 --channels 8 --grad --backends xla,torch-cpu --repeats 0 --store G")
    assert [(row["verdict"], set(row["ratios"])) for row in rows] == [("pass", {"out", "dx"})] * 2

    variables = runner_process.environment()
    subprocess.run([runner_python, "-c", RECORD], cwd=project, env=variables, check=True)
    recorded, skipped = oplab("compare S")
    assert (recorded["op"], recorded["verdict"], recorded["blind_to"]) == ("glu", "pass", [])
    assert "another axis" in skipped["reason"]

    (project / "swapped.py").write_text(SWAPPED)
    whole, small = oplab(f"shrink S/{recorded['case']} --backend swapped.py:glu")
    assert (whole["tensors"], small["tensors"]) == ("x 6x16", "x 1x2")
    assert oplab(f"explain S/{small['case']}")[0]["cause"] == "gate-first"
