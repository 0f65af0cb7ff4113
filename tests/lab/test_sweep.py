import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from lab import backends, devices, sweep
from npu_runner.core.supervisor import Launch, Supervisor
from tests.lab.workbench import KERNELS, kernel, oplab, put_run, small, store_of


@pytest.fixture
def store(tmp_path):
    return store_of(tmp_path / "s", small("a"), small("b", q_len=3), small("c", seed=1))


def statuses(finished):
    return {(r["case"], r["backend"].split(":")[-1]): r["status"] for r in finished.rows}


def start_oplab(repository, *arguments, **options):
    command = [sys.executable, "-m", "lab", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=repository, **pipes, **options)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(pid):
    found = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return found.stdout.strip()[:1] not in ("", "Z")


def test_a_killed_hung_or_raising_backend_is_a_row_and_the_rest_finishes(
    store, tmp_path, monkeypatch
):
    monkeypatch.setenv("HANG_MARK", str(tmp_path / "pid"))
    reasons = {
        "killed": "killed by SIGKILL",
        "hangs": "timed out after 3 s",
        "exits": "status 1; it last printed: the driver gave up",
        "raises": "RuntimeError: tile too small",
    }
    named = ",".join(map(kernel, [*reasons, "chatty"]))
    ran = oplab("run", store.root, "--backends", named, "--timeout", 3, "--json")
    assert ran.status == 1
    assert {key for key, status in statuses(ran).items() if status != "ok"} == {
        ("b", function) for function in reasons
    }
    compared = oplab("compare", store.root, "--json")
    failed = {r["backend"].split(":")[1]: r["reason"] for r in compared.rows if not r["ok"]}
    assert compared.status == 1 and len(compared.rows) == 15 and failed.keys() == reasons.keys()
    for function, reason in reasons.items():
        assert reason in failed[function]
    assert not is_alive(int((tmp_path / "pid").read_text()))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_sweep_ends_its_backend_and_resumes(store, tmp_path, repository, stop):
    mark, arguments = tmp_path / "pid", ("run", store.root, "--backends", kernel("hangs"))
    process = start_oplab(
        repository,
        *arguments,
        env=os.environ | {"HANG_MARK": str(mark)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(lambda: mark.exists() and mark.read_text())
    process.send_signal(stop)
    _, err = process.communicate(timeout=60)
    if stop == signal.SIGINT:
        assert process.returncode == 130 and "resume" in err and "Traceback" not in err
    wait_until(lambda: not is_alive(int(mark.read_text())))
    cut_short = oplab("compare", store.root, "--json")
    assert [row["verdict"] for row in cut_short.rows] == ["pass", "missing", "missing"]
    assert cut_short.status == 1 and "2 cases (b, c)" in oplab("compare", store.root).out
    resumed = oplab(*arguments, "--json")
    assert [row["status"] for row in resumed.rows] == ["stored", "ok", "ok"]
    assert oplab("compare", store.root).status == 0


def test_a_second_sweep_that_is_cut_short_leaves_no_old_pass_standing(store, monkeypatch):
    arguments = ("run", store.root, "--backends", kernel("right"), "--repeats", 0)
    oplab(*arguments)
    with monkeypatch.context() as patch:
        patch.setattr(sweep.Session, "start", lambda self: sys.exit("killed"))
        with pytest.raises(SystemExit):
            sweep.run(store, ["b"], [kernel("right")], sweep.Settings(again=True))
    assert oplab("compare", store.root).status == oplab("report", store.root).status == 1
    assert [row["status"] for row in oplab(*arguments, "--json").rows] == ["stored", "ok", "stored"]
    assert oplab("compare", store.root).status == 0


def test_what_changed_is_run_again(store, tmp_path):
    file = shutil.copy(KERNELS / "with_numpy.py", tmp_path / "my kernel.py")

    def run(*flags):
        ran = oplab("run", store.root, "--backends", f"{file}:right", "--json", *flags)
        return [row["status"] for row in ran.rows]

    assert run("--repeats", 0) == ["ok"] * 3
    assert run() == ["ok"] * 3  # the first runs were not timed
    small("a", seed=7).write(store)
    (store.run_dir("c", "my kernel.py:right") / "outputs.safetensors").write_bytes(b"cut")
    assert run() == ["ok", "stored", "ok"]
    file.write_text(file.read_text() + "\n# edited\n")
    assert run() == ["ok"] * 3


def test_two_runs_on_one_store_leave_it_whole(store, repository):
    arguments = ("run", store.root, "--backends", f"reference,{kernel('right')}", "--again")
    processes = [start_oplab(repository, *arguments, *jobs) for jobs in ((), ("--jobs", 2))]
    for process in processes:
        assert process.wait(120) == 0, process.communicate()
    assert [row["verdict"] for row in oplab("compare", store.root, "--json").rows] == ["pass"] * 3
    assert not list(store.root.rglob("*.tmp"))


@pytest.mark.skipif(not devices.absent("tpu"), reason="this machine has a TPU")
def test_a_named_backend_that_cannot_run_fails_but_spares_a_run_from_elsewhere(store):
    put_run(store, "a", "pallas-tpu", device="another machine")
    ran = oplab("run", store.root, "--backends", "pallas-tpu", "--again", "--json")
    assert ran.status == 1 and {row["reason"] for row in ran.rows} == {"no TPU"}
    verdicts = [row["verdict"] for row in oplab("compare", store.root, "--json").rows]
    assert verdicts == ["pass", "unavailable", "unavailable"]


def test_a_backend_that_nobody_named_may_be_absent_or_refuse(store, monkeypatch):
    small("d", causal=True).write(store)
    table = {"mine": backends.resolve(kernel("right")), "gone": backends.resolve(kernel("gone"))}
    monkeypatch.setattr(backends, "BACKENDS", table)
    rows = sweep.run(store, ["a", "d"])
    assert [(row["case"], row["status"], row["ok"]) for row in rows] == [
        ("a", "ok", True),
        ("d", "unsupported", True),
        (None, "unavailable", True),
    ]
    assert oplab("compare", store.root).status == 0
    named = oplab("run", store.root / "d", "--backends", kernel("right"))
    assert named.status == 1 and "has no argument causal" in named.out
    assert oplab("compare", store.root).status == 1


def test_a_function_that_returns_no_arrays_is_told_so(store):
    ran = oplab("run", store.root / "a", "--backends", kernel("returns_nothing"))
    assert ran.status == 1 and "must return arrays: (out, lse)" in ran.out


def three_outcomes(script):
    with Supervisor(Launch([sys.executable, "-c", script]), 60) as supervisor:
        return [supervisor.run(case) for case in "abc"]


def test_a_process_that_cannot_start_is_tried_once(tmp_path):
    script = f"open({str(tmp_path / 'starts')!r}, 'a').write('x'); exit('no driver')"
    outcomes = three_outcomes(script)
    assert [outcome.status for outcome in outcomes] == ["failed"] * 3
    assert "did not start" in outcomes[2].reason and "no driver" in outcomes[2].reason
    assert (tmp_path / "starts").read_text() == "x"


def test_a_worker_that_quits_between_cases_costs_no_case():
    script = (
        'print(\'banner\\n{"event": "ready"}\', flush=True); input()\n'
        'print(\'{"event": "start"}\')\n'
        'print(\'{"event": "finish", "status": "ok", "reason": "", "stored": true}\')'
    )
    outcomes = three_outcomes(script)
    assert [outcome.status for outcome in outcomes] == ["ok"] * 3
