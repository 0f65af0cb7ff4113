"""A small model in plain PyTorch, and ports of it. Runs in the runner's Python.

Writes stores under the folder that it is given, and there report.json.
"""

import copy
import json
import shutil
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F

import npu_runner

WIDTH, EXPERTS, TOKENS = 32, 16, 192


class Attention(nn.Module):
    is_fused = False

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def project(self, x):
        return self.q(x), self.k(x), self.v(x)

    def forward(self, x):
        q, k, v = (y.unflatten(-1, (2, -1)).transpose(1, 2) for y in self.project(x))
        if self.is_fused:
            out, weights = F.scaled_dot_product_attention(q, k, v, is_causal=True), None
        else:
            later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            weights = (q @ k.mT / 4).masked_fill(later, -torch.inf).softmax(-1)
            out = weights @ v
        return self.o(out.transpose(1, 2).flatten(2)), weights


class JoinedAttention(Attention):
    def project(self, x):
        return self.qkv(x).chunk(3, -1)


def vendor_top_k(scores, k):
    """No recorder sees it choose, and it gives the experts by index."""
    best = torch.from_numpy((-scores.detach().float().numpy()).argsort(-1)[:, :k].copy())
    return best.sort(-1).values


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH) / 8)
        self.choose = lambda scores, k: scores.topk(k).indices

    def forward(self, x):
        scores = F.linear(x, self.weight).sigmoid()
        indices = self.choose(scores, 2)
        return scores.gather(1, indices), indices


class MoE(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.act = Router(), nn.ReLU(inplace=True)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 6)

    def forward(self, x):
        weights, indices = self.router(x[0])
        each = torch.einsum("tkij,tj->tki", self.experts[indices], x[0]).contiguous()
        self.act(each)
        return (weights[..., None] * each).sum(1)[None]


