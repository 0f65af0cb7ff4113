"""`oplab pack`, the archive run by a Python that has no jax, and `oplab merge`."""

import io
import json
import shutil
import stat
import subprocess
import sys
import tarfile
import zipfile

import numpy as np
import pytest

from lab import cases, cli, runner_process
from npu_runner.store import INPUTS_FILE, Run, Store

RUN = "router 1/runs/ascend"


def run_archive(python, archive, *arguments):
    command = [python, "-I", archive.name, *arguments]
    variables = runner_process.environment(python)
    return subprocess.run(
        command, cwd=archive.parent, env=variables, capture_output=True, text=True
    )


@pytest.fixture
def store(make_store):
    return make_store(3)


@pytest.fixture
def archive(store, awkward):
    path = awkward / "far away" / "my cases.pyz"
    assert cli.main(["pack", str(store.root), "--out", str(path), "--repeats=1"]) == 0
    return path


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_there_and_back_with_no_jax(store, archive, runner_python, oplab):
    if runner_python != sys.executable:
        assert subprocess.run([runner_python, "-I", "-c", "import jax"]).returncode
    first = run_archive(runner_python, archive, "--backends=torch-cpu")
    assert first.returncode == 0, first.stderr
    again = run_archive(runner_python, archive, "--backends=torch-cpu")
    assert again.returncode == 0 and again.stderr.count("already done") == 3

    status, rows, _ = oplab("merge", store.root, archive.with_suffix(".runs.zip"))
    assert (status, [row["merged"] for row in rows]) == (0, [True] * 3)
    status, rows, _ = oplab("compare", store.root)
    assert status == 0
    assert [row["verdict"] for row in rows if row["backend"] == "torch-cpu"] == ["pass"] * 3


def test_a_users_functions_travel_in_the_archive(own_op, awkward, runner_python, repository, oplab):
    store, file, named = own_op
    archive, python = awkward / "far away" / "own.pyz", awkward / "lab python"
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{repository}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    for scale, verdicts in ((2, ["pass"] * 2), (3, ["stale", "mismatch"])):
        (file.parent / "parts" / "scale.py").write_text(f"SCALE = {scale}")
        assert cli.main(["pack", str(store.root), f"--out={archive}", "--repeats=1", *named]) == 0
        file.parent.rename(awkward / "not there")
        ended = run_archive(runner_python, archive, f"--lab-python={python}")
        (awkward / "not there").rename(file.parent)
        assert ended.returncode == 0, ended.stderr
        assert oplab("merge", store.root, archive.with_suffix(".runs.zip"))[0] == 0
        assert [row["verdict"] for row in oplab("compare", store.root)[1]] == verdicts
        named = named[1:]


def test_a_host_with_no_card_sends_back_the_reason(store, archive, oplab):
    assert run_archive(sys.executable, archive).returncode == 1
    status, rows, _ = oplab("merge", store.root, archive.with_suffix(".runs.zip"))
    assert status == 1 and {row["status"] for row in rows} == {"unavailable"}
    assert "torch" in store.read_run("router 1", "ascend").reason


def test_an_archive_runs_with_more_than_4_gib_before_its_runner(archive):
    """The gap is a hole in the file, where a large store's tensors would lie."""
    data = archive.read_bytes()
    with zipfile.ZipFile(archive) as runner, open(archive, "r+b") as file:
        start = runner.infolist()[0].header_offset
        file.seek(5 << 30)
        file.write(data[start:])
    ended = run_archive(sys.executable, archive, "--help")
    archive.unlink()
    assert ended.returncode == 0 and "--backends" in ended.stdout


def test_an_archive_cannot_unpack_outside_its_store(archive, tmp_path):
    with tarfile.open(archive, "r:") as tar:
        members = [(member, tar.extractfile(member).read()) for member in tar]
    runner = archive.read_bytes()[zipfile.ZipFile(archive).infolist()[0].header_offset :]
    with open(archive, "wb") as file:
        with tarfile.open(fileobj=file, mode="w") as tar:
            for member, content in members:
                member.name = member.name.replace("router 1", "../escaped")
                tar.addfile(member, io.BytesIO(content))
        file.write(runner)
    ended = run_archive(sys.executable, archive)
    assert ended.returncode == 2 and "'../escaped'" in ended.stderr
    assert not list(tmp_path.rglob("escaped"))


def test_changed_inputs_are_not_packed_and_the_old_archive_stays(store, archive, capsys):
    before = files_under(archive.parent)
    (store.case_dir("router 2") / INPUTS_FILE).write_bytes(b"changed")
    assert cli.main(["pack", str(store.root), "--out", str(archive)]) == 2
    assert "changed or truncated" in capsys.readouterr().err
    assert files_under(archive.parent) == before


