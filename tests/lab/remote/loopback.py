"""A real OpenSSH server on 127.0.0.1, and a relay in front of it that can cut connections."""

import contextlib
import getpass
import os
import select
import shlex
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

LOOPBACK = "127.0.0.1"
SSHD = shutil.which("sshd", path=f"{os.environ.get('PATH', '')}:/usr/sbin")


@contextlib.contextmanager
def server(folder):
    """Yields the port. Only a key made here can log in, and its home is `folder`/home."""
    for key in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
        )
    (folder / "home").mkdir()
    (folder / "home" / ".bashrc").write_text('printf \'Welcome! {"not": "a message"}\\nmore\'\n')
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)  # which sshd wants when it is root
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    (folder / "sshd_config").write_text(
        f"ListenAddress {LOOPBACK}:{port}\nHostKey {folder}/host\nPidFile none\nUseDNS no\n"
        f"AuthorizedKeysFile {folder}/user.pub\nStrictModes no\nAuthenticationMethods publickey\n"
        f"KexAlgorithms curve25519-sha256\nDisableForwarding yes\nSetEnv HOME={folder}/home\n"
    )
    log = folder / "sshd.log"
    log.touch()
    process = subprocess.Popen([SSHD, "-D", "-f", folder / "sshd_config", "-E", log])
    try:
        deadline = time.monotonic() + 30
        while "Server listening" not in log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        yield port
    finally:
        process.terminate()
        process.wait()


def client(folder, **ports):
    """An ssh command line that knows each keyword as a host, and reaches nothing but loopback."""
    (folder / "known").write_text(f"test {(folder / 'host.pub').read_text()}")
    (folder / "ssh_config").write_text(
        "".join(f"Host {name}\nPort {port}\n" for name, port in ports.items())
        + f"Host *\nHostName {LOOPBACK}\nPort {next(iter(ports.values()))}\nHostKeyAlias test\n"
        f"User {getpass.getuser()}\nIdentityFile {folder}/user\nIdentitiesOnly yes\n"
        f"IdentityAgent none\nBatchMode yes\nUserKnownHostsFile {folder}/known\n"
    )
    return shlex.join(["ssh", "-F", str(folder / "ssh_config")])


class Relay:
    """Forwards to `port`. While `broken(bytes sent to the server)` holds, connections are cut."""

    def __init__(self, port):
        self.broken, self.sent, self.connections = lambda sent: False, 0, 0
        self._target, self._closed = port, False
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port = self._listener.getsockname()[1]
        self._thread = threading.Thread(target=self._accept)
        self._thread.start()

    def close(self):
        self._closed = True
        self._thread.join()
        self._listener.close()

    def _accept(self):
        while not self._closed:
            if select.select([self._listener], [], [], 0.05)[0]:
                self.connections += 1
                near = self._listener.accept()[0]
                with near, socket.create_connection((LOOPBACK, self._target)) as far:
                    self._forward(near, far)

    def _forward(self, near, far):
        with contextlib.suppress(ConnectionError):
            while not self._closed and not self.broken(self.sent):
                for source in select.select([near, far], [], [], 0.02)[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    (far if source is near else near).sendall(data)
                    self.sent += len(data) * (source is near)
