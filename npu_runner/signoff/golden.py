"""Makes a golden run of a PyTorch model, and stores it."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from npu_runner.capture import steps
from npu_runner.capture.modules import layer_of
from npu_runner.capture.witness import Witness
from npu_runner.core import room
from npu_runner.core.tensors import Arrays
from npu_runner.ops.module import CALL, MODULE_OP
from npu_runner.signoff import cases, probes, trials, weights
from npu_runner.signoff.cases import EXPECTED, GIVEN, RECORDING, WHOLE, Call
from npu_runner.signoff.recording import Recorder, Recording, RecordingWalk
from npu_runner.signoff.walk import as_array, placed, unwrapped
from npu_runner.store import Json, Store

_OVERHEAD = 1.4  # the measured rounding, the probes, and the calls that `explain` reads
_MODEL = "model_sha256"


def make(
    store: Any,
    model: nn.Module,
    inputs: Mapping[str, Any],
    *,
    decode: int = 0,
    loss: Callable[[Any], Any] | None = None,
    source: Mapping[str, Json] | None = None,
) -> list[str]:
    store, model = store if isinstance(store, Store) else Store(store), unwrapped(model)
    if not isinstance(decode, int) or decode < 0:
        raise ValueError(f"decode is {decode!r}; use 0 or more")
    if not (loss is None or callable(loss)):
        raise ValueError("loss must be a function of the model's result")
    learns = loss is not None or inputs.get("labels") is not None
    if learns and decode:
        raise ValueError("decode steps have no backward pass; make a golden run for each")
    if any(x.is_meta for x in model.parameters()):
        raise ValueError("some of the model's weights are offloaded; give it devices that hold all")
    source = {"kind": RECORDING, **(source or {})}
    earlier = _replaceable(store, type(model).__name__, source.get(_MODEL))

    whole = {name: cases.mapped(x, _as_array) for name, x in inputs.items()}
    cut = list(steps.cut(model, whole, decode))
    given: list[Arrays] = [{} for _ in cut]
    about = {
        "given": [_encoded(step, GIVEN, tensors) for step, tensors in zip(cut, given)],
        "whole": _encoded(whole, WHOLE, given[0]) if decode else None,
        "gradients": False,
        "weights": weights.precision_of(weights.main_dtype(model)),
    }

    with _exact(model):
        golden, dtype = _recorded(store, model, cut, about, loss or _own_loss, learns)
        for root, tensors in zip(golden.roots, given):
            golden.held[root] |= tensors
        tokens = whole.get("input_ids", ())
        if hasattr(tokens, "shape") and (tokens == tokens[..., :1]).all():
            golden.roots[0].blind_to.append("positions and masks")
        trials.measure(golden, model, dtype)
        probes.measure(golden, model, dtype)
        witness = Witness(store, RECORDING, model, golden.is_all_pairs)
        with weights.swapped(model, dtype, all_buffers=True), torch.no_grad(), witness:
            steps.run(model, placed(cut, model, dtype), lambda _, module, x: module(**x))
    for call in golden.calls:
        call.is_op = call.path in witness.sketched
    names = _write(store, golden, source)
    for name in set(earlier) - set(names):
        shutil.rmtree(store.case_dir(name))
    return names


def seeded_loss(result: Any) -> Tensor:
    """The model's own loss, or else its first result under seeded normal cotangents."""
    if (loss := _own_loss(result)) is not None:
        return loss
    first = next(x for x in cases.flatten(result).values() if x.requires_grad)
    noise = torch.randn(first.shape, generator=torch.Generator().manual_seed(0))
    return (first * noise.to(first.device)).sum() / first.shape[-1] ** 0.5


