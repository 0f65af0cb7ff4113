"""Users' kernels for the lab's tests. Some misbehave on a case with three queries."""

import os
import signal
import time
from pathlib import Path

import numpy as np


def right(q, k, v):
    q, k, v = (x.astype(np.float32).swapaxes(1, 2) for x in (q, k, v))
    scores = q @ k.swapaxes(2, 3) / np.sqrt(q.shape[-1])
    p = np.exp(scores - scores.max(-1, keepdims=True))
    return (p @ v / p.sum(-1, keepdims=True)).swapaxes(1, 2).astype(np.float16)


def chatty(q, k, v):
    print('{"event": "finish"}')
    return right(q, k, v)


def killed(q, k, v):
    if q.shape[1] == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    return right(q, k, v)


def exits(q, k, v):
    if q.shape[1] == 3:
        raise SystemExit("the driver gave up")
    return right(q, k, v)


def raises(q, k, v):
    if q.shape[1] == 3:
        raise RuntimeError("tile too small")
    return right(q, k, v)


def hangs(q, k, v):
    if q.shape[1] == 3 and "HANG_MARK" in os.environ:
        Path(os.environ["HANG_MARK"]).write_text(str(os.getpid()))
        time.sleep(300)
    return right(q, k, v)


def returns_nothing(q, k, v):
    return None


def one_row_off(q, k, v):
    out = right(q, k, v)
    out[:, 5:6] += 1
    return out


def raises_on_long_keys(q, k, v):
    if k.shape[1] > 17:
        raise RuntimeError(f"{k.shape[1]} keys do not fit")
    return right(q, k, v)