def test_only_the_runners_backends_can_be_packed(store, capsys):
    assert cli.main(["pack", str(store.root), "--backends=xla"]) == 2
    assert "use ascend, torch-cuda, torch-cpu" in capsys.readouterr().err


@pytest.fixture
def far(store, awkward):
    """A copy of the store with a run of each router case."""
    copy = Store(shutil.copytree(store.root, awkward / "copy"))
    for name in ("router 1", "router 2"):
        copy.write_run(copy.read_case(name), Run("ascend", "ok"), {"indices": np.arange(6)})
    return copy


def zipped(far, prefix="", extra=()):
    path = far.root.with_suffix(".zip")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file, content in files_under(far.root).items():
            archive.writestr(f"{prefix}{file.relative_to(far.root)}", content)
        for member, content in extra:
            archive.writestr(member, content)
    return path


@pytest.mark.parametrize(
    "carry",
    [
        lambda far: far.root,
        zipped,
        lambda far: zipped(far, "./copy/", [(f"__MACOSX/{RUN}/._run.json", "x")]),
    ],
    ids=["folder", "zip", "zipped-again-by-hand"],
)
def test_runs_merge_however_they_were_carried(store, far, oplab, carry):
    for _ in range(2):
        assert oplab("merge", store.root, carry(far))[0] == 0
    assert files_under(store.root / RUN) == {
        store.root / path.relative_to(far.root): content
        for path, content in files_under(far.root / RUN).items()
    }


def test_a_sweep_that_was_stopped_over_there_is_unfinished_here(store, far, oplab):
    shutil.rmtree(far.run_dir("router 2", "ascend"))
    far.mark_pending("router 2", "ascend")
    assert oplab("merge", store.root, zipped(far))[0] == 1
    assert [store.pending_names(f"router {n}") for n in (1, 2)] == [[], ["ascend"]]


def flip_a_bit(store, far):
    data = bytearray((far.root / RUN / "outputs.safetensors").read_bytes())
    data[-1] ^= 1
    (far.root / RUN / "outputs.safetensors").write_bytes(data)


def forget_the_outputs(store, far):
    path = far.root / RUN / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"outputs_sha256": ""}))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (flip_a_bit, "changed or truncated"),
        (forget_the_outputs, "has no outputs"),
        (lambda store, far: (far.root / RUN / "outputs.safetensors").unlink(), "No such file"),
        (lambda store, far: (far.root / RUN / "run.json").write_text("{"), "not JSON"),
        (lambda store, far: cases.router("router 1", 3, 16, 2).write(store), "inputs changed"),
        (
            lambda store, far: cases.router("router 1", 3, 16, 3, seed=1).write(store),
            "parameters changed",
        ),
        (lambda store, far: shutil.rmtree(store.case_dir("router 1")), "has no such case"),
    ],
)
def test_a_run_that_does_not_check_out_is_refused_alone(store, far, oplab, spoil, reason):
    spoil(store, far)
    status, [bad, good], _ = oplab("merge", store.root, zipped(far))
    assert (status, bad["status"], good["merged"]) == (1, "refused", True)
    assert reason in bad["reason"] and not (store.root / RUN).exists()


def test_a_host_without_the_device_spoils_no_good_run(store, far, oplab):
    oplab("merge", store.root, far.root)
    far.write_run(far.read_case("router 1"), Run("ascend", "unavailable", "no card"))
    status, [kept, _], _ = oplab("merge", store.root, far.root)
    assert (status, kept["merged"]) == (1, False)
    assert store.read_run("router 1", "ascend").status == "ok"


@pytest.mark.parametrize(
    "name", ["../runs/x/run.json", "a/runs/../run.json", "{tmp}/a/runs/x/run.json", "..\\..\\x"]
)
def test_returned_runs_cannot_write_outside_the_store(store, far, oplab, tmp_path, name):
    returned = zipped(far, extra=[(name.format(tmp=tmp_path), "{}")])
    before = files_under(tmp_path)
    status, _, errors = oplab("merge", store.root, returned)
    assert status == 2 and "points outside it" in errors and files_under(tmp_path) == before


def test_links_and_cases_in_an_archive_are_never_written(store, far, oplab, tmp_path):
    link = zipfile.ZipInfo("router 2/runs")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    (far.case_dir("router 1") / INPUTS_FILE).write_bytes(b"other inputs")
    assert oplab("merge", store.root, zipped(far, extra=[(link, str(tmp_path))]))[0] == 0
    assert not any(path.is_symlink() for path in store.root.rglob("*"))
    store.verify_inputs(store.read_case("router 1"))


def test_a_copy_that_was_cut_short_merges_nothing(store, far, oplab):
    returned, before = zipped(far), files_under(store.root)
    returned.write_bytes(returned.read_bytes()[:-30])
    status, _, errors = oplab("merge", store.root, returned)
    assert status == 2 and "copy it again" in errors and files_under(store.root) == before
