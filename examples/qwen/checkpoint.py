"""Reading a Hugging Face checkpoint of Qwen3.5-MoE, and laying its weights out for the kernels."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from safetensors import SafetensorError, safe_open

type Weights = dict[str, Any]  # a pytree of arrays
type Shapes = dict[str, tuple[int, ...]]

MODEL_TYPES = ("qwen3_5_moe", "qwen3_5_moe_text")
# Projections of one input are stored as one matrix, and run as one matmul.
FUSED = {
    "linear_attn": [f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a")],
    "self_attn": [f"self_attn.{name}_proj" for name in "qkv"],
    "mlp": [f"mlp.shared_expert{name}" for name in (".gate_proj", ".up_proj")]
    + ["mlp.gate", "mlp.shared_expert_gate"],
}
_ROW_ALIGNMENT = 64  # of a fused matrix: cuBLAS is slow on odd widths


@dataclasses.dataclass(frozen=True)
class Config:
    """Named as in config.json. The defaults are Qwen3.5-35B-A3B's."""

    layer_types: tuple[str, ...] = (*3 * ["linear_attention"], "full_attention") * 10
    vocab_size: int = 248320
    hidden_size: int = 2048
    num_attention_heads: int = 16
    num_key_value_heads: int = 2
    head_dim: int = 256
    linear_num_key_heads: int = 16
    linear_num_value_heads: int = 32
    linear_key_head_dim: int = 128
    linear_value_head_dim: int = 128
    linear_conv_kernel_dim: int = 4
    num_experts: int = 256
    num_experts_per_tok: int = 8
    moe_intermediate_size: int = 512
    shared_expert_intermediate_size: int = 512
    rms_norm_eps: float = 1e-6
    rope_theta: float = 1e4
    partial_rotary_factor: float = 0.25
    tie_word_embeddings: bool = False
    end_tokens: tuple[int, ...] = ()

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        """Of a linear attention layer."""
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return keys, keys, self.linear_num_value_heads * self.linear_value_head_dim


def load(folder: Path, dtype: DTypeLike) -> tuple[Config, Weights]:
    """A vision tower and a multi-token predictor are left unread."""
    config = read_config(folder)
    return config, arrange(config, reader(folder, config, dtype))


def read_config(folder: Path) -> Config:
    whole = json.loads((folder / "config.json").read_bytes())
    text = whole | whole.get("text_config", {})
    text |= text.get("rope_parameters") or text.get("rope_scaling") or {}
    depth, interval = text.get("num_hidden_layers", 40), text.get("full_attention_interval", 4)
    kinds = "full_attention", "linear_attention"
    layers = text.get("layer_types") or [kinds[(i + 1) % interval > 0] for i in range(depth)]
    for name, given, implemented in (
        ("model_type", whole.get("model_type"), MODEL_TYPES),
        ("hidden_act", text.get("hidden_act", "silu"), ["silu"]),
        ("rope_type", text.get("rope_type", text.get("type", "default")), ["default"]),
        ("attention_bias", text.get("attention_bias", False), [False]),
        ("quantization_config", text.get("quantization_config") and "given", [None]),
        ("num_hidden_layers", depth, [len(layers)]),
        *(("layer_types", kind, kinds) for kind in layers),
    ):
        if given not in implemented:
            wanted = " or ".join(map(repr, implemented))
            raise ValueError(f"the model has {name}={given!r}; this example needs {wanted}")
    ends = np.ravel(text.get("eos_token_id") if text.get("eos_token_id") is not None else [])
    text |= {"layer_types": tuple(layers), "end_tokens": tuple(ends.tolist())}
    return Config(**{x.name: text[x.name] for x in dataclasses.fields(Config) if x.name in text})


