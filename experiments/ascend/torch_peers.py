"""Huawei's CPU references. They run in the runner's Python."""

import importlib
from types import SimpleNamespace

from experiments.bench.case import Entry
from experiments.bench.on_torch import Tensors


def attention(case: SimpleNamespace, t: Tensors) -> Entry:
    """Huawei's CPU reference: out, softmax_max, softmax_sum, and without dropout dq, dk and dv."""
    vendor = importlib.import_module("msprobe.pytorch.bench_functions.npu_fusion_attention")
    t = {name: x.cpu() for name, x in t.items()}
    qkv, call = [t.pop(name) for name in "qkv"], (case.head_num, case.input_layout)
    dout, keep, options = t.pop("dout"), t.pop("keep", None), case.keywords | t
    if keep is not None:  # its wrapper leaves dropout out, so this is the function under it
        arrays = *(x.double() for x in qkv), keep, t.get("atten_mask"), t.get("pse")
        parameters = *arrays, options["scale"], options["keep_prob"]
        return Entry(lambda: vendor.fusion_attention_forward(vendor.FaForwardParams(*parameters)))
    return Entry(
        lambda: [
            *vendor.npu_fusion_attention(*qkv, *call, **options),
            *vendor.npu_fusion_attention_grad(
                *qkv, dout, *call, scale_value=options["scale"], **options
            ),
        ]
    )


def router(case: SimpleNamespace, t: Tensors) -> Entry:
    vendor = importlib.import_module("msprobe.pytorch.bench_functions.moe_gating_top_k_softmax")
    return Entry(lambda: vendor.npu_moe_gating_top_k_softmax(t["x"], t["finished"], case.k))
