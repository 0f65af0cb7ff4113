"""Tiny random models, their golden runs, and honest and faulty ports. Runs in the runner's Python.

    python -m experiments.planted_ports FOLDER SEED FAMILY...

Writes the stores FOLDER/FAMILY/decode and FOLDER/FAMILY/backward, and FOLDER/FAMILY/bugs.json:
each faulty port's name and kind of bug, and the module that has it.
"""

import copy
import json
import random
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

import npu_runner
from experiments import tiny_models
from experiments.tiny_models import Config
from npu_runner.signoff.cases import Golden, flatten, mapped

TOKENS = 40
_TINY: Config = tiny_models.TINY | {"hidden_size": 64}
_GQA: Config = {"num_key_value_heads": 2, "head_dim": 16}
_MOE: Config = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT: Config = {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4}
_LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
_INDEXER: Config = {"index_topk": 8, "index_head_dim": 16, "index_n_heads": 4}
_SPARSE: Config = _MOE | _LATENT | _INDEXER | {"n_routed_experts": 16, "first_k_dense_replace": 1}
_HYBRID: Config = {"layer_types": ["linear_attention", "full_attention"]}
_QWEN: Config = _GQA | _MOE | _HYBRID | {"num_experts": 8, "shared_expert_intermediate_size": 32}
_QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_MROPE: Config = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_VISION: Config = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
_VISION |= {"patch_size": 4, "out_hidden_size": 64, "num_position_embeddings": 16}
_IMAGE, _WINDOW = 95, {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES: dict[str, Config] = {
    "qwen3_5_moe": {
        "text_config": _TINY | _QWEN | {"rope_parameters": _MROPE | {"mrope_section": [2, 1, 1]}},
        "vision_config": _VISION | {"initializer_range": 0.1},
        "image_token_id": _IMAGE,
    },
    "deepseek_v32": _SPARSE | {"n_group": 4, "topk_group": 2},
    "deepseek_v4": _MOE
    | _INDEXER
    | {"head_dim": 32, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16, "n_routed_experts": 8}
    | {"sliding_window": 8, "index_topk": 4, "partial_rotary_factor": 0.25}
    | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"]}
    | {"compress_rates": {"heavily_compressed_attention": 8, "compressed_sparse_attention": 4}}
    | {"mlp_layer_types": ["hash_moe", "moe"]},
    "glm_moe_dsa": _SPARSE,
    "kimi_linear": _MOE
    | _LATENT
    | _HYBRID
    | {"q_lora_rank": None, "num_local_experts": 8, "linear_head_dim": 16, "linear_num_heads": 4},
    "gpt_oss": _GQA | _WINDOW | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "gemma4_text": _GQA
    | _WINDOW
    | {"global_head_dim": 32, "vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 16}
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32},
    "nemotron_h": _GQA
    | _MOE
    | {"layer_types": ["linear_attention", "moe", "full_attention", "mlp"], "num_hidden_layers": 4}
    | {"ssm_state_size": 16, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2}
    | {"chunk_size": 16, "moe_shared_expert_intermediate_size": 32},
}


def built(family: str, seed: int) -> tuple[nn.Module, dict[str, Tensor]]:
    torch.manual_seed(seed)
    given = FAMILIES.get(family) or tiny_models.FAMILIES[family]
    has_tower = "vision_config" in given
    kind = type(transformers.AutoConfig.for_model(family))
    given = given if has_tower else _TINY | given
    config = kind(**{kind.attribute_map.get(name, name): x for name, x in given.items()})
    auto = "ImageTextToText" if has_tower else "CausalLM"
    auto = "Seq2SeqLM" if config.is_encoder_decoder else auto
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(config).eval()
    for name, weight in model.state_dict().items():
        if name.endswith("tid2eid"):
            weight.copy_(torch.rand(len(weight), 8).topk(weight.shape[1]).indices)
        elif weight.is_floating_point() and (weight == weight.flatten()[0]).all():
            weight += torch.randn_like(weight) / 8  # a constant would hide a fault in reading it
    inputs = {"input_ids": torch.randint(1, _IMAGE, (1, TOKENS))}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"].flip(1)
    if has_tower:
        inputs["input_ids"][0, 4:10] = _IMAGE
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == _IMAGE).int()
        inputs["pixel_values"] = torch.randn(24, 3 * 2 * 4 * 4)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 6]])
    return model, inputs


