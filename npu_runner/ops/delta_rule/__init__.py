"""`pallas_fa.gated_delta_rule`. Its axes depend on the layout, the kind of decay and the pool."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from npu_runner.core.signature import Arguments, Varying, parameter, tensor

_ROWS = {"BSND": "B S {}", "BNSD": "B {} S", "TND": "T {}"}


def _table(given: Arguments) -> dict[str, Any]:
    """`kda` may stand in for a g that has no shape yet."""
    layout = str(given.get("layout") or "BSND").upper()
    pooled = given.get("state_indices") is not None
    kda = given.get("kda", len(getattr(given.get("g"), "shape", ())) == len(layout))
    if layout not in _ROWS:
        raise ValueError(f"layout={layout!r} must be one of {', '.join(_ROWS)}")
    keys, values = (_ROWS[layout].format(heads) for heads in ("Nk", "Nv"))
    states = f"{'P' if pooled else 'B'} Nv Dk Dv"
    return {
        "inputs": [
            tensor("q", f"{keys} Dk", differentiable=True),
            tensor("k", f"{keys} Dk", differentiable=True),
            tensor("v", f"{values} Dv", differentiable=True),
            tensor("g", values + " Dk" * kda, "float", differentiable=True),
            tensor("beta", values, "float", differentiable=True),
        ],
        "options": [
            parameter("scale", "float", help="Multiplies q. Default: 1/√Dk."),
            parameter("normalize_qk", "bool", False, help="Gives q and k unit length first."),
            tensor("initial_state", states, "float32", differentiable=True),
            parameter("return_state", "bool", False, help="Also compare the last state."),
            tensor("state_indices", "B", "int32", needs="initial_state", indexes="P"),
            parameter("layout", "str", "BSND", role="layout", help="BSND, BNSD or TND."),
            tensor("cu_seqlens_q", "B+1", "int32", role="layout"),
            tensor("seqused_q", "B", "int32"),
        ],
        "results": [
            tensor("out", f"{values} Dv", cotangent="dout"),
            tensor("state", states, "float32", cotangent="dstate", needs="return_state"),
        ],
        "axes": {
            **{"B": "sequence", "S": "token", "T": "packed token", "P": "slot"},
            **{"Nk": "key head", "Nv": "value head", "Dk": "key channel", "Dv": "value channel"},
        },
    }


DELTA_RULE = Varying("gated_delta_rule", _table)


class Span(NamedTuple):
    """One sequence of a batch."""

    tokens: tuple[int, slice]  # in an array that is `tokens_first`
    slot: int  # of its state

    @property
    def length(self) -> int:
        return self.tokens[1].stop - self.tokens[1].start


def tokens_first(x: Any, layout: str) -> Any:
    """A view that is (B, S, N, ...). For TND, B is 1."""
    return x[None] if layout == "TND" else x.swapaxes(1, 2) if layout == "BNSD" else x


def spans(given: Arguments) -> list[Span]:
    """A call's sequences, without those whose state index marks them as padding."""

    def listed(name: str, default: Any) -> list[int]:
        return (np.asarray(default) if given.get(name) is None else given[name]).tolist()

    count, extent = tokens_first(given["q"], given.get("layout", "BSND")).shape[:2]
    edges = listed("cu_seqlens_q", [])
    starts = [(0, start) for start in edges[:-1]] if edges else [(b, 0) for b in range(count)]
    lengths = listed("seqused_q", np.diff(edges) if edges else [extent] * count)
    slots = listed("state_indices", range(len(starts)))
    return [
        Span((row, slice(start, start + length)), slot)
        for (row, start), length, slot in zip(starts, lengths, slots)
        if slot >= 0
    ]
