"""A fault of attention, and the changes that several options share."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lab import faults
from lab.ops.attention.reference.arithmetic import OF_KEYS
from lab.ops.attention.reference.head import Head, Solver
from npu_runner.ops.attention.call import AttentionCall

type Changes = Callable[[AttentionCall], dict[str, Any]]
type Outputs = dict[str, np.ndarray]

TILES = (16, 32, 64, 128, 256, 512)  # the sizes that a kernel's tile may have
KEY_TILES = TILES[:4]  # those that `blind_to` answers for


@dataclass(frozen=True, eq=False)
class Backward:
    """A backward pass with a switch for each thing that goes wrong. The defaults are right."""

    delta: bool = True
    dlse: bool = True
    dsoftcap: bool = True
    save_lse: Callable[[np.ndarray], np.ndarray] | None = None
    members: slice = field(default_factory=lambda: slice(None))  # of a GQA group
    swapped: bool = False
    as_key: bool = True  # a latent cache's gradient has these two terms
    as_value: bool = True
    sums_queries: bool = True  # or each query's terms overwrite the earlier ones'


@dataclass(frozen=True, eq=False)
class Fault(faults.Fault):
    """Every case lists its faults, so `changes` that copy a large tensor must be a function.

    One with `blind_to` changes no tensor that has a layout; it may `plant` such a change.
    """

    plant: Callable[[Head], Head] | None = None  # for what no argument expresses
    solver: Solver | None = None  # for a fault in the arithmetic: gives `out` and `lse`
    backward: Backward | None = None  # for a fault of the backward pass alone
    # The backend's outputs -> the same, arranged as the changed call's are
    arrange: Callable[[Outputs], Outputs] = dict
    # For `blind_to`. A row is affected if the fault changes which keys it sees, or else:
    least_keys: int | None = None  # if it sees this many
    tile: int = 0  # and, if this is given, some in two tiles of this size


def only(head: Head, rows: np.ndarray) -> Head:
    """Tells `blind_to` that the fault can affect no other rows."""
    return replace(head, unjudged=head.unjudged | ~rows)


def with_rows(head: Head, **per_row: np.ndarray) -> Head:
    return replace(head, rows=head.rows._replace(**per_row))


def with_terms(head: Head, **changes: Any) -> Head:
    """With the range of keys that follows for each row."""
    terms = replace(head.terms, **changes)
    first, end = terms.key_ranges(len(head.keys.k))
    return with_rows(replace(head, terms=terms), first_key=first, end_key=end)


def without_keys_gradients(outputs: Outputs) -> Outputs:
    """An `arrange` for a fault that moves the keys, whose gradients then lie elsewhere."""
    return {name: x for name, x in outputs.items() if name not in OF_KEYS}


def mapped(function: Callable[[np.ndarray], object], *names: str) -> Changes:
    """Each of these tensors goes through the function."""
    return lambda call: {name: function(np.asarray(call[name])) for name in names}


def scaled(name: str, factor: float) -> Changes:
    return mapped(lambda x: x.astype(np.float64) * factor, name)


def misindexed(call: AttentionCall, name: str) -> list[Fault]:
    """A mask or a bias is read with a stride of 0, or with its last two axes exchanged."""
    full, shape, found = call.full_rank(name), np.shape(call[name]), []
    for kind, first in (("sequence", full[:1]), ("head", full[:, :1])):
        if first.shape != full.shape:
            what = f"the first {kind}'s {name} is used for every {kind}"
            changes = {name: np.broadcast_to(first, full.shape).reshape(shape)}
            found.append(Fault(f"{name}-broadcast", what, f"index it by {kind}", changes))
    if full.shape[2] == full.shape[3] > 1:
        what, fix = f"{name} is transposed", "index it as [query, key]"
        found.append(Fault(f"{name}-transposed", what, fix, mapped(np.matrix_transpose, name)))
    return found
