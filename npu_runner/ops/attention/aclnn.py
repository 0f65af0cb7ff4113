"""aclnnFlashAttnMetadata and aclnnFlashAttn through ctypes. Needs no torch.

The two have had four argument lists under the same symbol names, so the user states which.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from ctypes import c_bool, c_char_p, c_double, c_int64, c_void_p

import numpy as np

from npu_runner.ascend.acl import Runtime, Tensor
from npu_runner.ascend.launch import Attempt, Keywords, Launch
from npu_runner.core.tensors import Arrays
from npu_runner.ops.attention import RUNNER_ATTENTION
from npu_runner.ops.attention.cann import flash
from npu_runner.ops.attention.cann.repack import Repacking, checked
from npu_runner.store import Case
from npu_runner.worker import Settings, Unavailable, check_takes, require

ABIS = ("A", "A2", "B", "C")  # in order of age, which is also how they compare
_LENGTHS = ("cu_seqlens_q", "cu_seqlens_kv", "seqused_q", "seqused_kv")
_MASK = ("mask_mode", "win_left", "win_right")
_LONGEST = ("max_seqlen_q", "max_seqlen_kv")
_LAYOUTS = ("layout_q", "layout_kv", "layout_out")
# Variant C's lists, up to the workspace size and the executor.
_METADATA_ORDER = (
    *(*_LENGTHS, "batch_size", *_LONGEST, "num_heads_q", "num_heads_kv", "head_dim", "head_dim_v"),
    *(*_MASK, *_LAYOUTS, "is_grad_enabled", "dropout_p", "metadata"),
)
_ATTENTION_ORDER = (
    *("q", "k", "v", "block_table", *_LENGTHS, "sinks", "attn_mask", "metadata", "seed", "offset"),
    *("softmax_scale", *_MASK, *_LONGEST, *_LAYOUTS, "return_softmax_lse", "dropout_p"),
    *("out", "lse"),
)
_ADDED_IN = {"head_dim_v": "A2", "is_grad_enabled": "B"}
_ADDED_IN |= dict.fromkeys(("dropout_p", "seed", "offset"), "C")
_DEFAULTS = {"head_dim_v": -1, "is_grad_enabled": False, "dropout_p": 0.0}  # a tensor's is NULL
_FIRST_CORES = 36 + 72  # what the first builds assume


def abi_with(parameters: Collection[str]) -> str:
    """The variant behind a Python entry that has these parameters."""
    return max(_ADDED_IN.get(name, "A") for name in parameters)


def metadata_words(abi: str, cores: int, batch: int, heads_kv: int) -> int:
    words = 16 * (1 + max(cores, _FIRST_CORES) * batch * heads_kv)
    if abi == "C":
        words += 930 + 32 * batch
    return words + -words % 4096


def _as_c(name: str, value: Tensor | str | float | None) -> object:
    if value is None or isinstance(value, Tensor):
        return value.handle if value else c_void_p()
    if isinstance(value, str):
        return c_char_p(value.encode())
    if name == "is_grad_enabled":
        return c_bool(value)
    return c_double(value) if isinstance(value, float) else c_int64(value)


def _in_order(order: tuple[str, ...], abi: str, keywords: Keywords) -> list[object]:
    values = {**_DEFAULTS, **keywords}
    return [_as_c(name, values.get(name)) for name in order if _ADDED_IN.get(name, "A") <= abi]


def attempts(case: Case, inputs: Arrays, runtime: Runtime, settings: Settings) -> Iterator[Attempt]:
    abi = settings.choice("abi", ABIS)
    if (chosen := settings.options.get("op", "auto")) not in ("auto", "flash"):
        raise Unavailable(f"op={chosen} needs torch_npu; leave out abi=")
    if "950" not in runtime.name and "910_95" not in runtime.name:
        raise Unavailable(f"abi= calls aclnnFlashAttn, which {runtime.name} lacks")
    check_takes(case, {case.op: RUNNER_ATTENTION}, "the ascend backend")
    work = Repacking(checked(case.params | inputs))

    def launch() -> Launch:
        with contextlib.ExitStack() as handles:
            return work.around(_launch(runtime, work, abi, handles))

    yield "aclnnFlashAttn", launch


def _launch(runtime: Runtime, work: Repacking, abi: str, handles: contextlib.ExitStack) -> Launch:
    """Its tensors join `handles`, which the launch takes over."""
    require("dout" not in work.call, "its gradient op needs cann_ops_transformer, not ctypes")
    planning, attention = flash.arguments(work, has_head_dim_v=abi != "A")
    call = work.call
    rows = (call.heads, call.queries.page_size)
    sizes = {"B": call.batch, "N": call.heads, "D": work.dims[1]}
    outputs = {
        "out": np.zeros(
            [sizes.get(axis, call.queries.page_size) for axis in call.layout_out], call["q"].dtype
        ),
        "metadata": np.zeros(
            metadata_words(abi, runtime.cores(), call.batch, call.kv_heads), np.int32
        ),
    }
    if call["return_lse"]:
        outputs["lse"] = np.zeros(
            rows if call.layout_out == "TND" else (call.batch, *rows), np.float32
        )
    keywords = {
        name: handles.enter_context(runtime.tensor(x)) if isinstance(x, np.ndarray) else x
        for name, x in {**planning, **attention, **outputs}.items()
    }
    planning_arguments = _in_order(_METADATA_ORDER, abi, keywords)
    attention_arguments = _in_order(_ATTENTION_ORDER, abi, keywords)

    def plan() -> None:
        runtime.run("aclnnFlashAttnMetadata", planning_arguments)

    plan()
    return Launch(
        f"aclnnFlashAttnMetadata, aclnnFlashAttn (ctypes, ABI {abi})",
        lambda: runtime.run("aclnnFlashAttn", attention_arguments),
        lambda _: {name: runtime.download(keywords[name]) for name in outputs},
        {"metadata": plan},
        details={"abi": abi},
        handles=handles.pop_all(),
    )
