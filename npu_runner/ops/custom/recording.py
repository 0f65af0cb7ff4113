"""Any ATen or vendor op that the user names, as a case of a custom op."""

from __future__ import annotations

import contextlib
import difflib
import functools
import re
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch._ops import HigherOrderOperator, OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from npu_runner.capture.calls import Recorded, Values, storage_of
from npu_runner.capture.dataflow import op_name
from npu_runner.capture.modules import Frame
from npu_runner.capture.recorder import Follower, Function, Recorder
from npu_runner.ops.custom import ATEN_OP, BLIND_TO, CUSTOM_OP
from npu_runner.ops.custom import case as custom
from npu_runner.ops.custom import pytorch as aten
from npu_runner.pytorch.convert import to_numpy, to_torch
from npu_runner.worker import require

OpCall = tuple[OpOverload, Sequence[object], Values]
_PLACEMENT = (torch.dtype, torch.device, torch.layout, torch.memory_format)
_EPS_NAMES = ("variance_epsilon", "eps", "epsilon")
# An RMSNorm scales by its weight, or by 1 + its weight. The class's name must say which, since
# the module under test cannot be asked whether it is right.
_ZERO_CENTRED = r"(Recurrent|Vault|T5)?Gemma[23]?|Qwen3Next|Qwen3_5(Moe)?"
_PLAIN = r"Llama.*|M(is|ix|inis)tral\d?|Qwen2.*|Qwen3(Moe|VL.*)?|DeepseekV\d+|Phi3|Glm.*|GptOss"


class NamedOps(Follower):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        read = {name for rule in recorder.rules.values() for name in rule.readers}
        parsed = (_parse(str(given)) for given in recorder.named)
        self._ops = {(space, name) for space, name in parsed if name not in read}
        self._names = {name for _, name in self._ops}
        recorder.awaited |= self._names

    def claims(self, name: str, function: Function) -> bool:
        space = str(getattr(function, "__module__", "")).rpartition(".")[2]
        return not self._ops.isdisjoint({("", name), (space, name)})

    def wrap(self, name: str, function: Function) -> Function:
        # Under a dispatch mode, autograd takes other formulas, and a higher-order op fails.
        unwatched = name in ("backward", "grad") or isinstance(function, HigherOrderOperator)
        is_watched = self._ops and not unwatched
        return functools.partial(self._call, name, function) if is_watched else function

    def _call(self, name: str, function: Function, /, *args: object, **kwargs: object) -> object:
        found = None
        if op_name(name) in self._names:
            with self.recorder.attempt(name):
                found = _resolved(op_name(name), function, args, kwargs)
        if found:
            return self._run(found, lambda: function(*args, **kwargs))
        with _Watcher(lambda op, a, k: self._run((op, a, k), lambda: op(*a, **k))):
            return function(*args, **kwargs)

    def _run(self, call: OpCall, run: Callable[[], object]) -> object:
        recorder, (op, *_), name = self.recorder, call, _name_of(call[0])
        if self._ops.isdisjoint({("", name), (op.namespace, name)}):
            return run()
        operands = None
        # An op inside a function, such as the `mul` of an einsum, does not stand for all of it.
        is_whole = op_name(recorder.work.name) == name or name.endswith("mm")
        with recorder.attempt(site := recorder.site(name, str(op), [recorder.work] * is_whole)):
            operands = _Operands(*call) if recorder.wants(site) else None
        result = run()
        if operands is not None:
            recorder.keep(site, operands.device, lambda: operands.read(result))
        return result

    def leave(self, frame: Frame, args: Sequence[object], result: object) -> None:
        """Models write RMSNorm out, so the name `rms_norm` takes in such a module too."""
        classes = [type(x.module).__name__ for x in self.recorder.modules.frames]
        if "rms_norm" not in self._names or not classes[-1].lower().endswith("rmsnorm"):
            return
        # The op alone does not show whether 1 was added to the weight that it got.
        if "rms_norm" not in frame.seen or any(re.match(_ZERO_CENTRED, x) for x in classes):
            site = self.recorder.site("rms_norm", classes[-1], self.recorder.census.running)
            where = getattr(result, "device", torch.device("cpu"))
            self.recorder.keep(site, where, lambda: _rms_norm(frame, classes, args, result))


def _parse(given: str) -> tuple[str, str]:
    """The namespace, or "" for any, and the name. ValueError if they name no op."""
    *spaces, name = re.split(r"\.|::?", given.strip().removeprefix("torch.ops."))
    space = ".".join(spaces).replace("torch_npu", "npu")
    known = {tuple(re.split(r"::|\.", op)[:2]) for op in torch._C._dispatch_get_all_op_names()}
    names = {name for owner, name in known if space in ("", owner)}
    # An extension, such as vllm-ascend's _C_ascend, may load its ops only once the model runs.
    if name not in names and (names or space == "npu" or len(spaces) > 1 or not name):
        close = ", ".join(difflib.get_close_matches(name, names)) or "rms_norm, silu"
        raise ValueError(
            f"{given!r} is no ATen op, nor one of an imported torch_npu; name ops like {close}, "
            "or an extension's as NAMESPACE.OP"
        )
    return space, name.rstrip("_")


def _name_of(op: OpOverload) -> str:
    return str(op.overloadpacket.__name__).rstrip("_")


