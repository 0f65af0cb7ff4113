"""A port's version of a call that the golden run recorded inside a module, such as attention."""

import json
from collections.abc import Iterable, Mapping

import numpy as np

from lab.ops.op import Op
from lab.verdicts.findings import Tensors
from npu_runner.core.tensors import sketch_signs
from npu_runner.signoff.cases import ALONE, EXPECTED, FACTS, OUT, is_float, widened
from npu_runner.store import Json

type Pair = tuple[np.ndarray, np.ndarray]  # a slot's golden value, and the port's


def in_port(
    op: Op,
    source: Mapping[str, Json],
    inputs: Tensors,
    recorded: Tensors,
    golden: Tensors,
    port: Tensors,
) -> tuple[Tensors, Tensors] | None:
    """The call's inputs in the port's dtype, and the port's outputs. None if no slot holds them."""
    both = {x: (golden[EXPECTED + x], port[x]) for x in port if EXPECTED + x in golden}
    pairs = [(a, widened(b)) for a, b in both.values() if a.shape == b.shape]
    if (rows := source.get("sketched_rows")) and OUT in both:
        whole = both[OUT][0], widened(port.get(ALONE, port[OUT]))
        if whole[0].size != whole[1].size:
            return None
        signs = sketch_signs(whole[0].shape[-1]).T
        wanted, own = (x.reshape(-1, len(signs))[rows] @ signs for x in whole)
        pairs = [(wanted, own)]
    got = {name: y for name, x in recorded.items() if (y := _ports(x, pairs)) is not None}
    main = op.outputs[0]
    if main in recorded and main not in got and (ungated := _ungated(recorded[main], pairs)):
        got[main] = ungated[0]
    if main not in got:
        return None
    dtype, inputs = np.dtype(json.loads(port[FACTS].tobytes())["precision"]), dict(inputs)
    for name in op.inputs[:1]:  # such as a router's logits, which it may keep in float32
        for wanted, own in both.values():
            if _ports(inputs[name], [(wanted, own)]) is not None:
                inputs[name], dtype = own.reshape(inputs[name].shape), own.dtype
    for name in inputs.keys() & op.signature.options.keys():
        if op.signature.options[name].kind == "input":
            inputs[name] = inputs[name].astype(dtype)
    return inputs, {
        n: x.astype(dtype if is_float(x) else recorded[n].dtype) for n, x in got.items()
    }


def takes_the_first(outputs: Iterable[np.ndarray]) -> bool:
    indices = (x for x in outputs if not is_float(x))
    return any(x.size > x.shape[-1] and x.max() < x.shape[-1] for x in indices)


def _ports(value: np.ndarray, pairs: list[Pair]) -> np.ndarray | None:
    """The port's value in the slot whose golden one this is."""
    near = 1e-4 * np.abs(value).max(initial=0) * is_float(value)
    for wanted, own in pairs:
        if wanted.size == value.size > 0 and (abs(wanted.ravel() - value.ravel()) <= near).all():
            return own.reshape(value.shape)
    return None


def _ungated(value: np.ndarray, pairs: list[Pair]) -> list[np.ndarray]:
    """From a slot that holds the value times a sigmoid, which the port got from the golden run."""
    found = []
    for wanted, own in (x for x in pairs if x[0].size == value.size and is_float(value)):
        with np.errstate(all="ignore"):
            gate = np.nan_to_num(wanted.reshape(value.shape) / value, nan=1.0)
            if ((gate > 0) & (gate <= 1)).all():
                found.append(own.reshape(value.shape) / gate)
    return found
