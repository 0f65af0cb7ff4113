"""CPU kernels behind the schemas of torch_npu's delta rules, with their documented limits."""

import torch
from scores import LAUNCHES, check, register, unwritten


def _check(a, heads, dim):
    tokens = (a.query, a.key, a.value, a.beta)
    check(all(x.dtype == torch.bfloat16 and x.is_contiguous() for x in tokens), "bfloat16")
    check(a.value.shape[1] <= heads and max(a.key.shape[2], a.value.shape[2]) <= dim, "sizes")
    check(a.g is None or (a.g.dtype, a.g.shape) == (torch.float32, a.beta.shape), "g")
    check(a.actual_seq_lengths.dtype == torch.int32, "the lengths' dtype")


def _token(a, t, state, out):
    """The state is (Nv, Dv, Dk)."""
    q, k = (x[t].float().repeat_interleave(len(state) // x.shape[1], 0) for x in (a.query, a.key))
    state = state * (1 if a.g is None else a.g[t].exp()[:, None, None])
    state = state * (1 if getattr(a, "gk", None) is None else a.gk[t].exp()[:, None])
    update = a.beta[t, :, None] * (a.value[t] - torch.einsum("nvk,nk->nv", state, k))
    state = state + torch.einsum("nv,nk->nvk", update, k)
    out[t] = torch.einsum("nvk,nk->nv", state, q) * (a.scale or 1)
    return state


def recurrent(a, has_offset=False):
    LAUNCHES.append("RecurrentGatedDeltaRule")
    _check(a, 256, 512)
    lengths, slots = a.actual_seq_lengths.tolist(), a.ssm_state_indices
    start, out = lengths.pop(0) if has_offset else 0, unwritten(a.value.shape, a.value.dtype)
    if not has_offset:
        check(a.state.dtype == torch.bfloat16 and sum(lengths) == len(out), "state and lengths")
        check(min(lengths) >= 1 and max(lengths) <= 8, "1 to 8 tokens a sequence")
    for b, length in enumerate(lengths):
        accepted = 1 if a.num_accepted_tokens is None else a.num_accepted_tokens[b]
        state = a.state[slots[start + accepted - 1]].float() if length else None
        for t in range(start, start := start + length):
            a.state[slots[t]] = state = _token(a, t, state, out)
    return out


def chunked(a):
    LAUNCHES.append("ChunkGatedDeltaRule")
    _check(a, 64, 128)
    lengths, out = a.actual_seq_lengths.tolist(), unwritten(a.value.shape, a.value.dtype)
    shape = len(lengths), *a.value.shape[1:], a.key.shape[2]
    check(sum(lengths) == len(out) and a.initial_state.shape == shape, "lengths and states")
    states = list(a.initial_state.float())
    for t, b in enumerate(torch.repeat_interleave(a.actual_seq_lengths)):
        states[b] = _token(a, t, states[b], out)
    return out, torch.stack(states).to(a.initial_state.dtype)


LIBRARY = torch.library.Library("npu", "IMPL")
register(LIBRARY, torch.ops.npu.npu_recurrent_gated_delta_rule, recurrent)
register(LIBRARY, torch.ops.npu.npu_chunk_gated_delta_rule, chunked)
