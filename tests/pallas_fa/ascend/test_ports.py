"""The calls that the runner would make on a card give the reference's results on our kernels."""

import os

import numpy as np
import pytest

import lab
from npu_runner.ops.attention.cann import flash, fusion, infer
from npu_runner.ops.attention.cann.repack import Repacking, checked
from npu_runner.worker import Unsupported
from pallas_fa import ascend
from tests.npu_runner.ascend import workloads
from tests.pallas_fa.attention.cases import make_case

CASES = int(os.environ.get("ASCEND_RANDOM_CASES", "4"))


def on_flash(work, **backend):
    planning, keywords = flash.arguments(work, has_head_dim_v=True)
    metadata = ascend.flash_attn_metadata(**planning)
    return ascend.flash_attn(metadata=metadata, **keywords, **backend)


def on_infer(work):
    out, lse = ascend.npu_fused_infer_attention_score_v2(**infer.arguments(work))
    return out, lse[..., 0].T if lse.ndim == 3 else lse[..., 0]


def on_fusion(work):
    out, most, total, *_ = ascend.npu_fusion_attention(**fusion.arguments(work))
    lse = most[..., 0] + np.log(total[..., 0])
    return out, lse.T if lse.ndim == 2 else lse


def check(call, arguments, **backend):
    work = Repacking(checked(arguments))
    out, lse = map(np.array, call(work, **backend))
    lab.check_attention(work.restore({"out": out, "lse": lse}), **arguments)


@pytest.mark.parametrize("call", [on_flash, on_infer, on_fusion])
def test_random_calls(call):
    checked = 0
    for name in workloads.randoms(10 * CASES):
        try:
            check(call, workloads.arguments_of(name) | {"dout": None, "return_lse": True})
        except Unsupported:
            continue
        if (checked := checked + 1) == CASES:
            break
    assert checked == CASES


def test_the_gpu_kernel_runs_from_the_metadata():
    case = make_case([9, 1], [30, 17], layout="TND", layout_kv="PA_BNBD", causal=True)
    arguments = {"q": case.q, "k": case.k, "v": case.v, **case.keywords, "return_lse": True}
    check(on_flash, arguments, backend="gpu", interpret=True)
