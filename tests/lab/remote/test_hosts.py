"""`oplab run --host`, through the system's ssh to an OpenSSH server that these tests start.

The first tests run real backends there. The others need one that is quick and can be held or
crashed, so their host has a lab of its own, whose one worker does as each case says.
"""

import io
import os
import shlex
import sys

import numpy as np
import pytest

from lab import cases, runner_process
from lab.remote import hosts
from npu_runner.core.remote.wire import Disconnected, Wire
from npu_runner.store import INPUTS_FILE, Store
from tests.lab.remote import loopback
from tests.lab.workbench import SHADOWED, plant
from tests.npu_runner.ascend import workloads
from tests.npu_runner.ascend.conftest import STANDINS, compile_library

SCRIPTED_LAB = """
import os, pathlib, sys, time
from npu_runner import worker
here = pathlib.Path(__file__).parent.parent

class Scripted:
    device, versions = "scripted", {}

    def __init__(self, settings):
        if (here / "no device").exists():
            raise worker.Unavailable("no device here")

    def run(self, case, inputs):
        step = case.source["step"]
        with open(here / "calls", "a") as calls:
            print(step, file=calls)
        while step.startswith("held") and not (here / "released").exists():
            time.sleep(0.02)
        if step == "crash":
            os.abort()
        return worker.Result({"total": inputs["x"].sum()}, "sum", worker.Timing("wall", [1.0]))

sys.exit(worker.main(lambda _, settings: Scripted(settings), sys.argv[2:]))
"""


@pytest.fixture(scope="module")
def sshd(tmp_path_factory):
    if not loopback.SSHD:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install openssh-server")
    folder = tmp_path_factory.mktemp("sshd")
    with loopback.server(folder) as port:
        yield folder, port


@pytest.fixture
def relay(sshd, monkeypatch):
    """Also points oplab at the hosts `direct` and `flaky`; the second lies behind the relay."""
    folder, port = sshd
    relay = loopback.Relay(port)
    monkeypatch.setenv("OPLAB_SSH", loopback.client(folder, direct=port, flaky=relay.port))
    monkeypatch.setattr(hosts, "RECONNECT_DELAYS_S", (0, 0))
    yield relay
    relay.close()


class ScriptedHost:
    def __init__(self, folder, repository, oplab):
        self.folder, self._oplab, self.store = folder, oplab, Store(folder / "store")
        (folder / "lab").mkdir()
        (folder / "lab" / "__init__.py").touch()
        (folder / "lab" / "remote.py").write_text(SCRIPTED_LAB)
        (folder / "calls").touch()
        path = shlex.quote(f"{folder}:{repository}")
        (folder / "setup").write_text(
            f"export PYTHONPATH={path} OPENBLAS_NUM_THREADS=1\nulimit -c 0"
        )

    def add(self, *steps, elements=4):
        for step in steps:
            x = np.random.default_rng(list(step.encode())).integers(100, size=elements)
            self.store.write_case(step, "router", {}, {"x": x}, {"step": step})

    def run(self, *more):
        flags = ["--host-setup", self.folder / "setup", "--host-dir", self.folder / "cache"]
        flags += ["--backends=xla", "--host-python", sys.executable]
        status, rows, self.errors = self._oplab("run", self.store.root, *flags, *more)
        self.rows = {row["case"]: row for row in rows}
        for name in self.rows:
            case, run = self.store.read_case(name), self.store.read_run(name, "xla")
            if run.status == "ok":
                total = self.store.read_outputs(case, run)["total"]
                assert total == self.store.read_inputs(case)["x"].sum()
        return status, [row["status"] for row in rows]

    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def release(self):
        (self.folder / "released").touch()


@pytest.fixture
def host(relay, awkward, repository, oplab):
    host = ScriptedHost(awkward, repository, oplab)
    yield host
    host.release()


def test_pytorch_runs_there_and_agrees_here(sshd, relay, make_store, awkward, runner_python, oplab):
    store = make_store(2)
    python = awkward / "my python"
    python.write_text('#!/bin/sh\nexec "${SET_BY_SETUP:?}" "$@"\n')
    python.chmod(0o755)
    setup = sshd[0] / "home" / awkward.name
    setup.write_text(
        f"echo noise; read -r line; cd /; [[ -n $BASH_SOURCE ]] && "
        f"export SET_BY_SETUP={shlex.quote(runner_python)}"
    )
    flags = ["--host=direct", "--runner-python", python, "--host-setup", f"~/{setup.name}"]
    status, rows, _ = oplab("run", store.root, "--backends=torch-cpu", "--repeats=1", *flags)
    assert (status, [row["status"] for row in rows]) == (0, ["ok", "ok"])
    assert len(list(sshd[0].glob(f"home/.cache/oplab/inputs/*/{INPUTS_FILE}"))) == 2
    assert store.read_run("router 1", "torch-cpu").details["host"] == "direct"
    status, rows, _ = oplab("compare", store.root)
    assert status == 0
    assert [row["verdict"] for row in rows if row["backend"] == "torch-cpu"] == ["pass", "pass"]


