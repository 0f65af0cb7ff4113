"""What transformers itself computes, for tests to compare with. Runs in the runner's Python.

generate FOLDER [MODEL PROMPT...]   greedy tokens and logits; a tiny random Llama by default
qwen FOLDER                         the same of a tiny Qwen3.5-MoE with a vision tower, in shards
deepseek FOLDER                     a tiny DeepSeek-V3's weights, greedy tokens and logits
sparse FOLDER                       what a tiny DeepSeek-V3.2's and V4's attention gets and gives
capture FOLDER                      tiny models of several kinds, captured into FOLDER/store
"""

import contextlib
import copy
import io
import json
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from npu_runner import cli
from npu_runner.core import skipped
from npu_runner.store import Store

STEPS = 12
WORDS = [f"w{number}" for number in range(96)]
TEXT = " ".join(WORDS[number * 7 % 96] for number in range(40))
TINY = {
    "vocab_size": len(WORDS),
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 0,
    "q_lora_rank": 48,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "moe_intermediate_size": 16,
    "n_routed_experts": 16,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
}
KINDS = {
    "llama": {"tie_word_embeddings": True, "rope_theta": 100000.0},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 2.0},
    "gpt_oss": {"sliding_window": 8, "num_local_experts": 2, "num_experts_per_tok": 1},
    "bert": {},
}


def save_tiny(kind, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY, **KINDS[kind])
    maker = transformers.AutoModelForCausalLM if kind == "llama" else transformers.AutoModel
    return save_with_tokenizer(maker.from_config(config), folder)


def save_with_tokenizer(model, folder, **options):
    for name, weight in model.named_parameters():
        if "norm" in name or "sinks" in name:
            weight.data += torch.randn_like(weight) / 4
    model.to(torch.bfloat16).save_pretrained(folder, **options)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(WORDS, range(96), strict=True)), "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return str(folder)


def generate(folder, name=None, *texts):
    name = name or save_tiny("llama", folder)
    texts = texts or [
        " ".join(TEXT.split()[start:stop]) for start, stop in ((0, 1), (1, 17), (5, 40))
    ]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts, answers, logits = [tokenizer(text)["input_ids"] for text in texts], [], []
    for prompt in prompts:
        made = model.generate(
            torch.tensor([prompt]),
            do_sample=False,
            max_new_tokens=STEPS,
            output_logits=True,
            return_dict_in_generate=True,
        )
        answers.append(made.sequences[0, len(prompt) :].tolist())
        logits.append(torch.cat(made.logits).numpy())
    np.save(folder / "logits.npy", np.stack(logits, axis=1))
    expected = {"texts": texts, "prompts": prompts, "answers": answers}
    (folder / "expected.json").write_text(json.dumps(expected))


