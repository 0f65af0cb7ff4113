"""Stand-ins with the signatures of FLA 0.6's functions, which need Triton, under `record`."""

import sys
import types
from pathlib import Path

import torch
from torch.nn.functional import softplus

import npu_runner


def chunk_kda(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False,
    use_qk_l2norm_in_kernel=False, use_gate_in_kernel=False, use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False, lower_bound=None, state_v_first=False, cu_seqlens=None, **kwargs,
):  # fmt: skip
    if use_gate_in_kernel:
        rate, g = kwargs["A_log"].exp()[:, None], g + kwargs["dt_bias"].view(g.shape[2:])
        g = lower_bound * (rate * g).sigmoid() if lower_bound else -rate * softplus(g)
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (1 + allow_neg_eigval)
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    states, out = list(initial_state.mT if state_v_first else initial_state), torch.empty_like(v)
    for t, b in enumerate(torch.repeat_interleave(cu_seqlens.diff())):
        state, key = states[b] * g[0, t, :, :, None].exp(), k[0, t, :, :, None]
        error = v[0, t, :, None] - key.mT @ state
        states[b] = state + beta[0, t, :, None, None] * key * error
        out[0, t] = (q[0, t, :, None] @ states[b])[:, 0] * (scale or q.shape[-1] ** -0.5)
    last = torch.stack(states)
    return out, (last.mT if state_v_first else last) if output_final_state else None


class Layer(torch.nn.Module):
    def forward(self, **options):
        torch.manual_seed(0)
        q, k, v, g = torch.randn(4, 1, 9, 2, 8)
        given = {"A_log": torch.randn(2), "dt_bias": torch.randn(16), "use_gate_in_kernel": True}
        given |= {"use_qk_l2norm_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
        given |= {"initial_state": torch.randn(2, 2, 8, 8), "cu_seqlens": torch.tensor([0, 4, 9])}
        return chunk_kda(q, k, v, g, torch.randn(1, 9, 2), **given, **options)[0]


def main(folder):
    chunk_kda.__module__, original = "fla.ops.kda.chunk", chunk_kda
    with npu_runner.record(folder) as recorder:
        out = Layer()(output_final_state=True, state_v_first=True)
        Layer()(lower_bound=-5.0, allow_neg_eigval=True, scale=0.5)
        Layer()(cp_context=types.SimpleNamespace())
    assert chunk_kda is original and torch.equal(out, Layer()(state_v_first=True))
    assert recorder.skipped == [("chunk_kda", "its sequences are split between devices")]


if __name__ == "__main__":
    main(Path(sys.argv[1]))
