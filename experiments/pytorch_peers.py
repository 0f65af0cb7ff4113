"""The PyTorch peers of the experiments. `timing.py` runs this file in its own Python.

A peer is a function of a case's options and tensors that returns the call to time. Whatever it does
before it returns (a plan, a block mask, a change of layout) is not timed.
"""

import importlib.metadata
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]
Call = Callable[[], Sequence[torch.Tensor]]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def flash_attention_3(case: SimpleNamespace, t: Tensors) -> Call:
    import fa3_fwd_interface as fa3

    q, k, v = t["q"], t["k"], t["v"]
    options = {"causal": case.causal, "softcap": case.softcap or 0.0}
    options["num_splits"] = 0 if max(case.q_lengths) == 1 else 1  # 0: its own choice of split-KV
    if case.latent:
        options |= {"qv": q, "softmax_scale": case.scale}
        return lambda: [fa3.flash_attn_func(t["q_rope"], v, k, **options)]
    if "cu_seqlens_q" in t:
        sizes = t["cu_seqlens_q"], t["cu_seqlens_kv"], max(case.q_lengths), max(case.kv_lengths)
        return lambda: [fa3.flash_attn_varlen_func(q, k, v, *sizes, **options)]
    return lambda: [fa3.flash_attn_func(q, k, v, **options)]


def flex_attention(case: SimpleNamespace, t: Tensors) -> Call:
    from torch.nn.attention import flex_attention as flex

    q, k, v = (t[n].transpose(1, 2).contiguous().requires_grad_(case.grad) for n in "qkv")
    slopes, documents = t.get("alibi_slopes"), t.get("documents")

    def visible(b: torch.Tensor, h: torch.Tensor, i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        keep = j <= i if case.causal else j >= 0
        return keep if documents is None else keep & (documents[i] == documents[j])

    score_mod = None if slopes is None else lambda s, b, h, i, j: s - slopes[h] * (i - j).abs()
    blocks = flex.create_block_mask(visible, None, None, q.shape[2], k.shape[2], device=DEVICE)
    attend = torch.compile(flex.flex_attention, dynamic=False)
    dout = t["dout"].transpose(1, 2).contiguous() if case.grad else None

    def call() -> list[torch.Tensor]:
        out = attend(q, k, v, score_mod, blocks, enable_gqa=case.heads_q != case.heads_kv)
        gradients = torch.autograd.grad(out, (q, k, v), dout) if case.grad else ()
        return [x.transpose(1, 2) for x in (out, *gradients)]

    return call


def flashinfer_attention(case: SimpleNamespace, t: Tensors) -> Call:
    import flashinfer

    def ints(values: object) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    pages = [-(-length // case.page_size) for length in case.kv_lengths]
    rows, starts = (ints([0, *itertools.accumulate(x)]) for x in (case.q_lengths, pages))
    table = torch.cat([row[:count] for row, count in zip(t["block_table"], pages, strict=True)])
    workspace = torch.zeros(2**28, dtype=torch.uint8, device=DEVICE)
    q, k, v = t["q"].flatten(0, -3), t["k"], t["v"]
    options = {"causal": False, "sm_scale": case.scale}
    options |= {"q_data_type": q.dtype, "kv_data_type": k.dtype}
    if case.latent:
        q_rope = t["q_rope"].flatten(0, -3)
        mla = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
        dims = case.heads_q, q.shape[-1], q_rope.shape[-1], case.page_size
        mla.plan(rows, starts, table, t["seqused_kv"], *dims, **options)
        return lambda: [mla.run(q, q_rope, k[:, :, 0], v[:, :, 0]).view(t["q"].shape)]
    last = ints([(length - 1) % case.page_size + 1 for length in case.kv_lengths])
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", backend="fa2")
    dims = case.heads_q, case.heads_kv, case.head_dim, case.page_size
    paged.plan(rows, starts, table, last, *dims, **options)
    scales = {name: t[name].item() for name in ("k_scale", "v_scale") if name in t}
    return lambda: [paged.run(q, (k, v), **scales).view(t["q"].shape)]


def flashinfer_router(case: SimpleNamespace, t: Tensors) -> Call:
    from flashinfer.fused_moe import fused_topk_deepseek

    logits, bias = t["logits"], t["bias"].to(t["logits"].dtype)
    weights = logits.new_empty(len(logits), case.k)
    indices = torch.empty_like(weights, dtype=torch.int32)

    def call() -> list[torch.Tensor]:
        options = case.n_groups, case.top_groups, case.k, case.route_scale
        fused_topk_deepseek(logits, bias, *options, weights, indices)
        return [weights, indices]

    return call


def top_k(case: SimpleNamespace, t: Tensors) -> Call:
    return lambda: torch.topk(t["x"], case.k)


def msprobe_attention(case: SimpleNamespace, t: Tensors) -> Call:
    """Huawei's CPU reference: out, softmax_max, softmax_sum, and without dropout dq, dk and dv."""
    vendor = importlib.import_module("msprobe.pytorch.bench_functions.npu_fusion_attention")
    t = {name: x.cpu() for name, x in t.items()}
    qkv, call = [t.pop(name) for name in "qkv"], (case.head_num, case.input_layout)
    dout, keep, options = t.pop("dout"), t.pop("keep", None), case.keywords | t
    if keep is not None:  # its wrapper leaves dropout out, so this is the function under it
        arrays = *(x.double() for x in qkv), keep, t.get("atten_mask"), t.get("pse")
        parameters = *arrays, options["scale"], options["keep_prob"]
        return lambda: vendor.fusion_attention_forward(vendor.FaForwardParams(*parameters))
    return lambda: [
        *vendor.npu_fusion_attention(*qkv, *call, **options),
        *vendor.npu_fusion_attention_grad(
            *qkv, dout, *call, scale_value=options["scale"], **options
        ),
    ]


def msprobe_router(case: SimpleNamespace, t: Tensors) -> Call:
    vendor = importlib.import_module("msprobe.pytorch.bench_functions.moe_gating_top_k_softmax")
    return lambda: vendor.npu_moe_gating_top_k_softmax(t["x"], t["finished"], case.k)


def version(distribution: str) -> str:
    return importlib.metadata.version(distribution)


CALLS: dict[str, Call] = {}


def prepare(key: str, peer: str, options: dict[str, object], path: str) -> str:
    """Makes the first call, and replaces the tensors in `path` by its results."""
    CALLS[key] = globals()[peer](SimpleNamespace(**options), load_file(path, device=DEVICE))
    results = {str(i): x.detach().contiguous().cpu() for i, x in enumerate(CALLS[key]())}
    os.remove(path)
    save_file(results, path)
    if DEVICE == "cuda" and not peer.startswith("msprobe"):
        device_times(key, 1)  # the profiler's first start is slow
        torch.cuda.empty_cache()
    return torch.__version__


def device_times(key: str, count: int) -> list[float]:
    wall_time(key, 1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(count):
            CALLS[key]()
        torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.start)
    # As for JAX, only kernels count.
    times = [e.time_range.elapsed_us() for e in events if not e.name.startswith("Mem")]
    if not times or len(times) % count:
        raise RuntimeError(f"the profiler saw {len(times)} kernels in {count} calls")
    return torch.tensor(times).view(count, -1).sum(1).tolist()


def wall_time(key: str, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        CALLS[key]()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    os.environ.setdefault("FLASHINFER_CUDA_ARCH_LIST", "9.0a")
    os.environ.setdefault("FLASHINFER_NO_DOWNLOAD", "1")
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the peers' compilers print
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        try:
            reply = {"result": globals()[function](*arguments)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
