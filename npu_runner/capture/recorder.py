"""Catches the calls, however the model imported them, and stores each with its output."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from npu_runner.ascend import device
from npu_runner.ascend.backend import attention_call
from npu_runner.ascend.repack import Repacking, require
from npu_runner.capture import calls
from npu_runner.core.call import AttentionCall
from npu_runner.pytorch.convert import to_numpy
from npu_runner.store import Run, Store, StoreError, check_name
from npu_runner.worker import one_line

SDPA = "scaled_dot_product_attention"
READERS: dict[str, Callable[..., calls.Recorded]] = {
    SDPA: calls.sdpa,
    "flash_attn": calls.flash_attn,
    "npu_fusion_attention": calls.fusion,
    "npu_fused_infer_attention_score": calls.infer_v1,
    "npu_fused_infer_attention_score_v2": calls.infer,
    "npu_moe_gating_top_k": calls.gating,
}
_OTHER_OPS = re.compile(r"npu_\w*(attention|moe_gating)\w*")
_BUFFERS = ("out", "workspace")  # of an op's `.out` form
_SDPA_ORDER = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale")
_DTYPES = ("float16", "bfloat16", "float32")
_MAX_HEAD_DIM = 256


class Recorder(TorchFunctionMode):
    """`cases` names what was stored. `skipped` holds (op, reason) for each call that was not."""

    def __init__(
        self, store: Store | str | os.PathLike[str], prefix: str, limit: int | None
    ) -> None:
        super().__init__()
        if limit is not None and not (isinstance(limit, int) and limit >= 0):
            raise ValueError(f"limit={limit!r} must be an int, 0 or more, or None for every call")
        self.store = store if isinstance(store, Store) else Store(store)
        self.cases: list[str] = []
        self.skipped: list[tuple[str, str]] = []
        self._prefix, self._limit, self._number = check_name(prefix), limit, 0
        try:
            self.store.root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(
                f"cannot make the store {self.store.root}: {error.strerror}"
            ) from error

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: calls.Values | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is functional.multi_head_attention_forward:
            with self._watching_sdpa():
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        op = getattr(func, "__name__", "").partition(".")[0]
        is_wanted = op in READERS or _OTHER_OPS.fullmatch(op)
        if is_wanted and (self._limit is None or len(self.cases) < self._limit):
            try:
                require(op in READERS, f"only {', '.join(READERS)} can be")
                self._record(op, _named(op, func, args, kwargs), result)
            except Exception as error:  # the model must go on, whatever became of the record
                self._skip(op, one_line(error))
        return result

    @contextlib.contextmanager
    def _watching_sdpa(self) -> Iterator[None]:
        """A mode sees nothing of what happens inside a function that it was handed."""
        original = functional.scaled_dot_product_attention
        functional.scaled_dot_product_attention = lambda *args, **kwargs: self.__torch_function__(
            original, (), args, kwargs
        )
        try:
            yield
        finally:
            functional.scaled_dot_product_attention = original

    def _skip(self, op: str, reason: str) -> None:
        if (op, reason) not in self.skipped:
            warnings.warn(f"a call of {op} was not recorded: {reason}", stacklevel=3)
        self.skipped.append((op, reason))

    def _record(self, op: str, arguments: calls.Values, result: Any) -> None:
        out = result if op == SDPA else result[0]
        if op == SDPA:  # under autocast, it casts its inputs first
            arguments.update({name: arguments[name].to(out.dtype) for name in _SDPA_ORDER[:3]})
        given = {name: _on_host(value) for name, value in arguments.items() if value is not None}
        results = to_numpy(out) if op == SDPA else [_on_host(value) for value in result]
        case, outputs = (
            {name: value for name, value in values.items() if value is not None}
            for values in READERS[op](given, results)
        )
        kind = "router" if "logits" in case else "attention"
        if kind == "attention":
            case, outputs = _as_attention_case(case, outputs)
        tensors = {name: x for name, x in case.items() if isinstance(x, np.ndarray)}
        params = {name: x for name, x in case.items() if name not in tensors}
        source = {"kind": "recorded", "call": op}
        stored = self.store.write_case(self._claim_name(), kind, params, tensors, source)
        self.store.write_run(stored, _run(op, out.device), outputs)
        self.cases.append(stored.name)

    def _claim_name(self) -> str:
        """Making the folder keeps earlier recordings, and those of other ranks, from being lost."""
        while True:
            name = f"{self._prefix}-{self._number:04}"
            self._number += 1
            with contextlib.suppress(FileExistsError):
                self.store.case_dir(name).mkdir()
                return name


def _named(op: str, func: Any, args: Sequence[object], kwargs: calls.Values) -> calls.Values:
    if op == SDPA:
        return {**dict(zip(_SDPA_ORDER, args)), **kwargs}
    schema = getattr(func, "default", func)._schema
    given = {**{argument.name: x for argument, x in zip(schema.arguments, args)}, **kwargs}
    return {name: x for name, x in given.items() if name not in _BUFFERS}


def _on_host(value: object) -> object:
    return to_numpy(value) if isinstance(value, torch.Tensor) else value


def _as_attention_case(case: calls.Values, outputs: calls.Values) -> calls.Recorded:
    """Checks the case, drops the cache's unused blocks, and gives the outputs our conventions."""
    case["return_lse"] = "lse" in outputs
    call = AttentionCall(case)
    require(call.heads % call.kv_heads == 0, "it broadcasts the query over the heads")
    work, keys, k = Repacking(attention_call(case)), call.keys, call["k"]
    require(call.dtype in _DTYPES and k.dtype == call["q"].dtype, f"its keys are {k.dtype}")
    require(max(work.dims) <= _MAX_HEAD_DIM, f"its head dims, {work.dims}, exceed {_MAX_HEAD_DIM}")
    if keys.paged and keys.used_entries.any():
        used = np.unique(keys.table[keys.used_entries])
        table = np.where(keys.used_entries, np.searchsorted(used, keys.table), 0)
        case = {**case, **call.take("P", used), "block_table": table.astype(np.int32)}
    return case, work.restore(outputs)


def _run(op: str, where: torch.device) -> Run:
    versions, name = {"torch": str(torch.__version__)}, where.type.upper()
    if where.type in ("npu", "cuda"):
        name = getattr(torch, where.type).get_device_name(where)
    if where.type == "npu":
        versions.update(torch_npu=sys.modules["torch_npu"].__version__, cann=device.cann_version())
    return Run(f"recorded-{where.type}", "ok", device=name, versions=versions, op_called=op)
