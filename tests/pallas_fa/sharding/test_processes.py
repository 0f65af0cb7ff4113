"""Two processes, joined by jax.distributed on loopback, each with two CPU devices."""

import os
import socket
import subprocess
import sys

from tests.quick_compiles import QUICK_COMPILES


def test_two_processes(repository):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {n: x for n, x in os.environ.items() if not n.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "XLA_FLAGS": QUICK_COMPILES}
    members = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.pallas_fa.sharding.member", address, str(rank)],
            cwd=repository,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        logs = [member.communicate(timeout=300)[0] for member in members]
    finally:
        for member in members:
            member.kill()
    assert [member.returncode for member in members] == [0, 0], "\n".join(logs)
    assert all("agreed on 4 devices" in log for log in logs)
