"""How much of a case the reference computes, and where."""

import functools
from collections.abc import Callable

import numpy as np

from lab import devices, output
from lab.ops.attention import reference
from lab.ops.attention.blindness import Survey
from lab.ops.attention.reference import head, sampling
from lab.ops.attention.reference.arithmetic import Arrays
from npu_runner.core.signature import Arguments
from npu_runner.ops.attention.call import AttentionCall

# Visible scores over all heads, above which a case goes to a GPU, or is sampled without one.
MOST_SCORES, MOST_SCORES_WITH_GRADIENTS = 2**28, 2**29
# On a GPU. The host prepares a block of any option that has a value for each score.
MOST_ON_GPU, MOST_ON_GPU_WITH_TERMS = 2**39, 2**33
SAMPLED_SCORES = 2**26
LEAST_SAMPLED_ROWS = 16
# One key's gradient needs the forward pass of its whole head. Heads get one up to this total.
FORWARD_SCORES = 2**32
HEADS_A_GATHER = 64  # gathering a listed key takes as long as scoring it for this many heads
SCORES_A_THREAD = 2**20
MAX_THREADS = 8
_OF_THE_REFERENCE = ("sample_rows", "sample_heads", "threads")


def surveyed(
    function: Callable[..., Arrays], solver: head.Solver = head.solve
) -> Callable[..., Arrays]:
    """The reference `function`, whose result also says which faults the case is blind to."""

    def run(**arguments: object) -> Arrays:
        of_call = {n: x for n, x in arguments.items() if n not in _OF_THE_REFERENCE}
        survey = Survey(of_call, solver)
        return function(**arguments, solver=survey) | survey.result()

    return run


def expect(
    arguments: Arguments,
    sample_rows: int | None,
    plant: Callable[[head.Head], head.Head] | None = None,
) -> Arrays:
    """The reference's result for `sample_rows` positions of each sequence: 0 all, None by size.

    `plant` puts faults in each head. Without it, the result says what the case is blind to.
    """
    call = AttentionCall(arguments)
    scores = call.visible_counts()[0] * (call.heads + HEADS_A_GATHER * ("indices" in call))
    threads = min(1 + scores // SCORES_A_THREAD, devices.cpu_count(), MAX_THREADS)

    def run(solver: head.Solver, **sample: int) -> Arrays:
        given = {**call.arguments, **sample, "threads": threads}
        if plant:
            return reference.attention(**given, solver=lambda each: solver(plant(each)))
        return surveyed(reference.attention, solver)(**given)

    large = scores > (MOST_SCORES_WITH_GRADIENTS if "dout" in call else MOST_SCORES)
    if large and not sample_rows and _suits_a_gpu(call, scores):
        from lab.ops.attention import on_gpu

        try:
            if gpu := on_gpu.device():
                return run(functools.partial(on_gpu.solve, gpu=gpu)) | {"on_gpu": np.ones(1, bool)}
        except on_gpu.Error as error:
            output.note(f"The reference could not use the GPU: {str(error).splitlines()[0]}")
    if large and sample_rows is None:
        longest = int(call.queries.lengths.max())
        sample_rows = max(
            SAMPLED_SCORES * longest // scores, sampling.tiles(longest), LEAST_SAMPLED_ROWS
        )
    if not sample_rows:
        return run(head.solve)
    heads = max(FORWARD_SCORES * call.batch * call.kv_heads // max(scores, 1), 1)
    return run(head.solve, sample_rows=sample_rows, sample_heads=heads)


def _suits_a_gpu(call: AttentionCall, scores: int) -> bool:
    if devices.absent("cuda") or ("dout" in call and "bias" in call):  # the host sums dbias
        return False
    return scores <= (MOST_ON_GPU_WITH_TERMS if call.has_score_tensors else MOST_ON_GPU)
