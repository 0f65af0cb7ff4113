"""The delta rules of transformers and flash-linear-attention (FLA).

They are plain Python functions, which PyTorch does not report. So while a recording runs, each is
wrapped wherever a Python module or an `nn.Module` holds it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from torch.nn.modules.module import register_module_forward_pre_hook

from npu_runner.capture.calls import Recorded, Values
from npu_runner.capture.recorder import Follower, Function
from npu_runner.ops.delta_rule import DELTA_RULE
from npu_runner.worker import require

NAMES = {
    *(
        f"{form}_{x}"
        for form in ("chunk", "fused_recurrent")
        for x in ("gated_delta_rule", "gdn", "kda")
    ),
    *(
        f"{prefix}{form}_gated_delta_rule"
        for prefix in ("", "torch_", "naive_")
        for form in ("chunk", "recurrent")
    ),
    *(f"naive_{form}_kda" for form in ("chunk", "recurrent")),
    *(f"{form}_kimi_delta_attention" for form in ("chunk", "recurrent")),
}
_PACKAGES = ("fla.", "transformers.")  # vLLM's copies have these names and other contracts
_OF_TRANSFORMERS = (
    "query",
    "key",
    "value",
    "g",
    "beta",
    "initial_state",
    "cu_seqlens",
    "use_qk_l2norm_in_kernel",
)
_OURS = {"query": "q", "key": "k", "value": "v", "transpose_state_layout": "state_v_first"}


class FunctionFollower(Follower):
    _thread: int | None = None  # whose calls are recorded; none within such a call

    def start(self, undo: contextlib.ExitStack) -> None:
        self._undo, self._thread = undo, threading.get_ident()
        undo.callback(setattr, self, "_thread", None)
        undo.enter_context(register_module_forward_pre_hook(self._enter))
        for module in list(sys.modules.values()):
            if type(module) is types.ModuleType:  # a lazy one would load on being looked at
                self._patch(vars(module))

    def _enter(self, module: Module, _: object) -> None:
        """It may have been imported after the recording began."""
        if self._thread == threading.get_ident():
            self._patch(vars(module))
            self._patch(getattr(sys.modules.get(type(module).__module__), "__dict__", {}))

    def _patch(self, names: dict[str, Any]) -> None:
        for key, function in list(names.items()):
            is_alias = key not in NAMES and type(function) is types.FunctionType
            if (name := function.__name__ if is_alias else key) not in NAMES:
                continue
            is_known = str(getattr(function, "__module__", "")).startswith(_PACKAGES)
            if is_known and getattr(function, "follower", None) is not self:
                names[key] = self._wrapped(name, function)
                self._undo.callback(names.__setitem__, key, function)

    def _wrapped(self, name: str, function: Function) -> Function:
        @functools.wraps(function, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            recorder, thread = self.recorder, self._thread
            if thread != threading.get_ident() or recorder.is_idle:
                return function(*args, **kwargs)
            recorder.flush()
            given, start = None, len(recorder.census.running)
            with recorder.attempt(name):
                given = _named(function, args, kwargs)
            self._thread = None
            try:
                result: Any = function(*args, **kwargs)
            finally:
                self._thread = thread
            if given is not None:
                site = recorder.site(DELTA_RULE.name, name, recorder.census.running[start:])
                recorder.keep(site, given["device"], lambda: _read(given, *result[:2]))
            return result

        vars(wrapper)["follower"] = self
        return wrapper


def _named(function: Function, args: Any, kwargs: Values) -> Values:
    """The arguments that are not None, by FLA's names, as they are before the call."""
    named = dict(inspect.signature(function).bind(*args, **kwargs).arguments)
    others, unnamed = named.pop("kwargs", {}), named.pop("args", ())
    # The package `kernels` puts a function inside an `nn.Module`, which hides its signature.
    require(len(unnamed) <= 5, "it was given more than its five tensors by position")
    named.update(zip(DELTA_RULE.positional, unnamed))
    if function.__module__.startswith("transformers."):  # it is handed all the model's keywords
        others = {name: others.get(name) for name in _OF_TRANSFORMERS}
    given = {_OURS.get(name, name): x for name, x in (others | named).items() if x is not None}
    if "initial_state" in given:
        given["initial_state"] = given["initial_state"].clone()
    return given | {"device": given["q"].device}


def _read(given: Values, out: Tensor, last: Tensor | None) -> Recorded:
    require("gv" not in given, "it decays the value channels")
    require("cp_context" not in given, "its sequences are split between devices")
    require(not given.get("head_first"), "it has head_first")
    case: Values = {
        name: given[name] for name in ("q", "k", "v", "g", "gk", "beta") if name in given
    }
    if given.get("use_gate_in_kernel"):
        case["g"] = _gate(given)
    if given.get("use_beta_sigmoid_in_kernel"):
        case["beta"] = case["beta"].float().sigmoid() * (2 if given.get("allow_neg_eigval") else 1)
    if "cu_seqlens" in given:
        end = int(given["cu_seqlens"][-1])
        case = {name: x[0, :end] for name, x in case.items()}
        out, case["cu_seqlens_q"] = out[0, :end], given["cu_seqlens"]
    first = given.get("initial_state")
    if given.get("state_v_first"):
        first, last = (None if x is None else x.mT for x in (first, last))
    case |= {"initial_state": first, "scale": given.get("scale")}
    return recorded(case | {"normalize_qk": bool(given.get("use_qk_l2norm_in_kernel"))}, out, last)


def _gate(given: Values) -> Tensor:
    """The log of the decay, where the kernel is given what it is made from."""
    x = given["g"].float()
    x = x + given["dt_bias"].view(x.shape[2:]) if "dt_bias" in given else x
    rate = given["A_log"].float().exp().view(-1, *[1] * (x.ndim - 3)) if "A_log" in given else 1
    if "lower_bound" in given:
        return given["lower_bound"] * torch.sigmoid(rate * x)
    return -rate * functional.softplus(x)


def recorded(case: Values, out: Tensor, last: Tensor | None) -> Recorded:
    """In the signature's dtypes. `case` may lack g and beta, and have KDA's decay as `gk`."""
    case, v = dict(case), case["v"]
    require(case["q"].dtype == case["k"].dtype == v.dtype, "q, k and v differ in dtype")
    ones = torch.ones_like(v[..., 0])
    g, beta = case.get("g", 0 * ones).float(), case.get("beta", ones)
    require(beta.shape == ones.shape, "its beta is not one number for each token and value head")
    case["g"] = g[..., None] + case.pop("gk").float() if "gk" in case else g
    case["beta"] = beta if beta.dtype == v.dtype else beta.float()
    if case["initial_state"] is not None:
        case["initial_state"] = case["initial_state"].float()
    if "cu_seqlens_q" in case:
        case |= {"layout": "TND", "cu_seqlens_q": case["cu_seqlens_q"].int()}
    outputs = {"out": out, "state": None if last is None else last.float()}
    summary = {"tokens": v.shape[:-2].numel()}
    arguments = case | {"return_state": last is not None}
    return Recorded(DELTA_RULE.name, arguments, outputs, summary=summary)
