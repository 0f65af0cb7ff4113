"""One connection to a host, through the system's ssh, with the runner's agent at its far end."""

import contextlib
import dataclasses
import hashlib
import json
import shlex
import shutil
import subprocess
import tempfile
import threading
from importlib import resources

from lab import runner_process
from npu_runner.core.remote.wire import GREETING, Disconnected, Wire
from npu_runner.store import CASE_FILE, INPUTS_FILE, Case, Json, Store

# They follow the user's own options, which therefore win. A silent link is given up in a minute.
_OPTIONS = ("ConnectTimeout=20", "ServerAliveInterval=15", "ServerAliveCountMax=4")
_REASON_LINES = 3


@dataclasses.dataclass(frozen=True)
class Access:
    """How to reach hosts and what to use there. Relative paths start at the remote home folder."""

    ssh: str = "ssh"  # a command line, as for rsync -e
    setup: str | None = None  # a script that bash sources first
    folder: str = ".cache/oplab"
    runner_python: str = "python3"
    lab_python: str = "python3"  # has pallas-fa installed

    def ssh_command(self, host: str) -> list[str]:
        if not host or host.startswith("-") or not host.isprintable() or " " in host:
            raise ValueError(f"--host {host!r} must be a destination for ssh, such as user@box")
        try:
            words = shlex.split(self.ssh)
        except ValueError as error:
            raise ValueError(f"--ssh {self.ssh!r} is not a command line: {error}") from None
        if not words or not shutil.which(words[0]):
            raise ValueError(
                f"--ssh {self.ssh!r} names no program here; install OpenSSH's client, or use "
                "`oplab pack`"
            )
        return [*words, "-T", *(f"-o{option}" for option in _OPTIONS), "--", host]


class Connection:
    """`abort` may be called from any thread, and makes whoever uses `wire` get `Disconnected`.

    That ends the `with` block, and becomes `trouble`, with the last errors of ssh and the host.
    """

    def __init__(self, host: str, access: Access, python: str) -> None:
        self._access, self._aborted, self.trouble, self.last_words = access, False, "", ""
        self._boot = resources.files("npu_runner.core.remote").joinpath("boot.py").read_bytes()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [*access.ssh_command(host), _remote_command(access.setup, python, len(self._boot))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
        )
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        self.wire = Wire(self._output, self._input)

    def greet(self, timeout_s: float) -> None:
        """Sends the runner and waits for its agent, past whatever the host's login prints."""
        bundle = runner_process.bundle_bytes()
        name = f"runner-{hashlib.sha256(bundle).hexdigest()[:16]}.pyz"
        request = json.dumps({"folder": self._access.folder, "name": name, "bytes": len(bundle)})
        watchdog = threading.Timer(timeout_s, self.abort)
        watchdog.start()
        try:
            self.wire.write(self._boot + request.encode() + b"\n" + bundle)
            if not any(line.endswith(GREETING) for line in self._output):
                raise Disconnected("the connection closed")
        except Disconnected:
            if self._aborted:
                raise Disconnected(f"no answer in {timeout_s:g} s") from None
            raise
        finally:
            watchdog.cancel()

    def abort(self) -> None:
        self._aborted = True
        self._process.terminate()

    def __enter__(self) -> "Connection":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        for pipe in (self._input, self._output):
            with contextlib.suppress(OSError):
                pipe.close()
        try:
            self._process.wait(10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        with self._errors:
            self._errors.seek(max(self._errors.seek(0, 2) - 4096, 0))
            lines = self._errors.read().decode(errors="replace").splitlines()
        self.last_words = "; ".join([x.strip() for x in lines if x.strip()][-_REASON_LINES:])
        if isinstance(error, Disconnected):
            self.trouble = f"{error}: {self.last_words}".rstrip(": ")
        return bool(self.trouble)


def send_case(wire: Wire, store: Store, name: str, **request: Json) -> Case:
    """Its inputs follow only if the host lacks them."""
    case, folder = store.read_case(name), store.case_dir(name)
    store.verify_inputs(case)
    wire.send({"manifest": json.dumps(json.loads((folder / CASE_FILE).read_bytes())), **request})
    wire.send({}, [folder / INPUTS_FILE] if wire.receive()["send_inputs"] else [])
    return case


def _remote_command(setup: str | None, python: str, boot_bytes: int) -> str:
    """What the login shell runs. It hands over at once, since it may be of any kind."""
    steps = []
    if setup:
        script = _quoted(setup if "/" in setup else f"./{setup}")
        complaint = shlex.quote(f"--host-setup {setup}: no such script on the host")
        steps.append(f"[ -f {script} ] || {{ printf %s {complaint} >&2; exit 127; }}")
        steps.append(f". {script} </dev/null >&2")
    complaint = shlex.quote(f"{python}: no such Python on the host; see --runner-python")
    steps += [
        f"oplab_python={_quoted(python)}",
        '[ -x "$oplab_python/bin/python" ] && oplab_python="$oplab_python/bin/python"',
        f'command -v "$oplab_python" >/dev/null || {{ printf %s {complaint} >&2; exit 127; }}',
        f'exec "$oplab_python" -c "import sys; exec(sys.stdin.buffer.read({boot_bytes}))"',
    ]
    return shlex.join(["bash" if setup else "sh", "-c", "; ".join(steps)])


def _quoted(path: str) -> str:
    return f'"$HOME"/{shlex.quote(path[2:])}' if path.startswith("~/") else shlex.quote(path)
