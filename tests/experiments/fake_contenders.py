"""Contenders that misbehave, and a JAX worker whose clock needs no GPU."""

import os
import time

from experiments.bench.case import Entry


def scaled(factor, options, arrays):
    return Entry(lambda x, shift: factor * x + shift, [arrays["x"]], cycle=list(arrays["shifts"]))


def crashes(options, arrays):
    os._exit(3)


def hangs(options, arrays):
    time.sleep(60)


def in_pytorch(options, t):
    return Entry(lambda shift: options.factor * t["x"].T + shift, (), lambda y: y.T, t["shifts"])


if __name__ == "__main__":
    from experiments.bench import on_jax, worker

    def device_times(name, count):
        if name == "crashes when timed":
            os._exit(4)
        return [float(len(name))] * count

    worker.serve(vars(on_jax) | {"device_times": device_times}, lambda: None)
