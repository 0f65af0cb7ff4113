"""The delta rule as its recurrence, in float32."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_runner.ops.delta_rule import DELTA_RULE, spans, tokens_first

OP_CALLED = "a loop over the tokens in plain PyTorch"


def normalized(x: Tensor) -> Tensor:
    return x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6)


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    normalize_qk: bool = False,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    state_indices: Tensor | None = None,
    layout: str = "BSND",
    cu_seqlens_q: Tensor | None = None,
    seqused_q: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    sizes, sequences = DELTA_RULE.sizes(given := dict(locals())), spans(given)
    shape, scale = DELTA_RULE.shape("state", sizes), sizes["Dk"] ** -0.5 if scale is None else scale
    first = v.new_zeros(shape, dtype=torch.float32) if initial_state is None else initial_state
    out, last = torch.zeros_like(v), first.clone()
    for span in (span for span in sequences if span.length):
        own = [tokens_first(x, layout)[span.tokens].float() for x in (q, k, v, g, beta)]
        own[:2] = (
            (normalized(x) if normalize_qk else x).repeat_interleave(sizes["Nv"] // sizes["Nk"], 1)
            for x in own[:2]
        )
        state, rows = first[span.slot], []
        for query, key, value, decay, rate in zip(*own):
            state = state * decay.exp().view(len(state), -1, 1)
            error = value - (key[..., None] * state).sum(1)
            state = state + (rate[:, None] * key)[..., None] * error[:, None]
            rows.append((scale * query[..., None] * state).sum(1))
        tokens_first(out, layout)[span.tokens], last[span.slot] = torch.stack(rows), state
    return out, last if return_state or state_indices is not None else None
