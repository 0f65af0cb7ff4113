"""`python -m lab.doctor.jax_probe PLATFORM --size N`: the checks of `checkup` on JAX's devices."""

import functools
import sys

import numpy as np

from npu_runner.core import checkup
from npu_runner.worker import Unavailable

# What JAX needs besides itself; any one of a platform's will do.
PLUGINS = {"cuda": ("jax-cuda13-plugin", "jax-cuda12-plugin"), "tpu": ("libtpu",), "cpu": ()}


def _find(platform: str, versions: dict[str, str]) -> list[checkup.Device]:
    if PLUGINS[platform] and not versions.keys() & PLUGINS[platform]:
        raise Unavailable(
            f"JAX has no {platform.upper()} plugin; in a clone, run: pip install '.[{platform}]'"
        )
    import jax

    def memory(device: jax.Device) -> tuple[int | None, int | None, int | None]:
        if not (counts := device.memory_stats()):
            return checkup.process_memory()
        reserved = counts.get("pool_bytes") or counts.get("bytes_reserved")
        return counts.get("bytes_in_use"), reserved, counts.get("peak_bytes_in_use")

    matmul = jax.jit(functools.partial(jax.numpy.matmul, precision="highest"))
    found = jax.local_devices(backend=platform)
    if platform == "cuda":
        versions["compute capability"] = found[0].compute_capability
    return [
        checkup.Device(
            "CPU" if platform == "cpu" else f"{device.id}: {device.device_kind}",
            put=functools.partial(jax.device_put, device=device),
            get=np.asarray,
            multiply=lambda a, b: matmul(a, b).block_until_ready(),
            memory=functools.partial(memory, device),
        )
        for device in found
    ]


if __name__ == "__main__":
    chosen, _, size = sys.argv[1:]
    present = checkup.installed("jax", "jaxlib", *PLUGINS[chosen])
    sys.exit(checkup.probe(present, functools.partial(_find, chosen), int(size)))
