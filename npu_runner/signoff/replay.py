"""Replays a PyTorch port against a golden run."""

from __future__ import annotations

import collections
import contextlib
import platform
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from npu_runner.core.tensors import Arrays, dtype_name
from npu_runner.signoff import weights
from npu_runner.signoff.cases import Call, Golden, as_kept, flatten, mapped
from npu_runner.signoff.free import FreeRun
from npu_runner.signoff.names import NameMap, Names
from npu_runner.signoff.rounding import UNITS
from npu_runner.signoff.session import Replay
from npu_runner.signoff.walk import Frame, Walk, as_array, placed, unwrapped
from npu_runner.worker import one_line


class _Census(FreeRun):
    """Also counts the results' dtypes, which under autocast are not the weights'."""

    sees_inputs = False

    def __init__(self, golden: Golden) -> None:
        super().__init__(golden)
        self.dtypes: collections.Counter[str] = collections.Counter()

    def outputs(self, call: Call, values: Arrays) -> Arrays:
        self.dtypes.update(map(dtype_name, list(values.values())[:1]))
        return super().outputs(call, values)


class _PortWalk(Walk):
    """Runs an op that has submodules once more, since golden values inside it hide its fault."""

    observer: Replay

    def entered(self, frame: Frame, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        if frame.calls[0].is_op and frame.module._modules:
            args, kwargs = mapped((args, kwargs), lambda _, x: x.clone())
            self.is_paused = True
            with torch.no_grad(), contextlib.suppress(Exception):  # the judged call will raise too
                first, *_ = flatten(frame.module(*args, **kwargs)).values()
                self.observer.alone[frame.calls[0].order] = as_kept(as_array(first))
            self.is_paused = False


def run(
    golden: Golden,
    port: nn.Module,
    name: str,
    name_map: NameMap | None,
    precision: str | None,
    **versions: str,
) -> list[str]:
    port, names = unwrapped(port), Names(name_map)
    Replay.check(name, precision := precision and str(precision).removeprefix("torch."))
    names.check((path for path, _ in port.named_modules()), (x.path for x in golden.calls))
    dtype = weights.main_dtype(port)

    free, problem = _Census(golden), None
    try:
        with weights.swapped(port):
            Walk(port, free, names).run(placed(golden.steps(), port, dtype))
    except Exception as error:  # with golden values in place, it may get further
        problem = f"on its own values, the port raised {one_line(error)}"
    common = [
        x for x, n in free.dtypes.items() if x in UNITS and n >= sum(free.dtypes.values()) / 4
    ]
    own = weights.precision_of(dtype)
    own = "float16" if own == "float32" and _uses_tf32(port) else own  # which has as many bits
    versions |= {"python": platform.python_version(), "torch": str(torch.__version__)}
    precision = precision or max([own, *common], key=UNITS.__getitem__)
    replay = Replay(golden, name, precision, _devices(port), versions)
    replay.eight_bit |= set(_eight_bit_calls(golden, port, names))
    walk, learns = _PortWalk(port, replay, names), golden.has_gradients
    try:
        with weights.swapped(port, learns=learns) as leaves:
            walk.run(placed(golden.steps(), port, dtype), leaves if learns else None)
    except Exception as error:
        where = walk.call.path if walk.call and walk.call.path else "its own code"
        replay.fail(walk.call, one_line(error))
        raise RuntimeError(f"the port failed in {where}: {one_line(error)}") from error
    replay.finish(free, problem)
    if len(golden.calls) > len(golden.roots) == replay.matched:
        warnings.warn(
            "no module of the port has a golden one's path, so only its final results are judged; "
            "map its paths with `names`",
            stacklevel=3,
        )
    return [case.name for case in golden.cases]


def _eight_bit_calls(golden: Golden, port: nn.Module, names: Names) -> Iterator[int]:
    """Those that compute with a matrix in FP8 or int8."""
    holders = set()
    for path, module in port.named_modules():
        own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
        if any(x.ndim > 1 and x.element_size() == 1 and x.dtype.is_signed for x in own):
            while not (found := [x for x in names.golden(path) if golden.find(x)]):
                path = path.rpartition(".")[0]
            holders.update(found)
    return (call.order for call in golden.calls if call.path in holders)


def _uses_tf32(port: nn.Module) -> bool:
    """PyTorch's convolutions and recurrent layers do by default."""
    if not any(x.is_cuda for x in port.parameters()):
        return False
    has_cudnn = any(isinstance(x, (nn.modules.conv._ConvNd, nn.RNNBase)) for x in port.modules())
    return torch.backends.cuda.matmul.allow_tf32 or (has_cudnn and torch.backends.cudnn.allow_tf32)


def _devices(port: nn.Module) -> str:
    names = []
    for device in dict.fromkeys(x.device for x in port.parameters()):
        names.append(device.type)
        with contextlib.suppress(AttributeError):
            names[-1] = getattr(torch, device.type).get_device_name(device)
    return ", ".join(dict.fromkeys(names)) or "cpu"