def qwen(folder):
    torch.manual_seed(0)
    text = {name: x for name, x in TINY.items() if name != "intermediate_size"}
    text |= {"layer_types": ["linear_attention", "full_attention"], "num_experts": 8}
    text |= {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "linear_num_key_heads": 2}
    text |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
    text |= {"rope_parameters": {"rope_theta": 1e3, "mrope_section": [3, 3, 2]}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": 128, "patch_size": 2, "num_position_embeddings": 4}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)
    model = transformers.Qwen3_5MoeForConditionalGeneration(config)
    model.model.language_model.layers[0].linear_attn.A_log.data -= 5  # or it forgets at once
    texts = [" ".join((2 * TEXT.split())[start:stop]) for start, stop in ((0, 1), (1, 3), (5, 67))]
    generate(folder, save_with_tokenizer(model, folder, max_shard_size="1MB"), *texts)


def deepseek(folder):
    torch.manual_seed(0)
    sizes = {name: x for name, x in TINY.items() if name != "head_dim"} | DEEPSEEK
    model = transformers.AutoModelForCausalLM.from_config(transformers.DeepseekV3Config(**sizes))
    weights = model.eval().state_dict()
    for name, weight in weights.items():
        if "norm" in name or "correction_bias" in name:
            weight += torch.randn_like(weight) / 8
    prompts = [[WORDS.index(word) for word in TEXT.split()[:length]] for length in (3, 15)]
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    made = [model.generate(torch.tensor([p]), do_sample=False, **options) for p in prompts]
    np.savez(folder / "weights.npz", **{name: x.numpy() for name, x in weights.items()})
    np.save(folder / "logits.npy", np.stack([torch.cat(each.logits).numpy() for each in made], 1))
    answers = [each.sequences[0, len(p) :].tolist() for each, p in zip(made, prompts, strict=True)]
    (folder / "expected.json").write_text(
        json.dumps({"prompts": prompts, "answers": answers, **sizes})
    )


def sparse(folder):
    """Runs one layer of each on a whole sequence."""
    shared = {name: x for name, x in TINY.items() if name != "head_dim"} | {"num_hidden_layers": 1}
    shared |= {"index_n_heads": 16, "index_head_dim": 128, "index_topk": 5}
    v4 = {"num_key_value_heads": 1, "q_lora_rank": 48, "sliding_window": 6, "o_groups": 2}
    v4 |= {"o_lora_rank": 8, "moe_intermediate_size": 16, "n_routed_experts": 8}
    v4 |= {"layer_types": ["compressed_sparse_attention"], "mlp_layer_types": ["moe"]}
    for kind, sizes in {"deepseek_v32": DEEPSEEK, "deepseek_v4": v4}.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(kind, **shared | sizes)
        model = transformers.AutoModel.from_config(config, attn_implementation="eager").eval()
        with torch.no_grad():
            seen = attention_tensors(model)
        np.savez(folder / f"{kind}.npz", **{name: x.detach().numpy() for name, x in seen.items()})


def attention_tensors(model):
    layer, seen = model.layers[0].self_attn, {}
    source = sys.modules[type(layer).__module__]
    attend = source.eager_attention_forward

    def record(module, q, k, *others, **keywords):
        results = attend(module, q, k, *others, **keywords)
        seen.update(q=q[0].transpose(0, 1), k=k[0].transpose(0, 1), out=results[0][0])
        return results

    def watch(name, module):
        def hook(_, inputs, output):
            seen.update({f"{name}{n}": x[0] for n, x in enumerate(inputs)} | {name: output[0]})

        module.register_forward_hook(hook)

    if hasattr(layer, "sinks"):
        seen["sinks"], scorer = layer.sinks.normal_(), layer.compressor.indexer.scorer
        parts = {"scorer": scorer, "weights": scorer.weights_proj}
    else:
        seen["up"], indexer = layer.kv_b_proj.weight, layer.indexer
        parts = {"kv": layer.kv_a_layernorm, "weights": indexer.weights_proj}
        parts |= {"index_q": indexer.wq_b, "index_k": indexer.k_norm}
    for name, module in parts.items():
        watch(name, module)
    with mock.patch.object(source, "eager_attention_forward", record):
        model(torch.tensor([[WORDS.index(word) for word in TEXT.split()]]), use_cache=False)
    return seen


def capture(folder):
    """Also saves what each attention layer of the untouched model handed to its output matrix."""
    for kind in KINDS:
        name = save_tiny(kind, folder / kind)
        flags = ["--store", str(folder / "store"), "--text", TEXT, "--dtype", "float32"]
        assert cli.main(["capture", name, *flags]) == 0
        model = transformers.AutoModel.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        )
        seen = []
        for path, module in model.named_modules():
            if path.endswith(("o_proj", "attention.output.dense")):
                module.register_forward_pre_hook(lambda _, x, seen=seen: seen.append(x[0].detach()))
        model(torch.tensor([[WORDS.index(word) for word in TEXT.split()]]))
        np.save(folder / f"{kind}.npy", torch.stack(seen).numpy())
    capture_unusual(folder)


def captured(model, store, *flags):
    with contextlib.redirect_stderr(io.StringIO()) as said:
        arguments = ["capture", str(model), f"--store={store}", "--dtype=float32", *flags]
        return cli.main(arguments), said.getvalue()


