"""How a recording finds an expert layer: a module of transformers, or a chain of Ascend's ops."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from npu_runner.capture.calls import Call, Recorded, tensors_in
from npu_runner.capture.modules import Frame
from npu_runner.capture.recorder import Follower, Function, Recorder
from npu_runner.capture.work import Work
from npu_runner.core.tensors import SKETCH, sketch_signs
from npu_runner.ops.grouped_matmul import recording as grouped
from npu_runner.ops.moe import MOE
from npu_runner.ops.moe.recording import chain, modules
from npu_runner.worker import require

MOST_WHOLE = 2**26  # bytes of weights, up to which a case keeps the experts that got no token


class ExpertsFollower(Follower):
    _chain: chain.Chain | None = None

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder)
        self._work: list[Work] = []
        # A module's case holds its weights, so its matmuls are stored again only on request.
        self._wants_matmuls = any("grouped_m" in str(name) for name in recorder.named)

    def claims(self, name: str, function: Function) -> bool:
        if self._follows(name):
            return True
        inside = (modules.holds_experts(frame.module) for frame in self.recorder.modules.frames)
        return name in grouped.READERS and not self._wants_matmuls and any(inside)

    def _follows(self, name: str) -> bool:
        return name in chain.DISPATCHES or (self._chain is not None and name in chain.STEPS)

    def wrap(self, name: str, function: Function) -> Function:
        return functools.partial(self._call, name, function) if self._follows(name) else function

    def _call(self, name: str, function: Function, /, *args: object, **kwargs: object) -> object:
        recorder, work = self.recorder, self.recorder.work
        recorder.flush()
        call = Call(name, function, args, kwargs, function(*args, **kwargs))
        with recorder.attempt(name):
            where = next(tensors_in([*args, *kwargs.values()])).device
            if name in grouped.READERS and not call.named().get("bias"):
                site = recorder.site("grouped_matmul", name, [work])
                recorder.keep(site, where, lambda: grouped.READERS[name](call))
            if name in chain.DISPATCHES:
                self._chain, self._work = chain.Chain(), []
            layer = self._chain
            assert layer is not None
            self._work.append(work)
            layer.see(call)
            if name == chain.COMBINE:
                site, self._chain = recorder.site("moe", layer.called, self._work), None
                recorder.keep(site, where, lambda: self._stored_form(layer.read()))
        return call.result

    def leave(self, frame: Frame, args: Sequence[object], result: object) -> None:
        if modules.holds_experts(module := frame.module):
            site = self.recorder.site("moe", type(module).__name__, self.recorder.census.running)
            where = next(tensors_in([result])).device
            self.recorder.keep(
                site, where, lambda: self._stored_form(modules.read(module, args, result))
            )

    def _stored_form(self, call: Recorded) -> Recorded:
        if not self.recorder.copies_weights:
            return _sketched(call)
        return _tidied(call)._replace(weights=("w_in", "w_out"))


def _tidied(call: Recorded) -> Recorded:
    """In the signature's dtypes. A decode step reads few experts, and only those are kept."""
    case, source = dict(call.arguments), {}
    indices, count = case["indices"].int(), len(case["w_in"])
    used = indices[(is_taken := (indices >= 0) & (indices < count))].unique()
    if case["w_in"].nbytes + case["w_out"].nbytes > MOST_WHOLE and 0 < len(used) < count:
        by_expert = [n for n in MOE.tensors if n in case and str(MOE.row(n).axes)[0] == "E"]
        case |= {name: case[name][used.long()] for name in by_expert}
        indices = (indices[..., None] > used).sum(-1).int().where(is_taken, -1)
        source["experts"] = used.tolist()
    for name in case.keys() & {"weights", "b_in", "b_out"}:
        case[name] = case[name] if case[name].dtype == case["x"].dtype else case[name].float()
    summary = {"tokens": len(indices)}
    return call._replace(arguments=case | {"indices": indices}, source=source, summary=summary)


def _sketched(call: Recorded) -> Recorded:
    """A few tokens, each as a channel of its own. That keeps their gates and ups exactly."""
    case, out = dict(call.arguments), call.outputs["out"]
    require(case["w_in"].is_floating_point(), "its weights are quantised")
    rows = sorted({i * len(out) // SKETCH for i in range(SKETCH)})
    signs, x = torch.from_numpy(sketch_signs(out.shape[1])).to(out).T, case["x"][rows]
    case["x"] = torch.eye(len(rows), SKETCH).to(x)
    case["w_in"], case["w_out"] = case["x"].T @ x @ case["w_in"], case["w_out"] @ signs
    case |= {name: case[name][rows] for name in ("weights", "indices")}
    case |= {name: case[name] @ signs for name in case.keys() & {"b_out"}}
    places = call.source.get("rows", range(len(out)))  # in the module's own result
    call = _tidied(call._replace(arguments=case, outputs={"out": out[rows] @ signs}))
    return call._replace(source={**call.source, "sketched_rows": [places[i] for i in rows]})


UNREAD = r"moe_(init_routing|finalize_routing|token_(un)?permute|distribute)|dispatch_ffn"
FOLLOWER = ExpertsFollower
