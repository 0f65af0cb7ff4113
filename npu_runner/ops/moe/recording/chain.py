"""Ascend's ops from a dispatch to its combine, each taking the last one's rows, as one case."""

from __future__ import annotations

import torch
from torch import Tensor

from npu_runner.capture.calls import Call, Recorded, Values, schema_of, storage_of
from npu_runner.ops.grouped_matmul import recording as grouped
from npu_runner.ops.moe.recording.modules import gate_first
from npu_runner.worker import Unsupported, require

DISPATCHES = ("npu_moe_init_routing_v2", "npu_moe_init_routing_custom")
COMBINE = "npu_moe_token_unpermute"
_PRODUCT, _QUANTISE = "npu_grouped_matmul", "npu_dynamic_quant"
_DEQUANTISE = "npu_dequant_swiglu_quant"
_FUSED = (
    *(f"npu_grouped_matmul_swiglu_quant{x}" for x in ("", "_v2")),
    *(f"grouped_matmul_swiglu_quant{x}" for x in ("", "_weight_nz", "_weight_nz_tensor_list")),
)
_ACTIVATIONS = ("npu_swiglu", "npu_clipped_swiglu", "npu_swiglu_quant", _DEQUANTISE, *_FUSED)
STEPS = (_PRODUCT, *_ACTIVATIONS, _QUANTISE, COMBINE)
# No case can express these.
_MORE = ("smooth_scale", "smooth_scales", "quant_scale", "quant_offset", "offsets", "dst_type")


class Chain:
    def __init__(self) -> None:
        self._case: Values = {}
        self._names: list[str] = []
        self._steps, self._refusal = "", ""  # w for a product, and a for an activation
        self._rows: Tensor | None = None
        self._copy = torch.empty(0)  # inference mode counts no writes, so only this shows one

    @property
    def called(self) -> str:
        return ", ".join(self._names)

    def see(self, call: Call) -> None:
        """An op that takes other rows, such as a shared expert's, is no part of the layer."""
        schema = schema_of(call.function).arguments
        defaults = {x.name: x.default_value for x in schema if x.default_value is not None}
        given = defaults | call.named()
        rows = given[schema[0].name]
        rows = rows if isinstance(rows, Tensor) else rows[0]
        if self._refusal or not (call.name in DISPATCHES or self._continues(rows)):
            return
        self._names.append(call.name)
        try:
            for name in given.keys() & _MORE:
                require(given[name] == torch.int8, f"its {call.name} takes {name}")
            self._read(call, given)
        except Unsupported as refusal:
            self._refusal = str(refusal)
        self._rows = call.result if isinstance(call.result, Tensor) else call.result[0]
        self._copy = self._rows.clone()

    def read(self) -> Recorded:
        require(not self._refusal, self._refusal)
        is_whole = self._names[-1] == COMBINE and self._steps == "waw"
        require(is_whole, f"an op that the recorder does not know follows its {self._names[-1]}")
        case = self._case | {"x": self._case["x"].to(self._rows)}
        return Recorded("moe", case, {"out": self._rows})

    def _continues(self, rows: Tensor) -> bool:
        last = self._rows
        if last is None or (storage_of(rows), rows.shape) != (storage_of(last), last.shape):
            return False
        # Idle rows may be NaN.
        return bool(((rows == self._copy) | (self._copy != self._copy)).all())

    def _read(self, call: Call, given: Values) -> None:
        case, name = self._case, call.name
        if name.endswith(("quant", "quant_v2", "nz", "list")) or given.get("quant_mode") == 1:
            case["w8a8"] = True
        if name in DISPATCHES:
            require(not given["drop_pad_mode"], "it drops the tokens past an expert's capacity")
            x = given["x"].clone()
            if x.dtype == torch.int8 and given["quant_mode"] == -1 and "scale" in given:
                # Under sequence parallelism the tokens are rounded before they are gathered.
                x, case["w8a8"] = x * given.pop("scale").reshape(-1, 1), True
            is_plain = given["quant_mode"] in (-1, 1) and given.keys().isdisjoint(
                ("scale", "offset")
            )
            require(is_plain and x.is_floating_point(), "it quantises other than by rows to int8")
            first = (given["active_expert_range"] or [0])[0]
            case |= {"x": x, "indices": given["expert_idx"] - first}
        elif name == _PRODUCT:
            side = "out" if self._steps else "in"
            case[f"w_{side}"], scale = grouped.matrices(given)
            case |= {} if scale is None else {f"w_{side}_scale": scale}
            if bias := given.get("bias"):
                require(bias[0].is_floating_point(), "its bias is added before the scales")
                case[f"b_{side}"] = torch.cat(bias).reshape(len(case[f"w_{side}"]), -1)
            self._steps += "w"
        elif name in _ACTIVATIONS:
            self._activate(call, given)
        elif name == COMBINE:
            require("probs" in given, "its combine has no weights")
            case["weights"] = given["probs"].reshape(case["indices"].shape)

    def _activate(self, call: Call, given: Values) -> None:
        case, name = self._case, call.name
        if name in _FUSED:
            case["w_in"], self._steps = grouped.stacked(given["weight"]), self._steps + "w"
            require(case["w_in"].dtype == torch.int8, "its weights are not int8")
        require(self._steps == "w", f"its {name} does not follow the first grouped matmul")
        self._steps += "a"
        for key in ("bias", "offset"):
            require(not isinstance(given.get(key), Tensor), f"its {name} takes {key}")
        if "weight_scale" in given:
            case["w_in_scale"] = grouped.scale_of(case["w_in"], given["weight_scale"])
        if "activate_left" in given:
            require(given["quant_mode"] == 1, f"its {name} quantises by a fixed scale")
        form, interleaved = (None, given.get("swiglu_limit"), None), given.get("interleaved", False)
        if name == "npu_clipped_swiglu":
            form = given["alpha"], given["limit"], given["bias"]
        elif mode := given.get("swiglu_mode"):
            require(given["activate_left"], f"which half its {name} clips as the gate is not known")
            form = given["glu_alpha"], given["clamp_limit"], given["glu_bias"]
            # vllm-ascend's op of this name has halves in both modes.
            interleaved = mode == 1 and "_C_ascend" not in str(call.function)
        case |= {n: x for n, x in zip(("swiglu_alpha", "swiglu_limit", "up_bias"), form) if x}
        if interleaved or not given.get("activate_left", True):
            case |= gate_first(case, interleaved)
