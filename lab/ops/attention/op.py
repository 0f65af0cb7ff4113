"""Attention, as an op of the lab."""

import contextlib
import dataclasses
import functools
from importlib import import_module

import numpy as np

from lab.ops.attention import cuts, sharp, sizing
from lab.ops.attention import verdict as rule
from lab.ops.attention.explain import places, precision, search
from lab.ops.op import Arguments, CaseList, Op, Shapes, Tensors, refuse_unknown
from npu_runner.core.signature import Signature
from npu_runner.ops.attention import ATTENTION, LATENT_ATTENTION
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.store import Run

# The backward pass has five matrix products to the forward's two.
WITH_BACKWARD_FLOPS = 3.5


def _check(signature: Signature, params: Arguments, tensors: Arguments) -> Shapes:
    import jax  # only now: comparing must not load it

    from pallas_fa.attention import arguments, layouts

    refuse_unknown("parameter of attention", params, signature.names("option", "layout", "hint"))
    arrays = {
        name: x if isinstance(x, np.ndarray) else jax.ShapeDtypeStruct(x.shape, x.dtype)
        for name, x in tensors.items()
        if name not in ATTENTION.names("cotangent")
    }
    call = AttentionCall({**params, **arrays})
    if "k_rope" in call and "scale" not in call:
        raise ValueError("latent attention needs scale: a model takes it from its own head dim")
    latent = arguments.renamed(k="kv", v="kv", k_scale="kv_scale")
    with latent if "k_rope" in call else contextlib.nullcontext():
        spec, _ = arguments.check_arguments(**ATTENTION.keywords(call.arguments))
    if spec.kv_dtype and "dout" in tensors:
        raise ValueError(f"a cache of {spec.kv_dtype} has no gradients; leave out dout")
    if spec.paged and "dout" in tensors:
        raise ValueError(f"layout_kv={spec.layout_kv!r} has no gradients; use an unpaged layout")
    if not spec.batch:
        raise ValueError("the batch is empty; a case needs at least one sequence")
    out, lse = layouts.out_shape(spec), layouts.lse_shape(spec)
    return {"out": out, "dout": out, "lse": lse, "dlse": lse}


def _required_outputs(given: Arguments) -> tuple[list[str], list[str]]:
    gradients = [f"d{name}" for name in ATTENTION.differentiable if {name, "dout"} <= set(given)]
    return ["out", *gradients], ["lse"] * bool(given.get("return_lse"))


def _work(given: Arguments, grad: bool) -> tuple[float, float]:
    """A mask that is a tensor is not discounted, nor is a bias or a scale counted."""
    call = AttentionCall(given)
    pairs, keys = call.visible_counts()
    rope = call.rope_dim
    dims = call.head_dim + rope + call.head_dim_v
    key_bytes = dims * call["k"].itemsize
    if rope:  # the latent cache is read once, as both key and value
        key_bytes = call.head_dim * call["k"].itemsize + rope * call["k_rope"].itemsize
    flops, traffic = 2.0 * pairs * call.heads * dims, keys * call.kv_heads * key_bytes
    traffic += int(call.queries.lengths.sum()) * call.heads * dims * call["q"].itemsize
    # The backward pass reads all four tensors again, and moves a gradient for each.
    return (flops * WITH_BACKWARD_FLOPS, 3 * traffic) if grad else (flops, traffic)


def _shown_params(params: Arguments) -> Arguments:
    hidden = ["return_lse", "max_seqlen_q", "max_seqlen_kv"]
    hidden += [
        key for key in ("layout_kv", "layout_out") if params.get(key) == params.get("layout")
    ]
    return {key: x for key, x in params.items() if key not in hidden and x is not False}


def _read_dump(given: Arguments, values: np.ndarray) -> tuple[Arguments, Tensors] | None:
    """Huawei's example program writes `out` as BNSD, and only its first sequence."""
    call = AttentionCall(given)
    if call.layout == "TND" or values.ndim != 4:
        return None
    out = values.swapaxes(1, 2) if call.layout_out == "BSND" else values
    answered = given if len(out) == call.batch else cuts.keep_sequences(call, [0]).stored()
    return answered, {"out": out.astype(call["q"].dtype)}


def _from_vendor(run: Run, outputs: Tensors) -> Tensors:
    if not (run.backend.lower().startswith("ascend") and np.isposinf(outputs.get("lse", 0)).any()):
        return outputs
    run.notes.append("Ascend's LSE of +inf for a row with no key was stored as -inf")
    return {**outputs, "lse": np.where(np.isposinf(outputs["lse"]), -np.inf, outputs["lse"])}


OP = Op(
    function="flash_attention",
    signature=ATTENTION,
    check=functools.partial(_check, ATTENTION),
    reference=sizing.expect,
    sharpen=sharp.sharpen,
    judge=lambda outputs, given, expected, _: rule.judge(outputs, expected, given["q"].dtype),
    explain=search.explain,
    error_maps=places.error_maps,
    honest_rows=precision.honest_rows,
    cuts=cuts.CUTS,
    shown_params=_shown_params,
    implied_params=lambda outputs: {
        "layout": "BSND",
        "return_lse": "lse" in outputs or not outputs,
    },
    read_dump=_read_dump,
    from_vendor=_from_vendor,
    case_list=CaseList(
        ("tensor_view_shapes", "testcase_name", "q_shape"),
        ("name", "testcase_name"),
        # Imported late, since it makes cases, which need this table.
        lambda *row: import_module("lab.ops.attention.listed_case").parse_case(*row),
    ),
    aliases={
        **{"query": "q", "key": "k", "value": "v", "sink": "sinks", "softmax_lse": "lse"},
        **{"cu_seqlens_k": "cu_seqlens_kv", "seqused_k": "seqused_kv"},
        **{"query_rope": "q_rope", "key_rope": "k_rope", "q_segment_ids": "segment_ids"},
        **{"kv_segment_ids": "segment_ids_kv", "do": "dout", "dsink": "dsinks"},
        **dict.fromkeys(("o", "output", "attn_out", "attn_output"), "out"),
    },
    required_outputs=_required_outputs,
    work=_work,
    most_interpreted=2**19,
)
LATENT_OP = dataclasses.replace(
    OP,
    function="latent_attention",
    signature=LATENT_ATTENTION,
    check=functools.partial(_check, LATENT_ATTENTION),
    case_list=None,
)
