"""Smaller versions of a router call, given as its tensors and parameters in one mapping."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lab.ops.op import Arguments, portions
from npu_runner.ops.router import ROUTER


def _without(call: Arguments, *names: str) -> dict[str, Any]:
    return {name: value for name, value in call.items() if name not in names}


def fewer_tokens(call: Arguments) -> Iterator[Arguments]:
    for kept in portions(len(call["logits"])):
        yield {**call} | {
            name: call[name][kept] for name in ("logits", "dout", "dshared") if name in call
        }


def fewer_options(call: Arguments) -> Iterator[Arguments]:
    if "dout" in call:
        yield _without(call, "dout", "dshared")
    if call.get("n_groups", 1) > 1:
        yield _without(call, "n_groups", "top_groups")
    if shared := call.get("n_shared"):
        yield _without(call, "n_shared", "dshared") | {"logits": call["logits"][:, :-shared]}
    for name in ROUTER.in_use({name: call.get(name) for name in ROUTER.names("option")}):
        if name not in ("n_shared", "n_groups", "top_groups"):
            yield _without(call, name)


def smaller_k(call: Arguments) -> Iterator[Arguments]:
    for k in sorted({len(kept) for kept in portions(call["k"])}):
        yield {**call} | {"k": k} | ({"dout": call["dout"][:, :k]} if "dout" in call else {})


def fewer_experts(call: Arguments) -> Iterator[Arguments]:
    """The same places go from every group."""
    width = call["logits"].shape[1]
    experts = width - call.get("n_shared", 0)
    groups = np.arange(experts).reshape(call.get("n_groups", 1), -1)
    size = groups.shape[1]
    choices: list[range | np.ndarray] = list(portions(size))
    if 2 < size <= 64:
        choices += [np.delete(np.arange(size), left_out) for left_out in range(1, size - 1)]
    for kept in choices:
        routed = groups[:, kept].ravel()
        smaller = {"logits": call["logits"][:, [*routed, *range(experts, width)]]}
        if call.get("bias") is not None:
            smaller["bias"] = call["bias"][routed]
        yield {**call, **smaller}


CUTS = (fewer_tokens, fewer_options, smaller_k, fewer_experts)
