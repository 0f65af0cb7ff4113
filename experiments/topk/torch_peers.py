"""`top_k`'s PyTorch peer. It runs in the runner's Python."""

from types import SimpleNamespace

from experiments.bench.case import Entry
from experiments.bench.on_torch import Tensors


def top_k(shape: SimpleNamespace, t: Tensors) -> Entry:
    """Only its values are compared, since it breaks ties in its own way."""
    return Entry(
        lambda: t["x"].topk(shape.k, sorted=shape.peer_sorts),
        restore=lambda found: found.values.sort(descending=True).values,
    )
