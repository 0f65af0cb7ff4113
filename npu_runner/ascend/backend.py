"""The `ascend` backend: it tries an op's vendor calls in turn, and says why each was passed over.

An op's `ascend` module has `attempts(case, inputs, card, settings)`, which yields them; its `aclnn`
module has the same for the C library alone. An op with neither runs its PyTorch call on the card.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from npu_runner import ops
from npu_runner.ascend.acl import Runtime
from npu_runner.ascend.device import TorchDevice
from npu_runner.ascend.errors import cann_text, is_refusal
from npu_runner.ascend.launch import Attempt, Launch, measure
from npu_runner.core.tensors import Arrays
from npu_runner.store import Case
from npu_runner.worker import DeviceLost, Result, Settings, Unavailable, Unsupported, require


class AscendBackend:
    """Options: `device=N`; `timer=events`; `abi=`, to use ctypes; and those of the ops."""

    def __init__(self, settings: Settings) -> None:
        self.settings, index = settings, settings.options.get("device", "0")
        profile = settings.choice("timer", ("profiler", "events")) == "profiler"
        if not index.isdecimal():
            raise Unavailable(f"device={index} must be a whole number, 0 or more")
        self._card = (
            Runtime(int(index)) if "abi" in settings.options else TorchDevice(int(index), profile)
        )
        self.device, self.versions = self._card.name, self._card.versions

    def run(self, case: Case, inputs: Arrays) -> Result:
        try:
            return self._first_taken(self._attempts(case, inputs))
        except RuntimeError as error:
            self._check_alive(error)
            raise RuntimeError(cann_text(error)) from error

    def _attempts(self, case: Case, inputs: Arrays) -> Iterable[Attempt]:
        card = self._card
        if module := ops.part(case.op, "ascend" if isinstance(card, TorchDevice) else "aclnn"):
            attempts = module.attempts(case, inputs, card, self.settings)
        else:
            require(isinstance(card, TorchDevice), f"{case.op} needs torch_npu; leave out abi=")
            attempts = [("PyTorch's call", lambda: self._through_pytorch(case, inputs))]
        if isinstance(card, TorchDevice):
            card.set_deterministic(bool(case.params.get("deterministic")) and case.grad)
        return attempts

    def _through_pytorch(self, case: Case, inputs: Arrays) -> Launch:
        from npu_runner.pytorch import calls, convert  # with abi=, there may be no torch

        assert isinstance(self._card, TorchDevice)
        call, op_called, notes = calls.prepare(case, inputs, self._card.target, self.settings)
        return Launch(op_called, call, convert.download, notes=notes)

    def _first_taken(self, attempts: Iterable[Attempt]) -> Result:
        refusals: list[str] = []
        failure: type[Exception] = Unsupported
        for name, make_launch in attempts:
            self._card.reset_peak()
            try:
                with (launch := make_launch()).handles:
                    result = measure(self._card, launch, self.settings)
            except Unsupported as refusal:
                refusals.append(f"not {name}: {refusal}")
            except RuntimeError as error:
                if not is_refusal(error):
                    raise
                self._check_alive(error)
                refusals.append(f"CANN refused {name}: {cann_text(error)}")
                failure = RuntimeError
            else:
                return dataclasses.replace(result, notes=[*refusals, *result.notes])
        raise failure("; ".join(refusals))

    def _check_alive(self, error: RuntimeError) -> None:
        try:
            self._card.synchronize()
        except RuntimeError:
            raise DeviceLost(cann_text(error)) from error
