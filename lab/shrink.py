"""Cutting a failing case down while it fails in the same way; see docs/check/explain.md."""

import dataclasses
import hashlib
import re
import time
from collections.abc import Callable, Iterator

import numpy as np

from lab import cases
from lab.ops.shrinkers import Shrinker
from lab.verdicts.findings import Explanation
from npu_runner.store import Run


@dataclasses.dataclass(frozen=True)
class Failure:
    """How a backend fails on a case: a crash or a hang with its reason, or a mismatch."""

    reason: str
    explanation: Explanation | None = None
    run: Run | None = None
    outputs: dict[str, np.ndarray] | None = None

    def shows(self, original: "Failure") -> bool:
        """Whether this is the same fault, so that shrinking does not drift to another."""
        mine, theirs = self.explanation, original.explanation
        if mine is None or theirs is None:
            return mine is theirs and _gist(self.reason) == _gist(original.reason)
        if theirs.causes:
            names = [{cause.name for cause in each.causes} for each in (mine, theirs)]
            rivals = [{c.name for c in each.alternatives} - names[1] for each in (mine, theirs)]
            as_clear = len(rivals[0]) <= len(rivals[1])
            return names[0] == names[1] and mine.unexplained == theirs.unexplained and as_clear
        return bool({_tensor(problem) for problem in mine.problems} & {_tensor(theirs.problems[0])})


def _gist(reason: str) -> str:
    return re.sub(r"[\d,\s]+", " ", reason)[:60]


def _tensor(problem: str) -> str:
    return problem.split()[0]


@dataclasses.dataclass
class Shrunk:
    recipe: cases.Recipe
    failure: Failure
    runs: int = 0
    finished: bool = False  # False if time ran out while some cut was still untried


def shrink(
    start: Shrunk, attempt: Callable[[cases.Recipe], Failure | None], seconds: float
) -> Iterator[Shrunk]:
    """Takes each cut after which `attempt` still shows the fault, until none does.

    Updates `start` in place, so an interrupted caller still holds the smallest case so far, and
    yields it after every run.
    """
    state, original, deadline = start, start.failure, time.monotonic() + seconds
    table = state.recipe.record.shrinkers()
    seen = {_fingerprint(state.recipe)}
    position = since_gain = 0
    while since_gain < len(table):
        for recipe in _candidates(state.recipe, table[position]):
            if (fingerprint := _fingerprint(recipe)) in seen:
                continue
            if time.monotonic() > deadline:
                return
            seen.add(fingerprint)
            failure = attempt(recipe)
            state.runs += 1
            gained = failure is not None and failure.shows(original)
            if failure is not None and gained:
                state.recipe, state.failure, since_gain = recipe, failure, 0
            yield state
            if gained:
                break
        else:
            position, since_gain = (position + 1) % len(table), since_gain + 1
    state.finished = True


def _candidates(recipe: cases.Recipe, shrinker: Shrinker) -> Iterator[cases.Recipe]:
    for smaller in shrinker(recipe.params | recipe.tensors):
        try:
            candidate = cases.from_tensors(recipe.name, recipe.op, smaller, source=recipe.source)
        except ValueError:
            continue  # the library refuses it, as it does a paged case with no lengths
        if all(tensor.size for tensor in candidate.tensors.values()):
            yield candidate


def _fingerprint(recipe: cases.Recipe) -> bytes:
    digest = hashlib.sha256(repr(sorted(recipe.params.items())).encode())
    for name, tensor in sorted(recipe.inputs().items()):
        digest.update(f"{name}{tensor.shape}".encode())
        digest.update(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)
    return digest.digest()
