"""Faults of the backward pass alone: the forward results are right, and gradients are not."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lab.ops.attention.faults.fault import Backward, Fault
from npu_runner.ops.attention.call import AttentionCall


def _fault(name: str, what: str, fix: str, **switches: Any) -> Fault:
    return Fault(f"backward-{name}", what, fix, backward=Backward(**switches))


def mistakes(call: AttentionCall) -> Iterator[Fault]:
    fix = "use dS = P * (dP - delta), with delta = sum(dout * out) over D"
    yield _fault("delta-dropped", "delta is left out", fix, delta=False)
    what, fix = "the saved LSE is in another base", "rebuild P as exp(scores - lse) in one base"
    for factor in (math.log(2), 1 / math.log(2)):
        yield _fault("lse-base", what, fix, save_lse=functools.partial(np.multiply, factor))
    what = "the saved LSE is too large for float32 to keep log(row sum), as under a bias of -1e9"
    fix = "save the row's maximum and its sum apart, or mask with -inf"
    yield _fault("lse-rounded", what, fix, save_lse=lambda lse: lse.astype(np.float32))
    if call["softcap"]:
        what, fix = "the softcap's derivative is left out", "multiply dS by 1 - tanh(s / cap)**2"
        yield _fault("softcap-derivative", what, fix, dsoftcap=False)
    if "dlse" in call:
        what, fix = "the LSE's cotangent is ignored", "subtract dlse from delta"
        yield _fault("dlse-ignored", what, fix, dlse=False)
    for which, one in (("first", slice(1)), ("last", slice(-1, None))) if call.group > 1 else ():
        what = f"only the {which} query head of each GQA group counts"
        yield _fault("gqa-not-summed", what, "add up dk and dv over the group", members=one)
    if call["latent"]:
        fix = "the cache is both key and value, so dkv = dk + dv"
        yield _fault("dkv-without-dk", "the key's term is left out", fix, as_key=False)
        yield _fault("dkv-without-dv", "the value's term is left out", fix, as_value=False)
    if "indices" in call:
        what, fix = "a key keeps only the last query's term", "add to a listed key, atomically"
        yield _fault("scatter-overwrites", what, fix, sums_queries=False)
    if call["k"].shape == call["v"].shape and not call["latent"]:
        yield _fault("dk-dv-swapped", "they are exchanged", "return dq, dk, dv", swapped=True)
