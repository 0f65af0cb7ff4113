"""transformers' experts and DeepSeek's routers, recorded. Runs in the runner's Python."""

import importlib
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import transformers

import npu_runner

TINY = {"hidden_size": 32, "num_experts_per_tok": 2, "swiglu_limit": 1.5, "n_group": 4}
TINY |= dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 16)
TINY |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 8)


def built(family, name, **changes):
    config = transformers.AutoConfig.for_model(family).get_text_config()
    for key, value in (TINY | changes).items():
        setattr(config, key, value)
    classes = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    module = getattr(classes, name)(config)
    for tensor in module.state_dict().values():
        tensor.normal_(std=0.3)
    return module


def experts(path, family, name, how, dtype=torch.bfloat16, tokens=20, ops=(), gib=4, **changes):
    module = built(family, name, _experts_implementation=how, **changes).to(dtype)
    weights, indices = torch.randn(tokens, 8).softmax(-1).topk(2)
    calls = []
    for child in module.children():
        child.register_forward_hook(lambda *_: calls.append(None))
    given = torch.randn(tokens, 32, dtype=dtype), indices, weights.to(dtype)
    module(*given)
    unrecorded = len(calls)
    with npu_runner.record(path, ops=ops, max_weights_gib=gib):
        module(*given)
    assert len(calls) == 2 * unrecorded  # reading the activation runs no hook


def main(folder):
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    qwen = "qwen3_moe", "Qwen3MoeExperts"
    for how in ("eager", "grouped_mm", "batched_mm"):
        experts(folder / f"qwen-{how}", *qwen, how)
        experts(folder / f"gpt-oss-{how}", "gpt_oss", "GptOssExperts", how)
    experts(folder / "v4", "deepseek_v4", "DeepseekV4Experts", "eager", torch.float32)
    experts(folder / "gemma4", "gemma4", "Gemma4TextExperts", "eager", torch.float16)
    caps = {"mlp_gate_softcap": 4.0, "mlp_up_softcap": 25.0}
    experts(folder / "softcapped", "inkling2", "Inkling2Experts", "eager", **caps)
    experts(folder / "relu", *qwen, "grouped_mm", hidden_act="relu")
    experts(folder / "matmuls", *qwen, "grouped_mm", ops="_grouped_mm")
    with torch.autocast("cpu"):
        experts(folder / "autocast", *qwen, "eager", torch.float32)
    with mock.patch("npu_runner.ops.moe.recording.MOST_WHOLE", 0):
        experts(folder / "decode", "gpt_oss", "GptOssExperts", "eager", tokens=1)
    experts(folder / "too-many", *qwen, "eager", gib=20_000 / 2**30)  # it takes 24,576 bytes
    experts(folder / "one-matmul", *qwen, "grouped_mm", ops="_grouped_mm", gib=20_000 / 2**30)
    with npu_runner.record(folder / "llama4"):
        built("llama4", "Llama4TextMoe").bfloat16()(torch.randn(20, 32).bfloat16())
    jetmoe = built("jetmoe", "JetMoeMoE")
    with npu_runner.record(folder / "jetmoe"), torch.autocast("cpu"):
        jetmoe.input_linear(torch.randn(20, 32), [3, 0, 5, 1, 0, 7, 2, 2])
    with mock.patch("npu_runner.core.room.free_bytes", return_value=1000):
        experts(folder / "full-disk", *qwen, "eager")
    grouped = {"topk_method": "group_limited_greedy", "topk_group": 2}
    routers = [
        built("deepseek_v2", "DeepseekV2TopkRouter", **grouped),
        built("deepseek_v4", "DeepseekV4TopKRouter"),
    ]
    with npu_runner.record(folder / "routers"):
        for router in routers:
            router(torch.randn(40, 32))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
