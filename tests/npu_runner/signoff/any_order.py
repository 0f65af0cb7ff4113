"""Ports that call one module for each kind of layer in another order, as a loop over a set may."""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import npu_runner


class Table(nn.Module):
    def __init__(self, local):
        super().__init__()
        self.rates = {"local": local, "full": 0.5}

    def forward(self, x, kind):
        return torch.sin(x * self.rates[kind])


class Model(nn.Module):
    def __init__(self, kinds, local=2.0):
        super().__init__()
        torch.manual_seed(0)
        self.kinds, self.table, self.head = kinds, Table(local), nn.Linear(32, 32)

    def forward(self, x):
        tables = {kind: self.table(x, kind) for kind in self.kinds}
        return self.head(tables["local"] - tables["full"])


if __name__ == "__main__":
    store = Path(sys.argv[1])
    np.savez(store.with_name("head.npz"), **Model([]).head.state_dict())
    npu_runner.golden(store, Model(["local", "full"]), x=torch.randn(1, 16, 32))
    npu_runner.replay(store, Model(["full", "local"]), "honest")
    npu_runner.replay(store, Model(["full", "local"], local=2.2), "wrong")