def layer_shapes(config: Config, kind: str) -> Shapes:
    """A layer's parameters as transformers holds them."""
    width, experts, inner = config.hidden_size, config.num_experts, config.moe_intermediate_size
    shared, dim = config.shared_expert_intermediate_size, config.head_dim
    qkv, values = sum(config.qkv_widths), config.qkv_widths[2]
    heads, queries = config.linear_num_value_heads, config.num_attention_heads * dim
    linear: Shapes = {
        "linear_attn.in_proj_qkv.weight": (qkv, width),
        "linear_attn.in_proj_z.weight": (values, width),
        "linear_attn.in_proj_b.weight": (heads, width),
        "linear_attn.in_proj_a.weight": (heads, width),
        "linear_attn.conv1d.weight": (qkv, 1, config.linear_conv_kernel_dim),
        "linear_attn.A_log": (heads,),
        "linear_attn.dt_bias": (heads,),
        "linear_attn.norm.weight": (config.linear_value_head_dim,),
        "linear_attn.out_proj.weight": (width, values),
    }
    full: Shapes = {
        "self_attn.q_proj.weight": (2 * queries, width),  # each head's query, then its gate
        "self_attn.k_proj.weight": (config.num_key_value_heads * dim, width),
        "self_attn.v_proj.weight": (config.num_key_value_heads * dim, width),
        "self_attn.q_norm.weight": (dim,),
        "self_attn.k_norm.weight": (dim,),
        "self_attn.o_proj.weight": (width, queries),
    }
    return (linear if kind == "linear_attention" else full) | {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "mlp.gate.weight": (experts, width),
        "mlp.experts.gate_up_proj": (experts, 2 * inner, width),
        "mlp.experts.down_proj": (experts, width, inner),
        "mlp.shared_expert.gate_proj.weight": (shared, width),
        "mlp.shared_expert.up_proj.weight": (shared, width),
        "mlp.shared_expert.down_proj.weight": (width, shared),
        "mlp.shared_expert_gate.weight": (1, width),
    }


def shapes(config: Config) -> Shapes:
    """Every parameter."""
    table = config.vocab_size, config.hidden_size
    found: Shapes = {"model.embed_tokens.weight": table, "model.norm.weight": table[1:]}
    for number, kind in enumerate(config.layer_types):
        found |= {f"model.layers.{number}.{k}": x for k, x in layer_shapes(config, kind).items()}
    return found if config.tie_word_embeddings else found | {"lm_head.weight": table}


def reader(folder: Path, config: Config, dtype: DTypeLike) -> Callable[[str], Any]:
    """Reads one parameter at a time, so the host never holds the model."""
    stored: dict[str, tuple[Any, str]] = {}
    wanted = shapes(config)
    for path in sorted(folder.glob("*.safetensors")):
        try:
            file = safe_open(path, "numpy")
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged; download it again: {error}") from None
        stored |= {key.replace("language_model.", ""): (file, key) for key in file.keys()}  # noqa: SIM118

    def tensor(name: str) -> np.ndarray:
        if name not in stored:
            raise ValueError(f"no .safetensors file in {folder} has {name}; is one missing?")
        file, key = stored[name]
        return file.get_tensor(key)

    def read(name: str) -> Any:
        module, _, last = name.rpartition(".")
        if module.endswith(".experts") and name not in stored:  # saved expert by expert
            parts = ["down_proj"] if last == "down_proj" else ["gate_proj", "up_proj"]
            each = ([f"{module}.{e}.{x}.weight" for x in parts] for e in range(config.num_experts))
            x = np.stack([np.concatenate([tensor(name) for name in names]) for names in each])
        else:
            x = tensor(name)
        if x.shape != wanted[name]:
            raise ValueError(f"{name} has shape {x.shape}, but config.json implies {wanted[name]}")
        return jnp.asarray(x, dtype_of(name, dtype))

    return read


def dtype_of(name: str, dtype: DTypeLike) -> DTypeLike:
    """The decay's parameters stay in float32, since its error compounds over the tokens."""
    return jnp.float32 if name.endswith(("A_log", "dt_bias")) else dtype


def arrange(config: Config, read: Callable[[str], Any]) -> Weights:
    """The model's weights, from a function that gives each parameter by its name."""
    return {
        "embedding": read("model.embed_tokens.weight"),
        "head": None if config.tie_word_embeddings else read("lm_head.weight"),
        "norm": read("model.norm.weight"),
        "layers": [
            arrange_layer({x: read(f"model.layers.{i}.{x}") for x in layer_shapes(config, kind)})
            for i, kind in enumerate(config.layer_types)
        ],
    }


def arrange_layer(parameters: Weights) -> Weights:
    w = {name.removesuffix(".weight"): x for name, x in parameters.items()}
    for module, parts in FUSED.items():
        if parts[0] in w:
            fused = jnp.concatenate([w.pop(part) for part in parts])
            w[module] = jnp.pad(fused, [(0, -len(fused) % _ROW_ALIGNMENT), (0, 0)])
    for name in ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"):
        w[name] = w[name].mT
    if (name := "linear_attn.conv1d") in w:
        w[name] = w[name][:, 0].T
    return w
