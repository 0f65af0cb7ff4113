"""The `ascend` backend: it picks the op by chip, and says what it did to fit a case to it."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from npu_runner.ascend import c_ops
from npu_runner.ascend.acl import Runtime
from npu_runner.ascend.device import TorchDevice
from npu_runner.ascend.errors import cann_text, is_refusal
from npu_runner.ascend.launch import measure
from npu_runner.ascend.repack import Repacking, require
from npu_runner.core.signature import Arguments
from npu_runner.core.tensors import Arrays
from npu_runner.ops.attention import RUNNER_ATTENTION
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.ops.custom import ATEN_OP, CUSTOM_OP
from npu_runner.ops.router import BASIC_ROUTER
from npu_runner.store import Case
from npu_runner.worker import DeviceLost, Result, Settings, Unavailable, Unsupported, check_takes

PLAIN_OPS = {"top_k": ("x", "k"), "matmul": ("a", "b")}
OPS = {
    "flash": "aclnnFlashAttn",
    "infer": "npu_fused_infer_attention_score_v2",
    "fusion": "npu_fusion_attention",
}
# The first of a chip's ops that takes a case runs it.
OPS_BY_FAMILY = {
    "950": ("flash", "infer", "fusion"),
    "910B": ("infer", "fusion"),
    "A3": ("infer", "fusion"),
}
CHOICES = {"op": ("auto", *OPS), "abi": c_ops.ABIS, "timer": ("profiler", "events")}
TAKES = {
    **dict.fromkeys(("attention", "latent_attention"), RUNNER_ATTENTION),
    "router": BASIC_ROUTER,
    **PLAIN_OPS,
}


def attention_call(arguments: Arguments) -> AttentionCall:
    """The call, checked: Ascend's ops trust lengths and tables."""
    call = AttentionCall(arguments).checked()
    require(not np.any(call["dlse"]), "Ascend's gradient ops take no gradient of the LSE (dlse)")
    require(
        call["q"].size and call["k"].size and call.batch,
        "Ascend's attention ops take no empty tensor",
    )
    require(
        "dout" not in call or (not call.keys.paged and call["dout"].dtype == call["q"].dtype),
        "Ascend's gradient ops need unpaged k and v, and dout in q's dtype",
    )
    return call.but(dlse=None)


class AscendBackend:
    """Options: `device=N`; `op=` one of OPS; `timer=events`; `abi=`, to use ctypes."""

    def __init__(self, settings: Settings) -> None:
        self.settings, options = settings, _checked(settings.options)
        self._abi, index = options.get("abi"), int(options.get("device", 0))
        chosen = options.get("op", "auto")
        self._card: Any
        self._ops: tuple[str, ...] = ("flash",)
        if self._abi:
            if chosen not in ("auto", "flash"):
                raise Unavailable(f"op={chosen} needs torch_npu; leave out abi=")
            self._card = Runtime(index)
            if "950" not in self._card.name and "910_95" not in self._card.name:
                raise Unavailable(f"abi= calls aclnnFlashAttn, which {self._card.name} lacks")
        else:
            self._card = TorchDevice(index, profile=options.get("timer") != "events")
            self._torch_ops = importlib.import_module("npu_runner.ascend.torch_ops")
            self._ops = OPS_BY_FAMILY[self._card.family] if chosen == "auto" else (chosen,)
        self.device, self.versions = self._card.name, self._card.versions

    def run(self, case: Case, inputs: Arrays) -> Result:
        if ATEN_OP not in case.params:
            check_takes(case, TAKES, "the ascend backend")
        try:
            self._card.reset_peak()
            steps = dict.fromkeys(("attention", "latent_attention"), self._attention)
            steps |= dict.fromkeys((*PLAIN_OPS, CUSTOM_OP), self._plain)
            return (steps | {"router": self._router})[case.op](case, inputs)
        except RuntimeError as error:
            self._check_alive(error)
            raise RuntimeError(cann_text(error)) from error

    def _check_alive(self, error: RuntimeError) -> None:
        try:
            self._card.synchronize()
        except RuntimeError:
            raise DeviceLost(cann_text(error)) from error

    def _attention(self, case: Case, inputs: Arrays) -> Result:
        attention = attention_call({**case.params, **inputs})
        if not self._abi:
            self._card.set_deterministic(bool(attention["deterministic"]) and case.grad)
        refusals: list[str] = []
        failure: type[Exception] = Unsupported
        for op in self._ops:
            work = Repacking(attention)
            try:
                with contextlib.ExitStack() as handles:
                    if self._abi:
                        launch = c_ops.launch_flash(self._card, work, self._abi, handles)
                    else:
                        launch = getattr(self._torch_ops, f"launch_{op}")(self._card, work)
                    result = measure(self._card, launch, self.settings, work.restore)
            except Unsupported as refusal:
                refusals.append(f"not {OPS[op]}: {refusal}")
            except RuntimeError as error:
                if not is_refusal(error):
                    raise
                self._check_alive(error)
                self._card.reset_peak()
                refusals.append(f"CANN refused {OPS[op]}: {cann_text(error)}")
                failure = RuntimeError
            else:
                return dataclasses.replace(result, notes=[*refusals, *work.notes])
        raise failure("; ".join(refusals))

    def _plain(self, case: Case, inputs: Arrays) -> Result:
        if self._abi:
            raise Unsupported(f"{case.op} needs torch_npu; run it without abi=")
        self._card.set_deterministic(False)
        return measure(self._card, self._torch_ops.launch_plain(case, inputs), self.settings)

    def _router(self, case: Case, inputs: Arrays) -> Result:
        if self._abi:
            raise Unsupported("the router needs torch_npu; run it without abi=")
        self._card.set_deterministic(False)
        try:
            launch = self._torch_ops.launch_router(self._card, case, inputs)
        except Unsupported as refusal:
            raise Unsupported(f"not npu_moe_gating_top_k: {refusal}") from None
        note = "the op chose the experts from float32 logits; torch computed the weights"
        return dataclasses.replace(measure(self._card, launch, self.settings), notes=[note])


def _checked(options: Mapping[str, str]) -> Mapping[str, str]:
    """Options that are not ours are left alone: a sweep gives the same ones to every backend."""
    for name, allowed in CHOICES.items():
        if options.get(name, allowed[0]) not in allowed:
            raise Unavailable(
                f"there is no {name}={options[name]}; use one of {', '.join(allowed)}"
            )
    if not options.get("device", "0").isdecimal():
        raise Unavailable(f"device={options['device']} must be a whole number, 0 or more")
    return options
