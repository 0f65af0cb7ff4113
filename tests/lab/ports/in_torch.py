"""A small model, its golden runs in FOLDER, and ports of it. Runs in the runner's Python."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

WIDTH, HEADS, LAYERS, WORDS = 32, 2, 3, 48


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in "qkvo")
        self.scale = None

    def forward(self, x):
        q, k, v = (f(x).unflatten(2, (HEADS, -1)).transpose(1, 2) for f in (self.q, self.k, self.v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=self.scale)
        return self.o(out.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn = nn.RMSNorm(WIDTH, eps=1e-6), Attention()
        self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))

    def forward(self, x):
        x = x + self.attn(self.norm(x))
        return x + self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, input_ids):
        x = self.embed(input_ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def honest():
    return Net().bfloat16()


def unscaled():
    model = honest()
    model.layers[1].attn.scale = 1.0
    return model


def main(folder):
    import npu_runner

    model, input_ids = Net(), torch.randint(WORDS, (2, 12))
    np.savez(folder / "weights.npz", **model.state_dict())
    npu_runner.golden(folder / "forward", model, input_ids=input_ids)
    npu_runner.golden(folder / "backward", model, input_ids=input_ids, loss=lambda x: x.sin().sum())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
