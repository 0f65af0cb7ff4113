"""Calls of Ascend's delta rules. A case keeps only the states in use, as (Dk, Dv)."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_runner.capture.calls import Call, Recorded, Values, schema_of
from npu_runner.ops.delta_rule.recording.functions import recorded
from npu_runner.worker import require


def chunked(call: Call) -> Recorded:
    given, (out, last) = call.named(), call.result
    lengths = _lengths(given)
    tokens = torch.arange(int(lengths.sum()))
    return _recorded(given, tokens, lengths, given.get("initial_state"), out, last)


def recurrent(call: Call) -> Recorded:
    given = call.named()
    lengths, offset = _lengths(given), torch.zeros(1, dtype=torch.int64)
    if schema_of(call.function).name.startswith("_C_ascend::"):  # its first length is an offset
        offset, lengths = lengths[:1], lengths[1:]
    require("ssm_state_indices" in given, "it has no ssm_state_indices")
    slots, starts = given["ssm_state_indices"].cpu().long(), offset + lengths.cumsum(0) - lengths
    accepted = given.get("num_accepted_tokens", torch.ones_like(lengths)).cpu()
    starts, lengths, accepted = (x[lengths > 0] for x in (starts, lengths, accepted))
    # A sequence starts from its last accepted draft's state, and each token's is stored.
    first, last = slots[starts + accepted - 1], slots[starts + lengths - 1]
    require(min(first.min(), last.min()) >= 0, "a sequence has a negative slot")
    out, pool = (call.result, call.written[0]) if call.written else call.result
    tokens = torch.arange(int(starts[0]), int(starts[-1] + lengths[-1]))
    return _recorded(given, tokens, lengths, given["state"][first], out, pool[last])


def _lengths(given: Values) -> Tensor:
    require("actual_seq_lengths" in given, "it has no actual_seq_lengths")
    return given["actual_seq_lengths"].cpu().long()


def _recorded(
    given: Values, tokens: Tensor, lengths: Tensor, first: Tensor | None, out: Tensor, last: Tensor
) -> Recorded:
    names = {"q": "query", "k": "key", "v": "value", "g": "g", "gk": "gk", "beta": "beta"}
    case: Values = {ours: given[name][tokens] for ours, name in names.items() if name in given}
    case["initial_state"] = None if first is None else first.mT
    case |= {
        "scale": given.get("scale", 1.0),
        "cu_seqlens_q": torch.cat([lengths[:1] * 0, lengths.cumsum(0)]),
    }
    return recorded(case, out[tokens], last.mT)
