"""The host's end of `oplab run --host`. It answers three requests, over `wire`:

    start   program, arguments, ...  ->  why that backend cannot run here, or nothing
    run     a case's manifest        ->  whether its inputs are missing
            the inputs, if they are  ->  the run's files
            an acknowledgement
    replay  a port and its cases' names
            each manifest and its inputs, as above  ->  the exit status, then each case's run

Inputs stay in FOLDER/inputs, and a user's files in FOLDER/sources, under their SHA-256. A run stays
in FOLDER/store until it has been acknowledged, so one that finishes while the connection is down is
handed over on the next.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from npu_runner.core import supervisor
from npu_runner.core.files import Replacement, locked
from npu_runner.core.remote import programs
from npu_runner.core.remote.wire import GREETING, Disconnected, Wire
from npu_runner.store import CASE_FILE, INPUTS_FILE, OUTPUTS_FILE, RUN_FILE, Json, Store, StoreError

# A link that dies silently must not leave the device held for ever.
IDLE_LIMIT_S = 900


class Agent:
    def __init__(self, folder: Path, bundle: str, wire: Wire) -> None:
        self._folder, self._bundle, self._wire = folder, bundle, wire
        self._store, self._runner = Store(folder / "store"), [sys.executable, bundle]

    def serve(self) -> None:
        request = self._wire.receive()
        if "port" in request:
            return self._replay(request)
        while True:
            started = request
            with supervisor.Supervisor(self._launch(started), started["timeout_s"]) as worker:
                signal.alarm(0)
                self._wire.send({"refusal": worker.start()})
                while "manifest" in (request := self._wire.receive()):
                    self._run(worker, started, request)

    def _launch(self, start: dict[str, Json]) -> supervisor.Launch:
        self._store.root.mkdir(exist_ok=True)
        program, arguments = start["program"], [*start["arguments"], f"--store={self._store.root}"]
        file = programs.place(program, self._folder / "sources")
        return supervisor.Launch(
            programs.command(program, file, arguments, self._runner, start["lab_python"])
        )

    def _run(
        self, worker: supervisor.Supervisor, start: dict[str, Json], request: dict[str, Json]
    ) -> None:
        # Named for all that decides the result, so that a waiting run answers only its question.
        question = json.dumps([self._bundle, start, request["manifest"]]).encode()
        name, backend = hashlib.sha256(question).hexdigest()[:32], start["program"]["name"]
        self._take_case(name, request["manifest"])

        lock, run_dir = self._store.case_dir(name) / "lock", self._store.run_dir(name, backend)
        lock.mkdir(exist_ok=True)
        signal.alarm(0)
        with locked(lock, shared=False):  # the agent of a dropped connection may still be running
            if request["again"] or not (run_dir / RUN_FILE).exists():
                supervisor.record(self._store, backend, worker.run(name))
        self._send_run(run_dir)
        self._wire.receive()
        shutil.rmtree(self._store.case_dir(name), ignore_errors=True)

    def _replay(self, request: dict[str, Json]) -> None:
        port, runner = request["port"], self._runner
        with tempfile.TemporaryDirectory(prefix="replay-", dir=self._folder) as root:
            self._store = Store(root)
            for name in request["cases"]:
                self._take_case(name, self._wire.receive()["manifest"])
            signal.alarm(0)
            sources, python = self._folder / "sources", request["lab_python"]
            self._wire.send({"status": programs.replay(port, Path(root), sources, runner, python)})
            for name in request["cases"]:
                self._send_run(self._store.run_dir(name, port["name"]))

    def _take_case(self, name: str, manifest: str) -> None:
        inputs = self._folder / "inputs" / json.loads(manifest)["inputs_sha256"]
        self._wire.send({"send_inputs": not self._place(name, manifest, inputs)})
        self._wire.receive(inputs, [INPUTS_FILE])

    def _send_run(self, run_dir: Path) -> None:
        files = [run_dir / RUN_FILE, run_dir / OUTPUTS_FILE]
        self._wire.send({}, [path for path in files if path.exists()])

    def _place(self, name: str, manifest: str, inputs: Path) -> bool:
        """Makes the case, with a link for its inputs. True if those are already here, intact."""
        signal.alarm(0)
        folder = self._store.case_dir(name)
        with Replacement(folder) as files, files.open(CASE_FILE) as file:
            file.write(manifest.encode())
        with contextlib.suppress(FileExistsError):
            (folder / INPUTS_FILE).symlink_to(os.path.relpath(inputs / INPUTS_FILE, folder))
        try:  # reading a case of an earlier format may need its inputs too
            self._store.verify_inputs(self._store.read_case(name))
        except StoreError:
            return False
        return True


def main(folder: str, bundle: str) -> int:
    for number in (signal.SIGALRM, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    wire = Wire(sys.stdin.buffer, sys.stdout.buffer, lambda: signal.alarm(IDLE_LIMIT_S))
    try:
        wire.write(GREETING)
        Agent(Path(folder), bundle, wire).serve()
    except (Disconnected, KeyboardInterrupt):
        pass
    except (StoreError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0