@pytest.mark.skipif(sys.platform != "linux", reason="CANN runs only on Linux")
def test_the_ascend_backend_finds_cann_through_the_set_up_script(relay, awkward, tmp_path, oplab):
    compile_library(
        tmp_path / "libascendcl.so", (STANDINS / "cann.c").read_text(), "-DABI=B", "-lm"
    )
    variables = f"LD_LIBRARY_PATH={tmp_path} STANDIN_LEAKS={tmp_path}/leaks"
    (awkward / "set_env.sh").write_text(f"export {variables}")
    store = workloads.attention_store(awkward / "store", ["serving"])
    command = ["run", store.root, "--backends=ascend", "--host=direct", "--option=abi=B"]
    command += ["--runner-python", sys.executable, "--host-setup", awkward / "set_env.sh"]
    status, [row], _ = oplab(*command, "--device=2")
    assert status == 1 and "there is no device 2" in row["reason"]
    assert oplab(*command, "--device=1", "--repeats=0")[0] == 0
    workloads.check_or_refused(store, "serving", [])


def test_a_users_functions_are_sent_with_their_imports(
    relay, own_op, awkward, repository, runner_python, oplab
):
    store, file, named = own_op
    (awkward / "setup").write_text(f"export PYTHONPATH={shlex.quote(str(repository))}")
    flags = ["--host=direct", "--runner-python", runner_python, "--host-python", sys.executable]
    flags += ["--host-setup", awkward / "setup", "--repeats=1", *named]

    def outcomes(command, *flags):
        return [
            row.get("status") or row["verdict"] for row in oplab(command, store.root, *flags)[1]
        ]

    assert outcomes("run", *flags) == ["ok", "ok"]
    assert "/sources/" in store.read_run("c", "mine.py:on_jax").versions["file"]
    assert (outcomes("compare"), outcomes("run", *flags)) == (["pass"] * 2, ["stored"] * 2)
    (file.parent / "parts" / "scale.py").write_text("SCALE = 3")
    assert outcomes("compare") == ["stale", "stale"]


def test_the_labs_own_backends_run_where_it_is_installed(relay, awkward, repository, oplab):
    store = Store(awkward / "store")
    case = cases.router("a", 3, 16, 2).write(store)
    (awkward / "setup").write_text(f"export PYTHONPATH={shlex.quote(str(repository))}")
    flags = ["--host=direct", "--backends=reference", "--host-python", sys.prefix]
    status, [row], _ = oplab("run", store.root, *flags, "--host-setup", awkward / "setup")
    assert (status, row["status"]) == (0, "ok")
    assert store.read_outputs(case, store.read_run("a", "reference"))["indices"].shape == (3, 2)


def test_nothing_in_the_hosts_current_folder_runs(awkward, repository, oplab, tmp_path):
    plant(tmp_path, *SHADOWED)
    host = ScriptedHost(awkward, repository, oplab)
    with open(host.folder / "setup", "a") as setup:
        setup.write(f"\ncd {tmp_path}; export PYTHONPATH=:$PYTHONPATH")
    host.add("a")
    # In place of ssh, a shell that runs its last argument here
    ssh = shlex.join(["sh", "-c", 'for last; do :; done; exec sh -c "$last"', "ssh"])
    assert host.run("--host=here", "--ssh", ssh, "--runner-python", sys.executable) == (0, ["ok"])
    assert not (tmp_path / "was-run").exists()


