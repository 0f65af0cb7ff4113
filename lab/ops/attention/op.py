"""Attention, as an op of the lab."""

import inspect

import numpy as np

from lab import devices, reference
from lab.ops.attention import verdict as rule
from lab.ops.op import Arguments, Op, Shapes, Tensors, refuse_unknown
from lab.verdicts.verdict import Verdict
from lab.workload import Geometry

# Scores over all heads. Sampling leaves dk and dv unchecked, so gradients hold out for longer.
MOST_SCORES, MOST_SCORES_WITH_GRADIENTS = 2**28, 2**30
SAMPLED_SCORES = 2**26
LEAST_SAMPLED_ROWS = 16
SCORES_A_THREAD = 2**20
MAX_THREADS = 8
# The backward pass has five matrix products to the forward's two.
WITH_BACKWARD_FLOPS = 3.5


def _check(params: Arguments, tensors: Arguments) -> Shapes:
    import jax  # only now: comparing must not load it

    from pallas_fa.attention import arguments, layouts

    known = list(inspect.signature(arguments.check_arguments).parameters)[3:]
    refuse_unknown("parameter of attention", params, known)
    arrays = {
        name: x if isinstance(x, np.ndarray) else jax.ShapeDtypeStruct(x.shape, x.dtype)
        for name, x in tensors.items()
        if name not in ("dout", "dlse")
    }
    spec, _ = arguments.check_arguments(**params, **arrays)
    if spec.paged and "dout" in tensors:
        raise ValueError(f"layout_kv={spec.layout_kv!r} has no gradients; use an unpaged layout")
    if not spec.batch:
        raise ValueError("the batch is empty; a case needs at least one sequence")
    return {"dout": layouts.out_shape(spec), "dlse": layouts.lse_shape(spec)}


def _expect(given: Arguments, inputs: Tensors, sample_rows: int | None) -> dict[str, np.ndarray]:
    shape = Geometry.of(given)
    scores = shape.visible()[0] * shape.heads
    most = MOST_SCORES_WITH_GRADIENTS if "dout" in inputs else MOST_SCORES
    if sample_rows is None and scores > most:
        a_position = int(shape.kv_lengths.sum()) * shape.heads
        sample_rows = max(SAMPLED_SCORES // a_position, LEAST_SAMPLED_ROWS)
    return reference.attention(
        **given,
        dout=inputs.get("dout"),
        dlse=inputs.get("dlse"),
        sample_rows=sample_rows or None,
        threads=min(1 + scores // SCORES_A_THREAD, devices.cpu_count(), MAX_THREADS),
    )


def _judge(
    outputs: Tensors, given: Arguments, inputs: Tensors, wanted: Tensors, ordered_ties: bool
) -> Verdict:
    return rule.judge(outputs, wanted, inputs["q"].dtype)


def _required_outputs(params: Arguments, inputs: Tensors) -> tuple[list[str], list[str]]:
    gradients = [f"d{name}" for name in ("q", "k", "v", "sinks") if {name, "dout"} <= set(inputs)]
    return ["out", *gradients], ["lse"] * bool(params.get("return_lse"))


def _work(given: Arguments, grad: bool) -> tuple[float, float]:
    """A dense mask is not discounted."""
    shape = Geometry.of(given)
    pairs, keys = shape.visible()
    dims = shape.head_dim + shape.head_dim_v
    vectors = int(shape.q_lengths.sum()) * shape.heads + keys * shape.kv_heads
    flops, traffic = 2.0 * pairs * shape.heads * dims, vectors * dims * given["q"].itemsize
    # The backward pass reads all four tensors again, and moves a gradient for each.
    return (flops * WITH_BACKWARD_FLOPS, 3 * traffic) if grad else (flops, traffic)


OP = Op(
    function="flash_attention",
    inputs=("q", "k", "v"),
    optional_inputs=(
        *("mask", "sinks", "block_table", "q_offset", "prefix"),
        *("cu_seqlens_q", "cu_seqlens_kv", "seqused_q", "seqused_kv", "dout", "dlse"),
    ),
    outputs=rule.TENSORS,
    check=_check,
    expect=_expect,
    judge=_judge,
    required_outputs=_required_outputs,
    work=_work,
    most_interpreted=2**19,
)
