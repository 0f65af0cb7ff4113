"""Router values on which every standard fault shows, even with one token.

Many tokens of several kinds are drawn, and those that together show the most are kept.
"""

import numpy as np

from lab.faults import planted
from lab.ops.router import faults
from lab.ops.router.model import Model
from lab.verdicts.findings import Tensors
from npu_runner.core.signature import Arguments

CANDIDATES = 768
# Far above float32's rounding of a score, and below that of any 16-bit type.
CLOSE_CALL = 2.0**-13


def sharpen(arguments: Arguments, rng: np.random.Generator) -> Tensors:
    logits, shared = arguments["logits"], arguments.get("n_shared", 0)
    experts = logits.shape[1] - shared
    sharp = {"logits": rng.normal(0, 1.5, logits.shape).astype(logits.dtype)}
    if arguments.get("bias") is not None:
        # As large as the gaps between the best gates, so that both decide the choice.
        size = 0.1 / experts**0.5 if arguments.get("scoring") == "softmax" else 0.1
        sharp["bias"] = rng.normal(0, size, experts).astype(np.float32)
        sharp["bias"][: min(2, experts - 1)] = sharp["bias"].max() + size / 4
    routed = _candidates(rng, experts, arguments.get("n_groups", 1))
    pool = np.hstack([routed, rng.normal(0.5, 1, (CANDIDATES, shared))]).astype(logits.dtype)
    given = {**arguments, **sharp, "logits": pool}
    right = Model.of(given)
    every = faults.standard(right)
    with np.errstate(all="ignore"):
        stages = [[*faults.shows(right, Model.of(planted([x], given)))] for x in every]
    shows = np.any(stages, axis=1)
    worth = np.array([1 if fault.blind_to == faults.IN_16_BITS else 2 for fault in every])
    for token in range(min(len(logits), len(shows))):
        best = int((worth @ shows).argmax())
        if not worth @ shows[:, best]:
            break
        sharp["logits"][token], worth = pool[best], worth * ~shows[:, best]
    return sharp


def _candidates(rng: np.random.Generator, experts: int, n_groups: int) -> np.ndarray:
    rows = rng.normal(size=(CANDIDATES, experts)) * 2 ** rng.uniform(-3, 1.5, (CANDIDATES, 1))
    size = experts // n_groups
    for row in rows:
        if n_groups > 1 and rng.random() < 0.5:  # the best expert sits in the worst group
            start, top = size * rng.integers(n_groups), row.max()
            if rng.random() < 0.5:  # a softmax allows that only if the others are nearly as good
                top += 4
                row.reshape(n_groups, size)[:, :2] = top
            row[start : start + size] = row.min() - 6
            row[start + rng.integers(size)] = top + rng.exponential(0.3)
        if experts > 1 and rng.random() < 0.5:  # the first two experts are a close call
            row -= row.max() + rng.normal(0, 0.5)
            row[:2] = 0.0, CLOSE_CALL
    return rows
