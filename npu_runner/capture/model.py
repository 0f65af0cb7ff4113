"""Stores the q, k and v that each attention layer of a Hugging Face model sees on a text."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import Module
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from npu_runner.core.options import Arguments
from npu_runner.pytorch.convert import to_numpy
from npu_runner.store import Case, Json, Store

_IMPLEMENTATION = "oplab_capture"


def capture(
    model_name: str,
    store: Store,
    text: str,
    *,
    prefix: str,
    layers: Collection[int] | None,
    max_tokens: int,
    dtype: str,
) -> list[Case]:
    """Run the model once, and store the chosen layers (None for all) as cases PREFIX-layerNN."""
    cases: list[Case] = []
    layer = -1

    def attend(
        module: Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **keywords: object
    ) -> tuple[Tensor, Tensor | None]:
        nonlocal layer
        layer += 1
        if layers is None or layer in layers:
            params, inputs = _describe(module, q, k, v, mask, keywords)
            name = f"{prefix}-layer{layer:02d}"
            made = {**source, "layer": layer}
            cases.append(store.write_case(name, "attention", params, inputs, made))
        return _as_the_model_does(module, q, k, v, mask, keywords)

    transformers.AttentionInterface.register(_IMPLEMENTATION, attend)
    transformers.AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
    tokenizer, model = _load(model_name, dtype)
    config = model.config.get_text_config()
    depth = getattr(config, "num_hidden_layers", None)
    if layers and depth and max(layers) >= depth:
        raise ValueError(f"{model_name} has no layer {max(layers)}; it has 0 to {depth - 1}")
    limit = min(max_tokens, getattr(config, "max_position_embeddings", max_tokens))
    limit = min(limit, tokenizer.model_max_length)
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=limit)["input_ids"]
    if not tokens.numel():
        raise ValueError(f"the tokenizer of {model_name} makes no token of this text")
    source = {
        "kind": "capture",
        "model": model_name,
        "tokens": tokens.shape[1],
        "text_sha256": hashlib.sha256(text.encode()).hexdigest(),
        "versions": {"torch": str(torch.__version__), "transformers": transformers.__version__},
    }
    with torch.inference_mode():
        model(input_ids=tokens.to(model.device))
    if not cases:
        raise ValueError(_advice(model_name, "does not call transformers' attention interface"))
    return cases


def _advice(model_name: str, problem: str) -> str:
    return f"{model_name} {problem}; run it yourself inside `with npu_runner.record(store):`"


def _load(model_name: str, dtype: str) -> tuple[transformers.PreTrainedTokenizerBase, Module]:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if Path(model_name).is_dir() and not (Path(model_name) / "config.json").is_file():
        raise ValueError(f"the folder {model_name} has no config.json; name a saved checkpoint")
    try:
        config = transformers.AutoConfig.from_pretrained(model_name, trust_remote_code=False)
        if config.is_encoder_decoder:
            raise NotImplementedError(_advice(model_name, "is an encoder-decoder model"))
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, trust_remote_code=False)
        model = transformers.AutoModel.from_pretrained(
            model_name,
            dtype=getattr(torch, dtype),
            attn_implementation=_IMPLEMENTATION,
            trust_remote_code=False,
        )
    except KeyError as error:
        if _IMPLEMENTATION not in str(error):
            raise
        raise ValueError(_advice(model_name, "has attention code of its own")) from error
    except (OSError, ValueError) as error:
        raise ValueError(
            f"cannot load {model_name}; name a Hugging Face model or a checkpoint's folder: {error}"
        ) from error
    return tokenizer, model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def _is_causal(module: Module, keywords: Arguments) -> bool:
    given = keywords.get("is_causal")
    return bool(getattr(module, "is_causal", True) if given is None else given)


def _describe(
    module: Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, keywords: Arguments
) -> tuple[dict[str, Json], dict[str, np.ndarray]]:
    """One call of the attention interface as the library's parameters and tensors."""
    biased = mask is not None and mask.dtype != torch.bool
    if biased or keywords.get("position_bias") is not None:
        raise ValueError(
            "this model adds a bias to its scores, which flash_attention does not take"
        )
    params: dict[str, Json] = {"layout": "BSND"}
    inputs = {name: to_numpy(x.transpose(1, 2)) for name, x in zip("qkv", (q, k, v))}
    for ours, theirs in (("scale", "scaling"), ("softcap", "softcap")):
        if keywords.get(theirs) is not None:
            params[ours] = float(keywords[theirs])
    if keywords.get("s_aux") is not None:
        inputs["sinks"] = to_numpy(keywords["s_aux"].float())
    if mask is None:
        params["causal"] = _is_causal(module, keywords)
    elif (band := _as_band(to_numpy(mask))) is not None:
        params |= band
    else:
        inputs["mask"] = to_numpy(mask)
    return params, inputs


def _as_band(mask: np.ndarray) -> dict[str, Json] | None:
    """The `causal` and `window` that say the same as a dense mask, if any do."""
    rows, keys = mask.shape[-2:]
    ahead = np.arange(keys, dtype=np.int32) - np.arange(keys - rows, keys, dtype=np.int32)[:, None]
    seen = ahead[mask[0, 0]]
    left, right = -int(seen.min(initial=0)), int(seen.max(initial=0))
    if (mask != ((ahead >= -left) & (ahead <= right))).any():
        return None
    window = [left if left < keys - 1 else None, right if 0 < right < rows - 1 else None]
    return {"causal": right == 0} | ({} if window == [None, None] else {"window": window})


def _as_the_model_does(
    module: Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, keywords: Arguments
) -> tuple[Tensor, Tensor | None]:
    if keywords.get("softcap") is None and keywords.get("s_aux") is None:
        return sdpa_attention_forward(module, q, k, v, mask, **keywords)
    # Only a model's own eager function has these, and it takes an additive mask.
    if mask is None:
        mask = q.new_ones((1, 1, q.shape[2], k.shape[2]), dtype=torch.bool)
        mask = mask.tril() if _is_causal(module, keywords) else mask
    bias = q.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(q.dtype).min)
    eager = sys.modules[type(module).__module__].eager_attention_forward
    return eager(module, q, k, v, bias, **keywords)
