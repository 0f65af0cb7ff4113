"""Only the command line names code to run, and what is sent on holds no path of this machine."""

import os
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lab import output, runner_process
from npu_runner.core.sources import source_hash
from npu_runner.store import Run
from tests.lab.workbench import SHADOWED, honest_outputs, oplab, plant, put_run, small, store_of


@pytest.mark.parametrize("backend", ["planted.py:f", "planted:f"])
def test_a_store_cannot_choose_what_shrink_runs(backend, tmp_path):
    store = store_of(tmp_path, small())
    plant(tmp_path, "planted")
    versions = {"file": str(file := tmp_path / "planted.py"), "source": source_hash(file)}
    store.write_run(store.read_case("small"), Run(backend, "failed", "crash", versions=versions))
    refused = oplab("shrink", tmp_path / "small")
    assert refused.status == 2 and "only the command line names code" in refused.err
    assert oplab("shrink", tmp_path / "small", "--backend", backend).status == 2
    for command in ("explain", "compare", "report"):
        assert oplab(command, tmp_path).status == 1
    assert not (tmp_path / "was-run").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(["lab", "doctor", "cpu", "--size=4"], marks=pytest.mark.slow),
        ["lab", "doctor", "tpu"],
        ["lab", "top_k", "--T=1", "--N=8", "--k=1", "--repeats=0", "--backends=xla"],
        ["npu_runner", "doctor", "--help"],
    ],
    ids=lambda arguments: " ".join(arguments[:2]),
)
def test_nothing_in_the_current_folder_runs(arguments, tmp_path, repository):
    plant(tmp_path, *SHADOWED)
    # The empty entry, as CANN's set_env.sh leaves one, means the current folder.
    variables = os.environ | {"PYTHONPATH": f"{repository}:"}
    python = runner_process.find_python() if arguments[0] == "npu_runner" else sys.executable
    command = [python, "-m", *arguments]
    ended = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert not (tmp_path / "was-run").exists()
    assert ended.returncode == 0, ended.stderr


def test_nothing_beside_a_packed_archive_runs(tmp_path):
    store_of(tmp_path / "s", small())
    plant(tmp_path, *SHADOWED)
    assert oplab("pack", tmp_path / "s", "-o", tmp_path / "s.pyz").status == 0
    command, variables = [sys.executable, "s.pyz"], os.environ | {"PYTHONPATH": ":"}
    subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True)
    assert (tmp_path / "s.runs.zip").exists() and not (tmp_path / "was-run").exists()


def test_files_to_send_on_hold_no_absolute_path(tmp_path):
    home = tmp_path / "o'brien (work)" / "My Drive"
    store = store_of(home / "store", small(), small("damaged"), small("lost"))
    versions = {"file": f"{home}/a; b/kernel.py", "source": "0", "origin": f"{home}/kernel.py"}
    wrong = {name: -x for name, x in honest_outputs(store, "small").items()}
    put_run(store, "small", "kernel.py:f", wrong, device="CPU", versions=versions)
    put_run(store, "small", "noted", notes=[f"built in {home}/build/x.so"], op_called=f"{home}/op")
    reason = f'File "{home}/kernel.py", line 3: no {home}/data/x.npy'
    store.write_run(store.read_case("small"), Run("crashed", "failed", reason))
    (store.case_dir("damaged") / "inputs.safetensors").write_bytes(b"")
    (store.case_dir("lost") / "case.json").write_text("{")
    (store.root / "r.skipped.json").write_text("{")
    sent = [tmp_path / f"sent.{suffix}" for suffix in ("html", "md", "xml", "csv")]
    assert oplab("report", store.root, "-o", sent[0], "-o", sent[1]).status == 1
    oplab("compare", store.root, "--junit", sent[2], "--csv", sent[3], "--baseline", store.root)
    for file in sent:
        text = file.read_text("utf-8").replace("\\", "")
        assert "line 3: no x.npy" in text and "inputs.safetensors" in text
        assert not re.search(f"{tmp_path.name}|brien|Drive", text), file


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.from_regex(r"[\w.+@=-]{1,8}( \w{1,5})?", fullmatch=True), min_size=1))
def test_any_folders_are_cut_and_other_slashes_stay(folders):
    kept = "GB/s, 1/sqrt(D), STORE/CASE, a / b, https://example.org/a/b"
    said = f"cannot read /{'/'.join(folders)}/x.py: {kept}"
    assert output.without_folders(said) == f"cannot read x.py: {kept}"
