"""A program's roofline floor: the time that its matmuls or its bytes need at the chip's peak rates.

It needs no TPU compiler. Whatever cannot be counted is left out, so no run can be faster.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.dtypes import itemsize_bits
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from lab.cycles.chips import Chip
from lab.cycles.row import Row
from pallas_fa.attention import masks
from pallas_fa.attention.arguments import describe
from pallas_fa.attention.problem import Sequences

_SLICES = ("slice", "dynamic_slice", "gather")
_UNKNOWN_LOOP = "a loop of unknown length counts as no work"
_STEERED_KERNEL = "a kernel that is steered by tables counts only the bytes of its results"


@dataclasses.dataclass
class Work:
    flops: float = 0  # of matmuls and convolutions
    flops_8_bit: float = 0  # those among them that have 8-bit operands
    bytes: float = 0
    notes: set[str] = dataclasses.field(default_factory=set)

    def add(self, other: Work, times: float) -> None:
        self.flops += times * other.flops
        self.flops_8_bit += times * other.flops_8_bit
        self.notes |= other.notes


def row(name: str, chip: Chip, work: Work) -> Row:
    with chip.as_abstract_device():
        core = pltpu.get_tpu_info()
    wide = core.bf16_ops_per_second
    narrow = max(wide, core.int8_ops_per_second, core.fp8_ops_per_second)
    on_one_core = (work.flops - work.flops_8_bit) / wide + work.flops_8_bit / narrow
    seconds = {"memory": work.bytes / chip.hbm_gb_per_s / 1e9, "MXU": on_one_core / chip.cores}
    bound = max(seconds, key=seconds.__getitem__)
    return Row(
        name,
        chip.name,
        "floor",
        floor_microseconds=1e6 * seconds[bound],
        bound=bound,
        flops=round(work.flops),
        bytes=round(work.bytes),
        notes=sorted(work.notes),
    )


def of_jaxpr(jaxpr: Jaxpr) -> Work:
    """Each result is written once, and each part of an argument that it needs is read once."""
    work, shares = _walk(jaxpr, [1.0] * len(jaxpr.outvars))
    read = (share * _nbytes(x.aval) for share, x in zip(shares, jaxpr.invars, strict=True))
    work.bytes = sum(read) + sum(_nbytes(x.aval) for x in jaxpr.outvars)
    return work


def of_attention(arrays: Sequence[Any], keywords: Mapping[str, Any]) -> Work:
    """Our kernel's loops follow tables, so its work is counted from the call: visible pairs only.

    An array is a ShapeDtypeStruct unless its values are known.
    """

    def known(name: str, x: Any) -> bool:
        steers = name.startswith(("seqused", "cu_seqlens", "q_offset", "prefix"))
        return not (steers and isinstance(x, jax.ShapeDtypeStruct))

    hiding = {"mask", "segment_ids", "tree_mask"} & keywords.keys()
    if unknown := sorted(hiding | {name for name, x in keywords.items() if not known(name, x)}):
        note = f"the work depends on the values of {', '.join(unknown)}, so only q's bytes count"
        return Work(bytes=_nbytes(arrays[0]), notes={note})
    options = {k: x for k, x in keywords.items() if k not in ("backend", "interpret")}
    spec, operands = describe(*arrays, **options)
    pairs = queries = keys = 0
    for each in map(Sequences._make, np.array(operands.sequences, np.int64).T):
        positions = np.arange(int(each.q_len)) + each.offset
        first, stop = masks.key_range(spec, each, positions, np)
        seeing = stop > first
        pairs += int((stop - first)[seeing].sum())
        queries += int(seeing.sum())
        keys += int(np.ptp([first[seeing], stop[seeing]])) if seeing.any() else 0
    width = spec.head_dim + spec.head_dim_v
    moved = queries * spec.heads_q * spec.dtype.itemsize
    moved += keys * spec.heads_kv * arrays[1].dtype.itemsize
    return Work(flops=2 * pairs * spec.heads_q * width, bytes=moved * width)


def _walk(jaxpr: Jaxpr, wanted: Sequence[float]) -> tuple[Work, list[float]]:
    """From the share of each result that is needed: the work, and each argument's share."""
    work, shares = Work(), dict[int, float]()

    def need(variables: Sequence[object], new: Sequence[float]) -> None:
        for variable, share in zip(variables, new, strict=True):
            shares[id(variable)] = max(shares.get(id(variable), 0), share)

    need(jaxpr.outvars, wanted)
    for equation in reversed(jaxpr.eqns):
        results = [shares.get(id(x), 0) for x in equation.outvars]
        if any(results) or equation.effects:
            need(equation.invars, _count(equation, results, work))
    return work, [shares.get(id(x), 0) for x in jaxpr.invars]


def _count(equation: JaxprEqn, results: list[float], work: Work) -> list[float]:
    """Adds the equation's matmuls to `work`, and returns the share that it reads of each input."""
    name, params = equation.primitive.name, equation.params
    inputs: list[Any] = [x.aval for x in equation.invars]
    outputs: list[Any] = [x.aval for x in equation.outvars]
    share, nothing = 1 if equation.effects else max(results), [0.0] * len(inputs)
    inner = list(jaxprs_in_params(params))

    def whole(body: Jaxpr) -> Work:
        return _walk(body, [1.0] * len(body.outvars))[0]

    if name in ("dot_general", "conv_general_dilated"):
        if name == "dot_general":
            depth = math.prod(inputs[0].shape[axis] for axis in params["dimension_numbers"][0][0])
        else:
            depth = inputs[1].size // inputs[1].shape[params["dimension_numbers"].rhs_spec[0]]
            depth /= math.prod(params["lhs_dilation"])  # the zeros between need no product
        bits = max(itemsize_bits(x.dtype) for x in inputs)
        flops = 2 * outputs[0].size * depth * min(bits / 8, 1)  # 4 bits run twice as fast
        work.add(Work(flops, flops * (bits <= 8)), share)
    elif name in _SLICES:
        return [min(share * outputs[0].size / max(inputs[0].size, 1), 1), *nothing[1:]]
    elif name == "while":
        work.notes.add(_UNKNOWN_LOOP)
        return nothing
    elif name == "cond":
        branches = [_walk(body, results) for body in inner]
        work.add(min((each for each, _ in branches), key=lambda each: each.flops), 1)
        return [1, *map(float, np.min([shares for _, shares in branches], axis=0))]
    elif name == "scan":
        work.add(whole(inner[0]), share * params["length"])
        return [share * x for x in _walk(inner[0], [1.0] * len(inner[0].outvars))[1]]
    elif name == "pallas_call":
        mapping = params["grid_mapping"]
        if mapping.num_index_operands or mapping.num_dynamic_grid_bounds:
            work.notes.add(_STEERED_KERNEL)
            return nothing
        work.add(whole(inner[0]), math.prod(mapping.grid))
    elif len(inner) == 1 and len(inner[0].invars) == len(inputs) and name[:6] != "reduce":
        called, shares = _walk(inner[0], results)
        work.add(called, 1)
        return shares
    return [share] * len(inputs)


def _nbytes(x: Any) -> int:
    return int(x.size * itemsize_bits(x.dtype) // 8)