def test_only_missing_or_damaged_inputs_are_sent(host, relay):
    size = 2_000_000
    host.add("a", "b", elements=size // 8)

    def inputs_sent(*flags):
        relay.sent = 0
        assert host.run("--host=flaky", *flags)[0] == 0
        return max(relay.sent - len(runner_process.bundle_bytes()), 0) // size

    assert inputs_sent() == 2
    assert inputs_sent() == 0 and relay.connections == 1
    next(host.folder.glob(f"cache/inputs/*/{INPUTS_FILE}")).write_bytes(b"damaged")
    assert inputs_sent("--again") == 1
    assert host.calls() == ["a", "b", "a", "b"]
    assert not list(host.folder.glob("cache/store/*")) and not list(host.store.root.glob(".*"))


def test_a_drop_during_a_case_costs_no_rerun(host, relay):
    host.add("a", "held", "z")

    def cut_once(sent):
        if relay.connections > 1:
            host.release()
        return relay.connections == 1 and "held" in host.calls()

    relay.broken = cut_once
    assert host.run("--host=flaky", "--again") == (0, ["ok"] * 3)
    assert "connecting again" in host.errors and host.calls() == ["a", "held", "z"]


def test_a_drop_during_an_upload_leaves_no_part_of_it(host, relay):
    host.add("a", elements=500_000)
    relay.broken = lambda sent: relay.connections == 1 and sent > 3_500_000
    assert host.run("--host=flaky") == (0, ["ok"]) and relay.connections == 2
    assert [path.name for path in host.folder.glob("cache/inputs/*/*")] == [INPUTS_FILE]


def test_a_host_that_stays_away_loses_nothing_finished(host, relay):
    host.add("a", "held", "z")
    relay.broken = lambda sent: "held" in host.calls()
    assert host.run("--host=flaky") == (1, ["ok", "failed", "failed"])
    assert host.rows["z"]["reason"].startswith("flaky: the connection closed")
    host.release()
    assert host.run("--host=direct") == (0, ["stored", "ok", "ok"])
    assert host.calls() == ["a", "held", "z"]


def test_hosts_share_the_cases(host, relay):
    host.add("held 1", "held 2", "x", "y")
    # Neither held case ends until both have started, which takes two hosts.
    relay.broken = lambda sent: len(host.calls()) > 1 and host.release()
    assert host.run("--host=direct,flaky") == (0, ["ok"] * 4)
    assert {host.rows[name]["host"] for name in ("held 1", "held 2")} == {"direct", "flaky"}
    assert sorted(host.calls()) == ["held 1", "held 2", "x", "y"]


def test_the_others_take_over_from_a_host_that_is_down(host, relay):
    host.add("a", "b")
    relay.broken = lambda sent: True
    assert host.run("--host=flaky", "--host=direct") == (0, ["ok", "ok"])
    assert "flaky cannot run xla" in host.errors and relay.connections == 1


def test_a_crash_and_a_hang_are_rows_and_the_rest_finish(host):
    host.add("crash", "held", "z")
    assert host.run("--host=direct", "--timeout=2") == (1, ["failed", "failed", "ok"])
    assert "SIGABRT" in host.rows["crash"]["reason"] and "timed out" in host.rows["held"]["reason"]


def test_a_host_without_the_device_gets_no_inputs_and_spoils_no_run(host):
    host.add("a")
    host.run("--host=direct")
    host.add("b")
    (host.folder / "no device").touch()
    assert host.run("--host=direct", "--again") == (1, ["unavailable"] * 2)
    assert host.rows["b"]["reason"] == "direct: no device here"
    assert [host.store.read_run(name, "xla").status for name in "ab"] == ["ok", "unavailable"]
    assert len(list(host.folder.glob("cache/inputs/*"))) == 1


@pytest.mark.parametrize(
    ("flag", "value", "reason"),
    [
        ("--host-python", "no such'python", "no such'python: no such Python on the host"),
        ("--host-setup", "/no/$(such) script", "/no/$(such) script: no such script on the host"),
        ("--host-dir", "/dev/null/x", "cannot write to /dev/null/x: Not a directory"),
    ],
)
def test_what_is_wrong_on_the_host_is_named(host, flag, value, reason):
    host.add("a")
    assert host.run("--host=direct", flag, value) == (1, ["failed"])
    assert reason in host.rows["a"]["reason"]


def test_a_login_that_hangs_is_given_up(host, monkeypatch):
    monkeypatch.setattr(hosts.supervisor, "START_ALLOWANCE_S", 0)
    host.add("a")
    (host.folder / "setup").write_text("sleep 3")
    assert host.run("--host=direct", "--timeout=0.5") == (1, ["failed"])
    assert "no answer in 0.5 s" in host.rows["a"]["reason"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host=-V", "--backends=ascend"], "must be a destination for ssh"),
        (["--host=direct,", "--backends=ascend"], "must be a destination for ssh"),
        (["--host=direct"], "--host needs --backends"),
        (["--host=direct", "--backends=ascend", "--ssh=no-such-ssh"], "names no program here"),
        (["--host-setup=set_env.sh"], "need --host"),
    ],
)
def test_bad_flags_are_refused_before_connecting(relay, make_store, oplab, flags, message):
    status, _, errors = oplab("run", make_store(1).root, *flags)
    assert status == 2 and message in errors


@pytest.mark.parametrize(
    "received",
    [b'{"files": {"../x": 1}}\nx', b'{"files": {"run.json": 9}}\nshort', b"Killed\n", b'{"files"'],
)
def test_a_bad_message_writes_nothing(tmp_path, received):
    with pytest.raises(Disconnected):
        Wire(io.BytesIO(received), io.BytesIO()).receive(tmp_path / "run", ["run.json"])
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