def capture_twice(folder, sizes):
    """Two checkpoints of one name go into one store, and long texts into others."""
    first, second = (folder / run / "checkpoint-100" for run in ("runA", "runB"))
    for path in (first, second):
        config = transformers.LlamaConfig(**sizes, max_position_embeddings=700)
        transformers.AutoModel.from_config(config).save_pretrained(path)
        transformers.AutoTokenizer.from_pretrained(folder / "llama").save_pretrained(path)
    short = folder / "two_models", "--text=w1 w2"
    earlier = skipped.Skipped("HashRouter", "layers.1.mlp", "no router ran in it", 1)
    skipped.write(Store(short[0]), "checkpoint-100", [earlier])
    return {
        "first": captured(first, *short, "--layers=0"),
        "second": captured(second, *short),
        "first_again": captured(first, short[0], "--text=w1 w2 w3", "--layers=0"),
        "second_by_name": captured(second, *short, "--name=checkpoint-100"),
        "long": captured(first, folder / "long", f"--text={'w1 ' * 600}"),
        "too_long": captured(first, folder / "too_long", f"--text={'w1 ' * 701}"),
    }


def capture_images(folder, sizes):
    """Each vision-language model whole, and with its last token as a decode step."""
    ids, text = torch.tensor([[1, 94, *[95] * 4, 2, 3, 4]]), sizes | {"num_key_value_heads": 2}
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4}
    tower = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    given = {
        "llava": (
            {"text_config": text, "vision_config": sizes | {"image_size": 8, "patch_size": 4}},
            {"pixel_values": torch.randn(1, 3, 8, 8), "position_ids": torch.arange(9)[None]},
        ),
        "qwen2_vl": (
            {"text_config": text | {"rope_parameters": rope}, "vision_config": tower},
            {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
            | {"mm_token_type_ids": (ids == 95).int()},
        ),
    }
    report = {}
    for kind, (settings, tensors) in given.items():
        config = transformers.AutoConfig.for_model(
            kind, **copy.deepcopy(settings), image_token_id=95
        )
        transformers.AutoModel.from_config(config).save_pretrained(model := folder / f"{kind}-vl")
        tensors |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        save_file(tensors, path := folder / f"{kind}.safetensors")
        for steps in (0, 1, 4):
            flags = f"--inputs={path}", f"--decode={steps}", "--name=m"
            report[f"{kind}-{steps}"] = captured(model, folder / f"{kind}-{steps}", *flags)
    return report


def capture_unusual(folder):
    """Writes each capture's exit status and what it printed to FOLDER/unusual.json."""
    text = {"vocab_size": 96, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    text |= {"intermediate_size": 16, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    towers = {"text_config": text, "vision_config": text | {"image_size": 8, "patch_size": 4}}
    switch = {"vocab_size": 96, "d_model": 32, "d_ff": 16, "num_heads": 2, "num_experts": 2}
    switch |= {"num_layers": 1, "num_decoder_layers": 1}
    switch |= {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    kinds = {"clip": towers, "llava": towers, "switch_transformers": switch}
    for kind, given in (
        kinds | {"biogpt": text, "mistral": text | {"num_key_value_heads": 2}}
    ).items():
        config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(given))
        transformers.AutoModel.from_config(config).save_pretrained(folder / kind)
    path = folder / "mistral" / "config.json"
    named = {"attn_implementation": "flex_attention"}
    path.write_text(json.dumps(json.loads(path.read_text()) | named))
    save_file({"input_ids": torch.ones(1, 4, dtype=torch.long)}, folder / "text.safetensors")
    runs = {
        "dual_encoder": ["clip"],
        "vision_tower": ["llava"],
        "expert_encoder": ["switch_transformers", "--decode=1"],
        "tokenizer_needs_a_library": ["biogpt"],
        "names_its_attention": ["mistral"],
        "lacks_an_input": ["clip", f"--inputs={folder / 'text.safetensors'}"],
    }
    report = {}
    for name, (kind, *flags) in runs.items():
        report[name] = captured(folder / kind, folder / name, "--name=m", "--max-tokens=6", *flags)
    report |= capture_twice(folder, text) | capture_images(folder, text)
    (folder / "unusual.json").write_text(json.dumps(report))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
