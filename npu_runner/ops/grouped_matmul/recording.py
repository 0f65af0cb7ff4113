"""How a recording finds a grouped matmul: PyTorch's, transformers' stand-in for it, or Ascend's."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_runner.capture.calls import Argument, Call, Recorded, Values
from npu_runner.capture.modules import Frame
from npu_runner.capture.recorder import Follower
from npu_runner.core.signature import FLOATS
from npu_runner.worker import require

_BY_ROWS = "it does not multiply groups of rows by a matrix each"


def grouped_mm(call: Call) -> Recorded:
    given = call.named("input", "mat2", "offs", "bias", "out_dtype")
    x, w = given["input"], given["mat2" if "mat2" in given else "weight"]
    require((x.ndim, w.ndim) == (2, 3) and "offs" in given, _BY_ROWS)
    require("bias" not in given, "it adds a bias")
    return _recorded({"x": x, "w": w}, _differences(given["offs"]), call.result)


class LoopFollower(Follower):
    """JetMoE's modules loop over their matrices, given the sorted rows and each group's size."""

    def leave(self, frame: Frame, args: Sequence[Argument], result: Argument) -> None:
        if (name := type(frame.module).__name__).endswith("ParallelExperts"):
            (x, sizes), w = args, frame.module.weight.mT
            case = {"x": x.to(result), "w": w.to(result)}  # as autocast does
            site = self.recorder.site("grouped_matmul", name, self.recorder.census.running)
            self.recorder.keep(site, x.device, lambda: _recorded(case, torch.tensor(sizes), result))


def npu_grouped_matmul(call: Call) -> Recorded:
    given = call.named()
    require("bias" not in given, "it adds a bias")
    (w, scale), x, out = matrices(given), torch.cat(given["x"]), torch.cat(call.result)
    case: Values = {"x": x, "w": w, "w_scale": scale}
    if x.dtype == torch.int8:
        require(out.dtype != torch.int8, "its result is quantised")
        out = out.float() if out.dtype == torch.int32 else out
        by_row = torch.cat(given.get("per_token_scale", [torch.ones(len(x))]))
        case["w_scale"] = torch.ones(1, 1, 1) if scale is None else scale
        case |= {"x_scale": by_row.reshape(len(x), 1), "out_dtype": str(out.dtype)[len("torch.") :]}
    listed, kind = torch.as_tensor(given["group_list"]).cpu(), given.get("group_list_type", 0)
    if kind == 2:  # pairs of a group and its size
        busy = listed[listed[:, 1] > 0]
        require((busy[:, 0].diff() > 0).all(), "its groups are not in order")
        listed = listed.new_zeros(len(w)).index_add(0, *busy.T)
    return _recorded(case, listed if kind else _differences(listed), out)


def matrices(given: Values) -> tuple[Tensor, Tensor | None]:
    """Those of a call of `npu_grouped_matmul`, and any scale that it applies to them."""
    require(given.get("group_type") == 0, _BY_ROWS)
    require(not given.get("act_type"), "it applies an activation")
    for name in ("offset", "antiquant_offset"):
        require(not any(x.any() for x in given.get(name, ())), "its weights have a zero point")
    # These mark a tensor of bytes as FP4 or another type that torch lacks.
    packed = ("x_dtype", "weight_dtype", "scale_dtype", "per_token_scale_dtype")
    require(given.keys().isdisjoint(packed), "its tensors are packed")
    w, scale = stacked(given["weight"]), given.get("scale", given.get("antiquant_scale"))
    require(given["x"][0].is_floating_point() or given["x"][0].dtype == torch.int8, "x is packed")
    require(str(w.dtype)[len("torch.") :] in (*FLOATS, "int8"), f"its weights are {w.dtype}")
    return w, None if scale is None else scale_of(w, scale)


def stacked(w: Tensor | list[Tensor]) -> Tensor:
    """Ascend's ops take one tensor, a list of one, or a list with a matrix for each group."""
    if not isinstance(w, Tensor):
        w = w[0] if w[0].ndim > 2 else torch.stack(w)
    require(w.ndim == 3, "its weights are not (E, K, N)")
    return w


def scale_of(w: Tensor, scale: Tensor | list[Tensor]) -> Tensor:
    scale = scale if isinstance(scale, Tensor) else torch.cat(scale)
    require(scale.is_floating_point(), "its scales are packed in integers")
    return scale.float().reshape(len(w), -1, w.shape[2])


def _differences(totals: Tensor) -> Tensor:
    return totals.diff(prepend=totals.new_zeros(1))


def _recorded(case: Values, sizes: Tensor, out: Tensor) -> Recorded:
    out, rows = out.cpu().clone(), int(sizes.sum())
    out[rows:] = 0
    notes = ("the op leaves the rows past its last group unwritten; they were set to 0",)
    arguments = case | {"group_sizes": sizes.int()}
    summary = {"tokens": len(out)}
    call = Recorded("grouped_matmul", arguments, {"out": out}, notes * (rows < len(out)))
    return call._replace(summary=summary, weights=("w",))


READERS = {
    **dict.fromkeys(("_grouped_mm", "grouped_mm_fallback"), grouped_mm),
    "npu_grouped_matmul": npu_grouped_matmul,
}
FOLLOWER, HOLDS_WEIGHTS = LoopFollower, True