def _is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


class _Watcher(TorchDispatchMode):
    """Hands each op that a torch function dispatches to `handle`, which must run it."""

    def __init__(self, handle: Callable[[OpOverload, Sequence[object], Values], object]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(
        self,
        op: OpOverload,
        types: object,
        args: Sequence[object] = (),
        kwargs: Values | None = None,
    ) -> object:
        return self._handle(op, args, kwargs or {})


class _Stop(Exception):
    pass


def _resolved(
    name: str, function: Function, args: Sequence[object], kwargs: Values
) -> OpCall | None:
    """The call of the op `name` that this function would make. Nothing is written or drawn.

    Only in inference mode does an op such as `linear` reach a dispatch mode before it decomposes.
    """
    found = []

    def handle(op: OpOverload, args: Sequence[object], kwargs: Values) -> object:
        if _name_of(op) == name:
            found.append((op, args, kwargs))
        if found or op._schema.is_mutable or _is_random(op):
            raise _Stop
        return op(*args, **kwargs)

    with contextlib.suppress(_Stop), torch.inference_mode(), _Watcher(handle):
        function(*args, **kwargs)
    return found[0] if found else None


class _Operands:
    """Copies the arguments at once, since the op may write into them."""

    def __init__(self, op: OpOverload, args: Sequence[object], kwargs: Values) -> None:
        drawn = any(isinstance(x, torch.Generator) for x in (*args, *kwargs.values()))
        require(not (drawn or _is_random(op)), "it is random")
        if op.overloadpacket.__name__.endswith("_"):
            op = getattr(getattr(getattr(torch.ops, op.namespace), _name_of(op)), op._overloadname)
        require(not op._schema.is_mutable, "it writes its results into its arguments")
        self.op, self._given, self.device = op, {}, torch.device("cpu")
        for name, value in aten.named(op, args, kwargs).items():
            if isinstance(value, Tensor):
                self._given[name], self.device = to_numpy(value).copy(), value.device
            elif value is not None and not isinstance(value, _PLACEMENT):
                self._given[name] = value
        if _name_of(op) == "rms_norm":  # its default follows the dtype, so float64 has another
            self._given.setdefault("eps", torch.finfo(torch.float32).eps)

    def read(self, result: object) -> Recorded:
        is_aten = self.op.namespace == "aten"
        device = torch.device("cpu") if is_aten else self.device
        dtype = torch.float64 if is_aten else torch.float32

        def on_device(value: object) -> object:
            if not isinstance(value, np.ndarray):
                return value
            tensor = to_torch(value)
            return (tensor.to(dtype) if tensor.is_floating_point() else tensor).to(device)

        def reference(**given: object) -> list[np.ndarray]:
            with torch.autocast(self.device.type, enabled=False):
                return _arrays(aten.call(self.op, {n: on_device(x) for n, x in given.items()}))

        # A vendor's op may draw random numbers without being tagged so.
        card = {} if device.type == "cpu" else {"device_type": device.type}
        with torch.random.fork_rng([device] if card else [], **card):
            params, tensors = custom.describe(
                reference,
                self._given,
                widen=lambda x: to_torch(x).double().numpy(),
                varies_integers=is_aten,
            )
        params[ATEN_OP] = str(self.op)
        outputs = dict(custom.named_results(_arrays(result), list(custom.outputs(params))))
        notes = () if is_aten else ("the reference is this op in float32 on the same device",)
        source = {"reference": str(self.op)}
        return Recorded(CUSTOM_OP, params | tensors, outputs, notes, source=source)


def _rms_norm(
    frame: Frame, classes: Sequence[str], args: Sequence[object], result: object
) -> Recorded:
    """`classes` name the running modules, this one last."""
    module, x = frame.module, args[0] if len(args) == 1 else None
    weight = getattr(module, "weight", None)
    eps = next((getattr(module, name) for name in _EPS_NAMES if hasattr(module, name)), None)
    require(isinstance(x, Tensor) and isinstance(result, Tensor), "it is no function of one tensor")
    require(isinstance(eps, float), f"its module has none of {', '.join(_EPS_NAMES)}")
    assert isinstance(x, Tensor) and isinstance(result, Tensor)
    require(storage_of(x) != storage_of(result), "it writes into its input")
    family, guessed = classes[-1][: -len("rmsnorm")], False
    if weight is not None:
        require(weight.shape == x.shape[-1:], "its weight is not one number for each channel")
        if re.fullmatch(_ZERO_CENTRED, family):
            weight = 1 + weight.float()
        elif not re.fullmatch(_PLAIN, family) or any(re.match(_ZERO_CENTRED, c) for c in classes):
            normed = x.float() * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
            forms = weight, 1 + weight.float()
            weight, guessed = min(forms, key=lambda w: (normed * w - result).abs().sum()), True
    op = torch.ops.aten.rms_norm.default
    call = _Operands(op, (x, [x.shape[-1]], weight, eps), {}).read(result)
    if guessed:
        call.arguments[BLIND_TO] = ["weight for 1 + weight"]
    return call


def _arrays(result: object) -> list[np.ndarray]:
    results = result if isinstance(result, (list, tuple)) else [result]
    return [to_numpy(x) for x in results if isinstance(x, Tensor)]


FOLLOWER = NamedOps
