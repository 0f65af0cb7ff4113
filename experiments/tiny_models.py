"""Tiny random-weight checkpoints of real families, captured. Runs in the runner's Python.

    python -m experiments.tiny_models FOLDER DTYPE FAMILY...

Writes FOLDER/FAMILY/checkpoint, the store FOLDER/FAMILY/DTYPE, and FOLDER/FAMILY/calls.json: the
attention, router and other modules that ran in as many plain forward passes, with no recorder.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

from npu_runner.capture.model import capture
from npu_runner.store import Store

Config = dict[str, object]
TOKENS, DECODE_STEPS = 24, 2
TINY: Config = {
    "vocab_size": 96,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TINY |= {"intermediate_size": 64, "initializer_range": 0.1}
TINY |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
_GQA: Config = {"num_key_value_heads": 2, "head_dim": 32}
_MOE: Config = {"num_experts_per_tok": 4, "moe_intermediate_size": 16}
_GROUPED: Config = _MOE | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2}
_GROUPED |= {"num_hidden_layers": 3, "first_k_dense_replace": 1, "routed_scaling_factor": 2.5}
_WINDOW: Config = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_TWO_STACKS: Config = {
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_start_token_id": 0,
}
_TWO_STACKS |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "init_std": 0.1}
_LATENT: Config = {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4}
_LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
_LINEAR: Config = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
}
_LINEAR |= {"linear_value_head_dim": 16, "shared_expert_intermediate_size": 16}
_KDA: Config = {"layer_types": ["linear_attention", "full_attention"], "linear_head_dim": 16}
_KDA |= {"linear_num_heads": 2, "mlp_layer_types": ["dense"] * 2}
_INDEXER: Config = {"index_n_heads": 4, "index_head_dim": 32, "index_topk": 8}
_COMPRESSED: Config = {"num_hidden_layers": 3, "n_routed_experts": 8, "index_topk": 3}
_COMPRESSED |= {"head_dim": 32, "qk_rope_head_dim": 16, "q_lora_rank": 32, "sliding_window": 8}
_COMPRESSED |= {"o_groups": 2, "o_lora_rank": 16, "mlp_layer_types": ["moe"] * 3}
_RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}
_COMPRESSED |= {"layer_types": ["sliding_attention", *_RATES], "compress_rates": _RATES}
FAMILIES: dict[str, Config] = {
    "deepseek_v3": _GROUPED | _LATENT,
    "qwen3_moe": _GQA | _MOE | {"num_experts": 16, "norm_topk_prob": True},
    "gpt_oss": _GQA | _WINDOW | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "gemma3_text": _GQA | _WINDOW,
    "qwen3_next": _GQA | _MOE | _LINEAR | {"num_experts": 16, "num_hidden_layers": 8},
    "t5": {"d_kv": 32, "d_ff": 64, "num_decoder_layers": 2, "decoder_start_token_id": 0},
    "bloom": {},
    "bert": {},
    "whisper": _TWO_STACKS | {"num_mel_bins": 8, "max_source_positions": 20},
    "qwen3_5_text": _GQA | _LINEAR | {"num_hidden_layers": 4, "linear_num_value_heads": 4},
    "kimi_linear": _LATENT | _KDA,
    "deepseek_v32": _GROUPED | _LATENT | _INDEXER,
    "deepseek_v4": _MOE | _INDEXER | _COMPRESSED,
    "glm_moe_dsa": _GROUPED | _LATENT | _INDEXER | {"indexer_types": ["full", "shared", "full"]},
    "llama": _GQA,
    "gemma2": _GQA | _WINDOW | {"attn_logit_softcapping": 2.0},
    "mixtral": _GQA | {"num_local_experts": 8},
    "olmoe": {"num_experts": 16, "num_experts_per_tok": 4},
    "glm4_moe": _GQA | _GROUPED,
    "granitemoe": {"num_local_experts": 8},
    "llama4_text": _GQA | {"num_local_experts": 8, "intermediate_size_mlp": 64},
    "falcon": {},
    "mpt": {},
    "gpt2": {},
    "gptj": {"rotary_dim": 16},
    "vit": {"image_size": 32, "patch_size": 8},
    "bart": _TWO_STACKS,
}
_ENDINGS = {"gated_delta_rule": ("DeltaNet", "DeltaAttention"), "lightning_indexer": ("Indexer",)}
ENCODERS = ("bert", "vit")


def save(family: str, folder: Path) -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family)
    names = config.attribute_map
    given = {names.get(name, name): x for name, x in (TINY | FAMILIES[family]).items()}
    model = transformers.AutoModel.from_config(type(config)(**given)).eval()
    for name, weight in model.state_dict().items():
        # These begin as constants, which would hide a fault in reading them.
        if name.endswith(("sinks", "e_score_correction_bias", "norm.weight", "proj_bias")):
            weight += torch.randn_like(weight) / 8
        elif name.endswith(("gate.weight", "router.weight")):
            weight.normal_(std=0.1)
    model.save_pretrained(folder)
    return model


def modules_called(model: transformers.PreTrainedModel, steps: int) -> dict[str, list[str]]:
    """By PyTorch's hooks alone. Of nested attention modules, the innermost counts."""
    called: dict[str, list[str]] = {"attention": [], "router": [], "moe": []}
    called |= {kind: [] for kind in _ENDINGS}
    for path, module in model.named_modules():
        own = [kind for kind, x in _ENDINGS.items() if type(module).__name__.endswith(x)]
        for kind in own or called:
            inside = [m for m in module.modules() if type(m).__name__.lower().endswith(kind)]
            is_experts = type(module).__name__.endswith("Experts")
            if own or (is_experts if kind == "moe" else inside == [module]):
                module.register_forward_hook(lambda *_, to=called[kind], path=path: to.append(path))
    tokens, config = torch.ones(1, TOKENS, dtype=torch.long), model.config
    given = {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
    shapes = {"pixel_values": (1, 3, 32, 32), "input_features": (1, 8, 40)}
    main = model.main_input_name
    given[main] = torch.ones(shapes[main]) if main in shapes else tokens
    with torch.no_grad():
        first = model(**given)
        if config.is_encoder_decoder:  # its encoder runs once
            given["encoder_outputs"] = (first.encoder_last_hidden_state,)
        for _ in range(steps):
            model(**given)
    return called


def main(folder: str, dtype: str, *families: str) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for family in families:
        home, steps = Path(folder, family), 0 if family in ENCODERS else DECODE_STEPS
        model = save(family, home / "checkpoint")
        (home / "calls.json").write_text(json.dumps(modules_called(model, steps)))
        given = str(home / "checkpoint"), Store(home / dtype), None
        capture(*given, prefix=family, layers=None, max_tokens=TOKENS, dtype=dtype, decode=steps)


if __name__ == "__main__":
    main(*sys.argv[1:])
