"""Feeds a model with transformers' arguments a prefill, and then tokens through its cache."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from torch.nn import Module

from npu_runner.capture.calls import Values

CACHES = ("cache", "past_key_values", "cache_params", "state")  # by release and by family


class _Encoded(tuple):
    """An encoder's result. Some models, such as Switch Transformers, read it only by name."""

    last_hidden_state = property(operator.itemgetter(0))
    hidden_states = attentions = router_logits = None


def run(
    model: Module,
    steps: Sequence[Values],
    forward: Callable[[int, Module, Values], Any],
    carried: Values | None = None,
) -> Any:
    """Calls `forward(step, model, arguments)` for each step, and returns the last result."""
    carried = dict(carried or {})
    with mock.patch.dict(os.environ):
        for step, arguments in enumerate(steps):
            arguments = _with_positions(model, arguments) if step else arguments
            output = forward(step, model, arguments | carried)
            if step + 1 < len(steps):
                carried |= _cache(output)
                if _has_encoder(model) and "encoder_outputs" not in carried:  # it runs once
                    carried["encoder_outputs"] = _Encoded([output["encoder_last_hidden_state"]])
                # Otherwise a masked decode step passes each KV head's queries as one head's rows.
                os.environ["TRANSFORMERS_SDPA_FORCE_GQA"] = "1"
    return output


def _has_encoder(model: Module) -> bool:
    return getattr(getattr(model, "config", None), "is_encoder_decoder", False)


def cut(model: Module, given: Values, decode: int) -> Iterator[Values]:
    """The arguments of the prefill, and of each decode step."""
    if not decode:
        yield given
        return
    name = "decoder_input_ids" if _has_encoder(model) else "input_ids"
    count = given[name].shape[1] if name in given else 0
    if not count:
        raise ValueError("this model reads no tokens, so it has no decode step; leave out --decode")
    if count <= decode:
        raise ValueError(f"--decode is {decode}; it must be less than the input's {count} tokens")
    side = name.removesuffix("input_ids")
    for key in ("image_token_id", "video_token_id", "audio_token_id"):
        token = getattr(getattr(model, "config", None), key, None)
        if token is not None and (given[name][:, -decode:] == token).any():
            raise ValueError(
                f"--decode is {decode}, but the last tokens stand for {key.partition('_')[0]} "
                "features, which only the prefill gets; end the input with that many of text"
            )
    start = 0
    for stop in range(count - decode, count + 1):
        step: Values = {}
        for key, x in given.items():
            if not key.startswith(side) or not hasattr(x, "shape"):  # the encoder's, or a constant
                step[key] = x
            elif key == f"{side}attention_mask":
                step[key] = x[..., start:stop, :stop] if x.ndim == 4 else x[:, :stop]
            elif key == "cross_attention_mask":
                step[key] = x[:, start:stop]
            elif key.endswith(("_ids", "cache_position")) and x.shape[-1:] == (count,):
                step[key] = x[..., start:stop]
            elif not start:  # images and audio, which are in the cache after the prefill
                step[key] = x
        is_implied = _has_encoder(model) and getattr(model.config, "use_cache", False)
        yield step if is_implied else step | {"use_cache": True}  # some encoders refuse it
        start = stop


def _with_positions(model: Module, step: Values) -> Values:
    """With Qwen-VL's 3D rotary positions, a mask would place all its tokens, not the last."""
    deltas, mask = getattr(model, "rope_deltas", None), step.get("attention_mask")
    if deltas is None or mask is None or "position_ids" in step:
        return step
    return step | {"position_ids": (mask.sum(-1, keepdim=True) - 1 + deltas).expand(3, -1, -1)}


def _cache(output: object) -> Values:
    """What the next decode step takes over."""
    output = output if isinstance(output, dict) else {}
    name = next((name for name in CACHES if name in output), None)
    if name is None:
        raise ValueError("this model keeps no cache, so it has no decode step; leave out --decode")
    return {name: output[name]}
