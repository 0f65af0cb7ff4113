"""What a captured model is fed: a text's tokens, the user's tensors, or seeded noise."""

from __future__ import annotations

import hashlib
import pkgutil
import sys

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from npu_runner.core import tensors
from npu_runner.pytorch.convert import Tensors, to_torch
from npu_runner.store import Json

_DEFAULT_TOKENS = 512  # at most, where the user gave no text
_SAMPLES = 16_000  # of audio: a second, at the usual rate


def from_file(path: str, max_tokens: int | None) -> tuple[Tensors, dict[str, Json]]:
    """The keyword arguments of the model's `forward`, and what a case's source says of them."""
    try:
        with open(path, "rb") as file:
            arrays, digest = tensors.read(file)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read --inputs {path}: {error}") from error
    count = max((x.shape[-1] for n, x in arrays.items() if n.endswith("input_ids")), default=0)
    if max_tokens and count > max_tokens:
        raise ValueError(f"--inputs holds {count} tokens, and is never cut; leave out --max-tokens")
    return {name: to_torch(array) for name, array in arrays.items()}, {"inputs_sha256": digest}


def made_for(
    model: PreTrainedModel, text: str | None, max_tokens: int | None
) -> tuple[Tensors, dict[str, Json]]:
    """As `from_file`. Without `text`, the built-in passage."""
    main, generator = model.main_input_name, torch.Generator().manual_seed(0)
    inputs: Tensors = {}
    source: dict[str, Json] = {}
    # A dual encoder, such as CLIP, needs an image beside its text.
    is_dual = all(hasattr(model, f"get_{kind}_features") for kind in ("text", "image"))
    if (other := "pixel_values" if is_dual and main == "input_ids" else main) != "input_ids":
        inputs[other] = torch.randn(_shape(model, other), generator=generator)
        source["noise"] = [other]
    names = [main] * (main == "input_ids") + ["decoder_input_ids"] * model.config.is_encoder_decoder
    if names:
        tokens, about = _tokens(model, text, max_tokens)
        inputs |= dict.fromkeys(names, tokens)
        source |= about or {"noise": list(inputs)}
        source["tokens"] = tokens.shape[1]
    elif text is not None:
        raise ValueError(f"this model reads {main}, not a text; give its tensors with --inputs")
    if "noise" in source:
        made_up = " and ".join(source["noise"])
        print(f"Feeding seeded noise as {made_up}; --inputs gives real values.", file=sys.stderr)
    return inputs, source


def _shape(model: PreTrainedModel, main: str) -> tuple[int, ...]:
    config = model.config
    if main == "pixel_values":
        config = getattr(config, "vision_config", config)
        size = getattr(config, "image_size", 224)
        sizes = (size, size) if isinstance(size, int) else size
        return 1, getattr(config, "num_channels", 3), *sizes
    if main == "input_features" and hasattr(config, "num_mel_bins"):
        return 1, config.num_mel_bins, 2 * config.max_source_positions
    if main == "input_values":
        return 1, _SAMPLES
    raise ValueError(f"this model reads {main}; give its tensors with --inputs FILE.safetensors")


def _tokens(
    model: PreTrainedModel, text: str | None, max_tokens: int | None
) -> tuple[Tensor, dict[str, Json]]:
    """With no tokenizer and no text, seeded tokens, of which the source says nothing."""
    config = model.config.get_text_config()
    limits = ("max_position_embeddings", "max_target_positions", "max_seq_len")
    limit = min((n for x in limits if (n := getattr(config, x, None) or 0) > 0), default=None)
    default_length = min(max_tokens or _DEFAULT_TOKENS, limit or sys.maxsize)
    name = model.name_or_path
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # For a checkpoint that has none, transformers makes one of little but special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise ValueError("it has no vocabulary")
    except (OSError, ValueError, TypeError, ImportError) as error:
        if text is not None:
            reason = f"no tokenizer of {name} loads: {error}"
            raise ValueError(f"give --inputs, since {reason}") from error
        generator = torch.Generator().manual_seed(0)
        return torch.randint(config.vocab_size, (1, default_length), generator=generator), {}
    if limit:  # some models keep a few positions for themselves
        limit = min(limit, tokenizer.model_max_length)
    if text is None:
        text = (pkgutil.get_data("npu_runner.capture", "passage.txt") or b"").decode()
        max_tokens = min(default_length, limit or sys.maxsize)
    cut = {"truncation": True, "max_length": max_tokens} if max_tokens else {"truncation": False}
    tokens = tokenizer(text, return_tensors="pt", **cut)["input_ids"]
    if limit and tokens.shape[1] > limit:
        raise ValueError(
            f"the text has {tokens.shape[1]} tokens and {name} takes {limit}; shorten it, or cut "
            f"it with --max-tokens {limit}"
        )
    if not tokens.numel():
        raise ValueError(f"the tokenizer of {name} makes no token of this text")
    if tokens.max() >= config.vocab_size:
        raise ValueError(f"the tokenizer of {name} has tokens past its {config.vocab_size} words")
    return tokens, {"text_sha256": hashlib.sha256(text.encode()).hexdigest()}