@contextlib.contextmanager
def _exact(model: nn.Module) -> Iterator[None]:
    """No autocast or TF32, and seeded, so that the same run gives the same cases."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(devices=[]))
        torch.default_generator.manual_seed(0)
        kinds = {x.device.type for x in model.parameters()}
        for kind in kinds:
            undo.enter_context(torch.autocast(kind, enabled=False))
        for flags in (torch.backends.cudnn, torch.backends.cuda.matmul) if "cuda" in kinds else ():
            undo.callback(setattr, flags, "allow_tf32", flags.allow_tf32)
            flags.allow_tf32 = False
        yield


def _own_loss(result: Any) -> Tensor | None:
    found = cases.flatten(result)
    first = found.get("out.loss", next(iter(found.values()), None))
    is_loss = isinstance(first, Tensor) and first.ndim == 0 and first.is_floating_point()
    return first if is_loss else None


def _as_array(_: str, x: Any) -> Any:
    return as_array(x).copy() if isinstance(x, Tensor) else x


def _encoded(arguments: Mapping[str, Any], prefix: str, tensors: Arrays) -> Json:
    return {name: cases.encoded(x, prefix + name, tensors) for name, x in arguments.items()}


def _replaceable(store: Store, kind: str, identity: str | None) -> list[str]:
    """The cases of the store's golden run. ValueError if that is another model's."""
    if store.root.exists() and not store.root.is_dir():
        raise ValueError(f"the store {store.root} is a file; name a folder")
    found = cases.stored_cases(store) if store.root.is_dir() else []
    for root in (case.source for case in found if case.source.get("parent") is None):
        if root.get("class") != kind or (identity and root.get(_MODEL, identity) != identity):
            raise ValueError(
                f"{store.root} holds the golden run of another model, "
                f"{root.get('model') or root.get('class')}; give each model a store of its own"
            )
    return [case.name for case in found]


def _recorded(
    store: Store,
    model: nn.Module,
    cut: list[dict[str, Any]],
    about: dict[str, Json],
    loss: Callable[[Any], Any],
    learns: bool,
) -> tuple[Recording, torch.dtype]:
    """The run in float32, unless the model is wider or runs only in its own dtype."""
    own, memory = weights.main_dtype(model), room.memory_bytes() * 3 // 4
    limit = min(memory, int(room.free_bytes(store.root) / _OVERHEAD))

    def attempt(dtype: torch.dtype, learns: bool) -> Recording:
        golden = Recording(limit)
        golden.about = dict(about)
        golden.lengths = {n for x in cases.flatten(cut[0]).values() for n in x.shape}
        golden.widths = {n for x in model.parameters() for n in x.shape}
        walk = RecordingWalk(model, Recorder(golden), loss)
        with weights.swapped(model, dtype, learns=learns, all_buffers=True) as leaves:
            result = walk.run(placed(cut, model, dtype), leaves if learns else None)
        is_loss = not (learns or len(cut) > 1) and _own_loss(result) is not None
        return attempt(dtype, True) if is_loss and can_learn else golden

    dtype = own if own.itemsize >= 4 else torch.float32
    can_learn = any(x.requires_grad for x in model.parameters())
    if learns and not can_learn:
        raise ValueError("a loss was given, but no parameter of the model requires a gradient")
    try:
        golden = attempt(dtype, learns)
    except (RuntimeError, TypeError, AssertionError):
        if dtype == own:
            raise
        golden, dtype = attempt(own, learns), own
    room.require_disk("this golden run", store.root, int(golden.bytes * _OVERHEAD))
    if golden.bytes > memory:
        raise ValueError(
            f"this golden run needs {golden.bytes / 1e6:,.0f} MB of memory, more than this machine "
            "can spare; give the model fewer tokens"
        )
    if not all(root.outputs for root in golden.roots):
        raise ValueError("the model returns no tensor, so there is nothing to hold a port to")
    return golden, dtype


def _write(store: Store, golden: Recording, source: dict[str, Json]) -> list[str]:
    held = (x for tensors in golden.held.values() for x in tensors.items())
    golden.about["elements"] = sum(x.size for name, x in held if name.startswith(EXPECTED))
    golden.about["calls"], names = len(golden.calls), []
    run = uuid.uuid4().hex  # tells a whole run from parts of two
    for call in golden.calls:
        kind = golden.kinds.get(call, "")
        stack, layer = layer_of(call.path or kind)
        place: dict[str, Json] = {"recording": RECORDING, "run": run}
        place |= {"module": call.path or kind, "class": kind}
        place |= {"order": call.order, "parent": call.parent, "step": call.step}
        params = {CALL: dataclasses.asdict(call)}
        params |= {"about": golden.about} if call is golden.roots[0] else {}
        names.append(_name(call, call.path or kind))
        place |= {"stack": stack, "layer": layer}
        store.write_case(names[-1], MODULE_OP, params, golden.held.pop(call), source | place)
    return names


def _name(call: Call, module: str) -> str:
    shown = re.sub(r"[^\w.]", "_", module, flags=re.ASCII)[-150:]
    return f"{RECORDING}-{call.order:05d}-{shown}" + f"-step{call.step}" * bool(call.step)