class Layer(nn.Module):
    branch = 1.0

    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attn, self.moe = Attention(), MoE()

    def forward(self, x):
        x = x + self.branch * self.attn(self.norm1(x))[0]
        return x + self.moe(self.norm2(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(500, WIDTH), nn.Linear(WIDTH, 500, bias=False)
        self.layers = nn.ModuleList(Layer() for _ in range(2))
        self.head.weight = self.embed.weight

    def forward(self, tokens, labels=None):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        logits = self.head(x) / 8
        loss = {} if labels is None else {"loss": F.cross_entropy(logits[0].float(), labels[0])}
        return {"logits": logits, **loss}


def model():
    torch.manual_seed(0)
    return Model().eval()


def changed(path, change):
    return lambda port: port.get_submodule(path).register_forward_hook(lambda *x: change(x[2]))


def each(path, **attributes):
    return lambda port: [vars(x.get_submodule(path)).update(attributes) for x in port.layers]


def one_token(x):
    return x.index_copy(1, torch.tensor([77]), x[:, 78:79])


def third_best(scores, k):
    best = vendor_top_k(scores, k)
    best[5] = scores[5].argsort(descending=True)[[0, 8]]
    return best


def join(port):
    for attention in (layer.attn for layer in port.layers):
        parts = [attention._modules.pop(name) for name in "qkv"]
        attention.__class__, attention.qkv = JoinedAttention, nn.Linear(WIDTH, 3 * WIDTH)
        for name in ("weight", "bias"):
            setattr(attention.qkv, name, nn.Parameter(torch.cat([getattr(x, name) for x in parts])))


def swap_k_and_v(port):
    rows = torch.arange(3 * WIDTH).view(3, -1)[[0, 2, 1]].flatten()
    port.layers[1].attn.qkv.weight.data = port.layers[1].attn.qkv.weight[rows]


def raises(_):
    raise RuntimeError("no kernel")


VENDOR, JOINED = each("moe.router", choose=vendor_top_k), {"qkv": ["q", "k", "v"]}
BLOCKS = dict.fromkeys(("q", "k", "v", "o", "router", "act", "norm1", "norm2", "embed", "head"))
# A port's edits, and its map of names
PORTS = {
    "honest": ([], None),
    "fused": ([each("attn", is_fused=True)], None),
    "vendor-router": ([VENDOR], None),
    "joined": ([join], JOINED),
    "blocks": ([VENDOR], BLOCKS),
    "layers": ([], dict.fromkeys(("attn", "moe", "norm1", "norm2"))),
    "nothing": ([VENDOR], dict.fromkeys(("layers", "embed", "head"))),
    "one-token": ([changed("layers.0.attn.v", one_token)], None),
    "scale": ([changed("layers.1.norm2", lambda x: x * 1.02)], None),
    "head": ([changed("head", lambda x: x * 1.05)], None),
    "residual": ([lambda port: vars(port.layers[0]).update(branch=0.5)], None),
    "expert": ([lambda port: vars(port.layers[1].moe.router).update(choose=third_best)], None),
    "joined-swapped": ([join, swap_k_and_v], JOINED),
    "blocks-scale": (
        [VENDOR, changed("layers.1.moe.router", lambda x: (x[0] * 1.1, x[1]))],
        BLOCKS,
    ),
    "cut-off": ([changed("layers.1.attn.o", torch.Tensor.detach)], None),
}


class Spectral(nn.Module):
    """It does not run in 16 bits."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(16, 16)

    def forward(self, x, options):
        return torch.fft.fft(self.mix(x)).real * options["gain"]


class Rotary(nn.Module):
    def __init__(self, offset=0):
        super().__init__()
        self.offset = offset
        self.register_buffer("inv_freq", 1e4 ** -torch.linspace(0.03, 1, 16))

    def forward(self, positions):
        return ((positions + self.offset)[:, None] * self.inv_freq.float()).cos().bfloat16()


class Echo(nn.Module):
    def forward(self, input_ids):
        return input_ids.cumsum(1)


class Picker(nn.Module):
    def forward(self, x):
        return x.gather(-1, x.topk(min(8, x.shape[-1])).indices)


class Faint(nn.Module):
    """Its result depends on two submodules only a little."""

    def __init__(self, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.main, self.slight, self.lost = (nn.Linear(64, 64) for _ in range(3))
        self.gain = gain

    def forward(self, x):
        return self.main(x) + 0.012 * self.gain * self.slight(x) + 1e-4 * self.lost(x)


class Forgetful(nn.Module):
    def __init__(self, decay):
        super().__init__()
        self.embed, self.decay = nn.Embedding(9, 64), decay

    def forward(self, input_ids, use_cache, cache=None):
        cache, rows = cache or {"state": torch.zeros(64)}, []
        for x in self.embed(input_ids[0]):
            cache["state"] = cache["state"].to(x) * self.decay + x
            rows.append(cache["state"].clone())
        return {"out": torch.stack(rows), "cache": cache}


class Vast(nn.Module):
    def forward(self, x):
        return x.expand(2**40, -1, -1)


class Pairs(nn.Module):
    def forward(self, x):
        return x @ x.T


class Mixer(nn.Module):
    def __init__(self, gain=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.project, self.pairs, self.gain = nn.Linear(16, 16), Pairs(), gain
        self.tower, self.spare = nn.Sequential(nn.Conv1d(2, 2, 1)), nn.Sequential(nn.Linear(2, 2))

    def forward(self, x):
        return self.gain * self.pairs(self.project(x)).tanh() @ x


class Float8(nn.Module):
    def __init__(self, linear, gain):
        super().__init__()
        self.scale, self.bias = gain * linear.weight.abs().max().item() / 448, linear.bias
        self.register_buffer("weight", (gain * linear.weight / self.scale).to(torch.float8_e4m3fn))

    def forward(self, x):
        x = x.to(torch.float8_e4m3fn).to(x)
        return F.linear(x, self.weight.to(x) * self.scale, self.bias)


def in_float8(gain):
    port = model().bfloat16()
    port.layers[0].attn.v = Float8(port.layers[0].attn.v, gain)
    port.layers[1].attn.q = Float8(port.layers[1].attn.q, 1)
    changed("layers.1.norm2", lambda x: x * 1.02)(port)
    return port


def said(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            action()
        except (ValueError, RuntimeError) as error:
            return f"{type(error).__name__}: {error}"
    return " ".join(str(x.message) for x in caught)


def main(folder):
    torch.set_num_threads(1)
    golden, tokens = model(), torch.randperm(500)[None, :TOKENS]
    before, state = copy.deepcopy(golden.state_dict()), torch.get_rng_state()
    for store, more in {"forward": {}, "backward": {"labels": tokens.roll(1)}}.items():
        npu_runner.golden(folder / store, golden, tokens=tokens, **more)
    report = {"random": torch.equal(state, torch.get_rng_state())}
    for store in ("forward", "backward"):
        for name, (edits, names) in PORTS.items():
            port = model()
            for edit in edits:
                edit(port)
            said(lambda: npu_runner.replay(folder / store, port.bfloat16(), name, names=names))  # noqa: B023
        npu_runner.replay(folder / store, model().half(), "float16")
        npu_runner.replay(folder / store, golden, "float32")
    with torch.autocast("cpu", torch.bfloat16):
        npu_runner.replay(folder / "forward", golden, "autocast")
    changed("layers.0.norm1", lambda x: x.half().float())(port := model())
    npu_runner.replay(folder / "forward", port, "lost-precision")
    report["untouched"] = all(x.grad is None for x in golden.parameters()) and all(
        x.dtype == before[k].dtype and torch.equal(x, before[k])
        for k, x in golden.state_dict().items()
    )

    npu_runner.golden(folder / "half", golden, tokens=tokens[:, : TOKENS // 2])
    changed("layers.1.moe", raises)(port := model())
    spectral, x = Spectral(), torch.randn(5, 16)
    with mock.patch.object(shutil, "disk_usage", lambda _: mock.Mock(free=100_000)):
        report["disk"] = said(lambda: npu_runner.golden(folder / "full", golden, tokens=tokens))
    actions = {
        "raises": lambda: npu_runner.replay(folder / "half", port),
        "imitated": lambda: npu_runner.golden(folder / "fft", spectral, x=x, options={"gain": 2}),
        "other model": lambda: npu_runner.golden(folder / "fft", golden, tokens=tokens),
        "vast": lambda: npu_runner.golden(folder / "full", Vast(), x=x),
        "cache": lambda: npu_runner.golden(folder / "full", golden, tokens=object()),
        "dropout": lambda: npu_runner.golden(folder / "full", nn.Dropout(), input=x),
        "no golden": lambda: npu_runner.replay(folder, golden),
        "reversed": lambda: npu_runner.replay(folder / "half", golden, names={"mlp": "moe"}),
        "misspelt": lambda: npu_runner.replay(folder / "half", golden, names={"moe": "mo"}),
    }
    report |= {name: said(action) for name, action in actions.items()}
    npu_runner.replay(folder / "fft", spectral)
    npu_runner.golden(folder / "rotary", Rotary(), positions=torch.arange(2000, 2004))
    for name, port in {"kept": Rotary(), "cast": Rotary().bfloat16(), "late": Rotary(1)}.items():
        npu_runner.replay(folder / "rotary", port, name)
    npu_runner.golden(folder / "same", Echo(), input_ids=torch.ones(1, 4, dtype=torch.long))
    npu_runner.replay(folder / "same", Echo())
    npu_runner.golden(folder / "one", Picker(), x=torch.arange(10.0)[None])
    npu_runner.replay(folder / "one", Picker())
    npu_runner.golden(folder / "few", Picker(), x=x[:, :8])
    npu_runner.replay(folder / "few", Picker())
    npu_runner.golden(folder / "faint", Faint(), x=torch.randn(64, 64))
    for name, gain in {"honest": 1.0, "scaled": 1.3}.items():
        npu_runner.replay(folder / "faint", Faint(gain).bfloat16(), name)
    npu_runner.golden(folder / "deep", nn.Sequential(Faint()), input=torch.randn(64, 64))
    said(
        lambda: npu_runner.replay(
            folder / "deep", nn.Sequential(Faint()).bfloat16(), names={"0": None}
        )
    )
    for name, decay in {"forgets": 1e-4, "remembers": 0.5}.items():
        trusted, ids = Forgetful(decay), torch.arange(6)[None]
        npu_runner.golden(folder / name, trusted, input_ids=ids, decode=2)
        npu_runner.replay(folder / name, trusted.bfloat16())
    npu_runner.golden(folder / "pairs", Mixer(), x=torch.randn(300, 16))
    for name, gain in {"honest": 1.0, "scaled": 1.05}.items():
        npu_runner.replay(folder / "pairs", Mixer(gain).bfloat16(), name)
    for name, gain in {"float8": 1.0, "float8-scale": 1.5}.items():
        npu_runner.replay(folder / "forward", in_float8(gain), name)
    with warnings.catch_warnings(action="ignore"), npu_runner.record(folder / "swapped"):
        torch.utils.swap_tensors(x @ x.T, torch.zeros(1))
    (folder / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