def ported(model: nn.Module, dtype: str, is_fused: bool) -> nn.Module:
    """The golden model is eager. A fused port has fused attention, if its family has that, and
    its experts in one grouped matmul."""
    port = copy.deepcopy(model).to(getattr(torch, dtype))
    port.set_attn_implementation("sdpa" if is_fused and port._supports_sdpa else "eager")
    if any(hasattr(module, "_apply_gate") for module in port.modules()):
        port.set_experts_implementation("grouped_mm" if is_fused else "eager")
    return port


class Bug(NamedTuple):
    fits: Callable[[nn.Module], object]
    plant: Callable[[nn.Module], object]
    is_parents: bool = False  # the fault is in the code that calls the module
    store: str = "decode"


def _named(*words: str) -> Callable[[nn.Module], bool]:
    return lambda module: type(module).__name__.endswith(words)


def _first(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    first = next((key for key, x in flatten(tree).items() if x.is_floating_point()), None)
    return mapped(tree, lambda key, x: change(x) if key == first else x)


def _on_result(change: Callable[[Tensor], Tensor]) -> Callable[[nn.Module], object]:
    return lambda module: module.register_forward_hook(lambda _, __, out: _first(change, out))


def _on_indices(change: Callable[[Tensor], Tensor]) -> Callable[[nn.Module], object]:
    def hook(_: nn.Module, __: object, out: Any) -> Any:
        return mapped(out, lambda _, x: x if x.is_floating_point() else change(x))

    return lambda module: module.register_forward_hook(hook)


def _in_caller(before: float, after: float) -> Callable[[nn.Module], None]:
    def plant(module: nn.Module) -> None:
        def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = _first(lambda x: x * before, (args, kwargs))
            return _first(lambda x: x * after, nn.Module.__call__(self, *args, **kwargs))

        module.__class__ = type(type(module).__name__, (type(module),), {"__call__": call})

    return plant


def _edit(name: str, change: Callable[[Any], Any]) -> Bug:
    def plant(module: nn.Module) -> None:
        old = getattr(module, name)
        if isinstance(old, Tensor):
            old.data = change(old.data).contiguous()
        else:
            setattr(module, name, change(old))

    return Bug(lambda module: getattr(module, name, None) is not None, plant)


def _one_token(x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).clone()
    rows[len(rows) // 2] = rows[len(rows) // 2 - 1]
    return rows.view(x.shape)


def _one_expert(indices: Tensor) -> Tensor:
    changed, row = indices.clone(), len(indices) // 2
    changed[row, 0] = min(set(range(8)) - set(indices[row].tolist()))
    return changed


def _first_keys(indices: Tensor) -> Tensor:
    first = torch.arange(indices.shape[-1]).expand_as(indices).to(indices.dtype)
    return torch.where(first < (indices >= 0).sum(-1, keepdim=True), first, -1)


def _rotary_base(module: nn.Module) -> None:
    for name, x in module.named_buffers():
        if name.endswith("inv_freq"):
            x.pow_(1.25)  # 100,000 for 10,000


def _sees_ahead(module: nn.Module) -> None:
    def hook(_: nn.Module, args: Any, kwargs: Any) -> Any:
        def shifted(_: str, x: Tensor) -> Tensor:
            return torch.maximum(x, x.roll(1, -1)) if x.ndim == 4 else x

        return args, kwargs | {"attention_mask": mapped(kwargs.get("attention_mask"), shifted)}

    module.register_forward_pre_hook(hook, with_kwargs=True)


def _forgets_state(module: nn.Module) -> None:
    def hook(_: nn.Module, args: Any, kwargs: Any) -> None:
        if next(iter(flatten((args, kwargs)).values())).shape[1] == 1:
            kwargs["cache"].get_recurrent_state(module.layer_idx, state_idx=0).zero_()

    module.register_forward_pre_hook(hook, with_kwargs=True)


def _is_square(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and module.in_features == module.out_features


_NORM = _named("RMSNorm", "RMSNormGated", "LayerNorm")
_RECURRENT = _named("DeltaNet", "DeltaAttention", "Mamba2Mixer")
_ROUTER = _named("Router")
_LINEAR = _named("Linear")
BUGS = {
    "a result 3% too large": Bug(
        lambda x: not _named("Indexer")(x), _on_result(lambda x: x * 1.03)
    ),
    "one token wrong": Bug(_named("Linear", "MLP", "Attention", "Norm"), _on_result(_one_token)),
    "a weight transposed": Bug(_is_square, _edit("weight", torch.t).plant),
    "a norm's 1 + weight, lost or added": Bug(
        lambda x: _NORM(x) and getattr(x, "weight", None) is not None,
        _edit("weight", lambda x: x - 1 if x.mean() < 0.5 else x + 1).plant,
    ),
    "GELU for SiLU, or the reverse": Bug(
        _named("SiLU", "SiLUActivation", "GELUTanh", "GELU", "GELUActivation"),
        lambda x: setattr(x, "forward", F.gelu if "SiLU" in str(type(x)) else F.silu),
    ),
    "attention's scale 10% too large": Bug(
        lambda x: _named("Attention")(x) and hasattr(x, "scaling"),
        _edit("scaling", lambda x: x * 1.1).plant,
    ),
    "attention sees one key ahead": Bug(
        lambda x: getattr(x, "is_causal", False) and not hasattr(x, "indexer"), _sees_ahead
    ),
    "sinks ignored": _edit("sinks", lambda x: x - 100),
    "a wrong rotary base": Bug(_named("RotaryEmbedding"), _rotary_base),
    "linear attention returns zeros": Bug(_RECURRENT, _on_result(torch.zeros_like)),
    "a convolution's taps reversed": Bug(
        lambda x: hasattr(x, "conv1d"),
        lambda x: _edit("weight", lambda w: w.flip(-1)).plant(x.conv1d),
    ),
    "decode forgets the state": Bug(_RECURRENT, _forgets_state),
    "the decay's A_log ignored": _edit("A_log", torch.zeros_like),
    "the router's bias ignored": _edit("e_score_correction_bias", torch.zeros_like),
    "one token gets a wrong expert": Bug(_ROUTER, _on_indices(_one_expert)),
    "experts paired with others' weights": Bug(_ROUTER, _on_indices(lambda x: x.roll(1, -1))),
    "the indexer takes the first k": Bug(_named("Indexer"), _on_indices(_first_keys)),
    "the parent scales an argument by 1.1": Bug(_LINEAR, _in_caller(1.1, 1), is_parents=True),
    "the parent drops a projection": Bug(_LINEAR, _in_caller(1, 0), is_parents=True),
    "the parent halves a branch": Bug(
        _named("MLP", "Attention", "Experts"), _in_caller(1, 0.5), is_parents=True
    ),
    "a gradient 10% too large": Bug(
        _named("Linear", "MLP", "RMSNorm"),
        _on_result(lambda x: x.detach() + 1.1 * (x - x.detach())),
        store="backward",
    ),
    "a gradient cut off": Bug(_LINEAR, _on_result(torch.Tensor.detach), store="backward"),
}


def replayed(family: str, folder: Path, seed: int) -> Iterator[dict[str, str]]:
    (model, inputs), draw = built(family, seed), random.Random(f"{family}{seed}")
    model, stores = ported(model, "float32", is_fused=False), {}
    labels = inputs.get("decoder_input_ids", inputs["input_ids"])
    for store, more in {"decode": {"decode": 2}, "backward": {"labels": labels}}.items():
        npu_runner.golden(folder / store, model, **inputs, **more)
        stores[store] = Golden(folder / store)
        for dtype in ("bfloat16", "float16"):
            for name, is_fused in {"eager": False, "fused": True}.items():
                npu_runner.replay(folder / store, ported(model, dtype, is_fused), f"{dtype}-{name}")
    for number, (kind, bug) in enumerate(BUGS.items()):
        port, golden = ported(model, "bfloat16", is_fused=False), stores[bug.store]
        calls = [x for x in golden.calls if x.path and not x.step and not x.nth]
        if bug.store == "backward":  # an indexer has no gradient
            calls = [x for x in calls if golden.gradient(x, x.outputs[0]) is not None]
        if calls := [x for x in calls if bug.fits(port.get_submodule(x.path))]:
            call, name = draw.choice(calls), f"bug{number}"
            bug.plant(port.get_submodule(call.path))
            npu_runner.replay(golden.store, port, name)
            blamed = golden.cases[(call.parent or 0) if bug.is_parents else call.order]
            yield {"name": name, "kind": kind, "module": blamed.source["module"]}


def main(folder: str, seed: str, *families: str) -> None:
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    for family in families:
        bugs = list(replayed(family, Path(folder, family), int(seed)))
        Path(folder, family, "bugs.json").write_text(json.dumps(bugs))


if __name__ == "__main__":
    main(*sys.argv[1:])
