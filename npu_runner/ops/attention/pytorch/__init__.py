"""The whole attention contract on PyTorch's kernels: which one runs, and on which blocks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as functional

from npu_runner.core.tensors import Arrays
from npu_runner.ops.attention import RUNNER_ATTENTION
from npu_runner.ops.attention.call import AttentionCall
from npu_runner.ops.attention.pytorch import sdpa
from npu_runner.ops.attention.pytorch.operands import Operands, Part
from npu_runner.pytorch.calls import Prepared
from npu_runner.pytorch.convert import Tensors, to_torch
from npu_runner.store import Case
from npu_runner.worker import Settings, Unsupported, check_takes

KERNELS = ("auto", "flash", "cudnn", "efficient", "math")
# A dense mask or a score matrix is built for this many elements at a time.
BLOCK_ELEMENTS = {"cpu": 2**23, "cuda": 2**27}
MIN_BLOCK_ROWS = 16
DIM_ALIGNMENT, MAX_FLASH_DIM = 8, 256


def prepare(case: Case, inputs: Arrays, device: torch.device, settings: Settings) -> Prepared:
    """The option `kernel` forces one of KERNELS."""
    kernel = settings.choice("kernel", KERNELS)
    check_takes(case, {case.op: (*RUNNER_ATTENTION, "softcap")}, "the PyTorch backend")
    attention = Attention(AttentionCall(case.params | inputs).checked(), device, kernel)
    return Prepared(attention, attention.op_called, attention.notes)


@dataclass(frozen=True)
class Block:
    """Query rows with all the keys that they see: one kernel call."""

    rows: slice  # of the real tokens
    keys: slice
    options: dict[str, Any]  # fields of `sdpa.Call`
    mask_part: Part | None = None  # if the masks are built as a dense tensor
    empty_rows: torch.Tensor | None = None  # where a kernel's own mask leaves no key
    listed: torch.Tensor | None = None  # (rows, K): each query's own among `keys`, or -1


class Attention:
    """Calling it goes from the stored inputs to the stored layouts, on the device."""

    def __init__(self, call: AttentionCall, device: torch.device, kernel: str = "auto") -> None:
        self.call, self.notes = call, list[str]()
        self.operands, self.device = Operands(call, device), device
        self.batched = call.is_uniform and "indices" not in call
        self.sinks = self.operands.row_sinks(self.batched)
        self.dims = call.head_dim + call.rope_dim, call.head_dim_v
        self.ranges = [call.key_range(b) for b in range(1 if self.batched else call.batch)]
        self.kernel = self._choose_kernel(kernel)
        self.op_called = sdpa.OP_NAMES[self.kernel]
        blocks = self._listed_blocks if "indices" in call else self._blocks
        self.blocks = list(self._flash_block() if self.kernel is sdpa.flash else blocks())
        self._describe_repacking()

    def _choose_kernel(self, wanted: str) -> Callable[[sdpa.Call], sdpa.Forward]:
        call = self.call
        unsupported = {
            "indices": "indices" in call,
            "softcap": bool(call["softcap"]),
            "a gradient through the LSE": bool(np.any(call["dlse"])),
            "a given dropout mask": bool(call["dropout_rate"]),
            "the gradient of a bias": "bias" in call and "dout" in call,
            "a float32 bias or ALiBi on a GPU": self.device.type == "cuda"
            and (
                "alibi_slopes" in call
                or call.arguments.get("bias", call["q"]).dtype != call["q"].dtype
            ),
            "a scale of 0 or less": call.scale <= 0,
            "this call before PyTorch 2.5": not sdpa.HAS_FUSED_KERNELS,
        }
        usable = {}
        if found := [name for name, present in unsupported.items() if present]:
            self.notes.append(f"no fused kernel takes {' or '.join(found)}")
        elif self.device.type != "cuda":
            usable["flash"] = sdpa.flash_cpu
        else:
            if self._suits_cudnn():
                usable["cudnn"] = sdpa.cudnn
            if self._suits_flash():
                usable["flash"] = sdpa.flash
            usable["efficient"] = sdpa.efficient
        usable["math"] = sdpa.math
        if wanted != "auto" and wanted not in usable:
            raise Unsupported(f"kernel={wanted} cannot run this case; use {' or '.join(usable)}")
        return usable.get(wanted) or next(iter(usable.values()))

    def _suits_cudnn(self) -> bool:
        call = self.call
        options = self._own_mask(0) if self.batched else None
        if options is None or (call["deterministic"] and "dout" in call):
            return False
        tokens = self.operands.real_tokens(self.batched)
        qkv = [tokens[name].detach().requires_grad_("dout" in call) for name in "qkv"]
        return sdpa.pytorch_prefers_cudnn(sdpa.Call(qkv[0], qkv[1], qkv[2], call.scale, **options))

    def _suits_flash(self) -> bool:
        call = self.call
        unmasked = not call.is_banded
        bottom_right = call.keys.lengths - call.queries.lengths
        return bool(
            call.dtype in ("float16", "bfloat16")
            and torch.cuda.get_device_capability(self.device) >= (8, 0)
            and not call.has_score_tensors
            and max(self.dims) <= MAX_FLASH_DIM
            and not (call["causal"] and np.any(call["prefix"]))
            and (unmasked or np.array_equal(call.offsets, bottom_right))
            # The kernel takes a window side that is as long as the keys for no bound at all.
            and (unmasked or call["causal"] or (bottom_right >= 0).all())
            and min(call.queries.cu_seqlens[-1], call.keys.cu_seqlens[-1]) > 0
        )

    def _own_mask(self, sequence: int) -> dict[str, Any] | None:
        """The options that make a kernel mask this sequence itself; None if none do."""
        (first, end), length = self.ranges[sequence], self.call.keys.lengths[sequence]
        if self.call.has_score_tensors or first.any() or not end.all() or not len(end):
            return None
        if (end == length).all():
            return {}
        if np.array_equal(end, np.minimum(np.arange(len(end)) + 1, length)):
            return {"top_left_causal": True}
        return None

    def _flash_block(self) -> Iterator[Block]:
        call, device = self.call, self.device
        sides = (call.window[0], 0 if call["causal"] else call.window[1])
        options: dict[str, Any] = {}
        if sides != (None, None):
            options["band"] = tuple(-1 if side is None else int(side) for side in sides)
        if not self.batched:
            totals = (
                to_torch(x.cu_seqlens.astype(np.int32), device) for x in (call.queries, call.keys)
            )
            longest = (int(x.lengths.max()) for x in (call.queries, call.keys))
            options["ragged"] = (*totals, *longest)
        empty = np.concatenate([end <= first for first, end in self.ranges])
        empty_rows = to_torch(empty[:, None], device) if empty.any() else None
        yield Block(slice(None), slice(None), options, empty_rows=empty_rows)

    def _blocks(self) -> Iterator[Block]:
        call = self.call
        for b, (first, end) in enumerate(self.ranges):
            sequences = slice(0, call.batch) if self.batched else slice(b, b + 1)
            row_base, key_base = int(call.queries.cu_seqlens[b]), int(call.keys.cu_seqlens[b])
            options = None if self.kernel is sdpa.math else self._own_mask(b)
            step = len(end) if options is not None else self._block_rows(sequences)
            for start in range(0, len(end), step):
                rows = slice(start, min(start + step, len(end)))
                keys = slice(int(first[rows].min()), int(end[rows].max()))
                if keys.start < keys.stop:
                    yield Block(
                        slice(row_base + rows.start, row_base + rows.stop),
                        slice(key_base + keys.start, key_base + keys.stop),
                        options or {},
                        Part(sequences, rows, keys) if options is None else None,
                    )

    def _listed_blocks(self) -> Iterator[Block]:
        call = self.call
        gathered = max(call["indices"].shape[-1] * (call.heads + self.dims[0]), 1)
        step = max(BLOCK_ELEMENTS[self.device.type] // gathered, 1)
        for b in range(call.batch):
            listed, first = call.listed(b), int(call.queries.cu_seqlens[b])
            keys = slice(*call.keys.cu_seqlens[b : b + 2].tolist())
            for start in range(0, len(listed), step):
                if ((part := listed[start : start + step]) >= 0).any():
                    rows = slice(first + start, first + start + len(part))
                    yield Block(rows, keys, {}, listed=to_torch(part, self.device).long())

    def _block_rows(self, sequences: slice) -> int:
        call = self.call
        per_row = max(int(call.keys.lengths[sequences.start]), 1)
        if self.kernel is sdpa.math or call.has_score_tensors:
            per_row *= (sequences.stop - sequences.start) * call.heads
        return max(BLOCK_ELEMENTS[self.device.type] // per_row, MIN_BLOCK_ROWS)

    def _describe_repacking(self) -> None:
        call, fused = self.call, self.kernel is not sdpa.math
        steps = {
            "cache dequantised": call["k"].itemsize == 1,
            "rope joined to q and k": bool(call.rope_dim),
            "pages gathered": call.keys.paged,
            "each query's keys gathered": "indices" in call,
            "padding dropped": not call.queries.gapless
            or not (call.keys.gapless or call.keys.paged),
            f"run as {len(self.blocks)} calls": len(self.blocks) > 1,
            "mask built as a dense tensor": fused and any(b.mask_part for b in self.blocks),
            "KV heads repeated": self._repeats() > 1,
            "head dim padded": any(self._padding(x) for x in self.dims),
            "sinks applied to the kernel's output and LSE": "sinks" in call,
        }
        if taken := [name for name, present in steps.items() if present]:
            self.notes.append(f"repacked, within the time: {', '.join(taken)}")
        if self.kernel is sdpa.flash_cpu and "dout" in call and call["q"].itemsize == 2:
            self.notes.append("backward in float32: PyTorch's CPU kernel sums dk and dv in 16 bits")

    def _repeats(self) -> int:
        call = self.call
        lacks_gqa = self.kernel is sdpa.efficient or (
            self.kernel is sdpa.flash_cpu and torch.__version__ < "2.9"
        )
        return call.heads // call.kv_heads if lacks_gqa else 1

    def _padding(self, dim: int) -> int:
        if self.kernel in (sdpa.math, sdpa.cudnn):
            return 0
        widest = max(self.dims)
        return widest + (-widest % DIM_ALIGNMENT if self.device.type == "cuda" else 0) - dim

    def __call__(self) -> Tensors:
        tokens = self.operands.real_tokens(self.batched)
        tokens |= {} if self.sinks is None else {"sinks": self.sinks}
        attend = self._attend_listed if "indices" in self.call else self._attend
        bias = self.operands.others.get("bias") if "dout" in tokens else None
        dbias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        if len(self.blocks) == 1 and self._covers_all(self.blocks[0], tokens):
            results = attend(self.blocks[0], tokens, dbias)
        else:
            results = self._blank_results(tokens)
            for block in self.blocks:
                for name, part in attend(block, tokens, dbias).items():
                    if name in ("dk", "dv"):
                        results[name][:, :, block.keys] += part
                    else:
                        results[name][:, :, block.rows] = part
        summed = {"dsinks": results.pop("dsinks").sum((0, 2, 3))} if "dsinks" in results else {}
        if bias is not None and dbias is not None:
            summed["dbias"] = dbias.to(bias.dtype).reshape(self.call["bias"].shape)
        if self.call["latent"] and "dk" in results:
            results["dk"] = results["dk"].float()
            results["dk"][..., : self.call.head_dim] += results["dv"]
        results = self.call.latent_gradients(results)
        return {name: self.operands.as_stored(name, x) for name, x in results.items()} | summed

    @staticmethod
    def _covers_all(block: Block, tokens: Tensors) -> bool:
        parts = ((tokens["q"], block.rows), (tokens["k"], block.keys))
        return all(x[:, :, part].shape == x.shape for x, part in parts)

    def _blank_results(self, tokens: Tensors) -> Tensors:
        """What rows with no key give. `dsinks` is each row's term of the sum."""
        q, sinks = tokens["q"], self.sinks
        lse = q.new_full((*q.shape[:3], 1), -torch.inf, dtype=torch.float32)
        if sinks is not None:
            lse[:] = sinks
        results = {"out": q.new_zeros((*q.shape[:3], self.call.head_dim_v)), "lse": lse}
        if "dout" in tokens:
            results |= {f"d{n}": torch.zeros_like(tokens[n], dtype=torch.float32) for n in "qkv"}
            if sinks is not None:
                dlse = tokens.get("dlse", torch.zeros_like(lse))
                results["dsinks"] = torch.where(lse.isfinite(), dlse, 0.0)
        return results

    def _attend_listed(self, block: Block, tokens: Tensors, dbias: None) -> Tensors:
        """As `_attend`. Each query becomes a sequence, whose keys are those that it lists."""
        assert block.listed is not None
        seen, keys = block.listed >= 0, block.listed.clamp(0)
        empty = ~seen.any(-1)[:, None, None, None]
        own = {
            name: x[0, 0, block.keys][keys].masked_fill_(~seen[..., None], 0)[:, None]
            if name in "kv"
            else x[:, :, block.rows].transpose(0, 2)
            for name, x in tokens.items()
        }
        own["q"], options = own["q"].masked_fill(empty, 0), {"visible": seen[:, None, None] | empty}
        results = self._attend(Block(slice(None), slice(None), options, None, empty), own, None)
        for name, x in results.items():
            if name in ("dk", "dv"):
                total = x.new_zeros(block.keys.stop - block.keys.start, x.shape[-1])
                results[name] = total.index_put_((keys[seen],), x[:, 0][seen], True)[None, None]
            else:
                results[name] = x.transpose(0, 2)
        return results

    def _attend(self, block: Block, tokens: Tensors, dbias: torch.Tensor | None) -> Tensors:
        """A block's results. Its share of the bias's gradient is added to `dbias`."""
        call, repeats = self.call, self._repeats()

        def fitted(name: str) -> torch.Tensor:
            x = tokens[name][:, :, block.keys if name in "kv" else block.rows]
            if name in "kv" and repeats > 1:
                x = x.repeat_interleave(repeats, dim=1)
            padding = self._padding(x.shape[-1])
            return functional.pad(x, (0, padding)) if padding else x

        kernel_call = sdpa.Call(
            fitted("q"),
            fitted("k"),
            fitted("v"),
            call.scale,
            softcap=call["softcap"],
            **block.options,
        )
        empty = block.empty_rows
        if block.mask_part:
            kernel_call, empty = self._masked(kernel_call, block.mask_part)

        def blanked(x: torch.Tensor, value: torch.Tensor | float = 0.0) -> torch.Tensor:
            return x if empty is None else torch.where(empty, value, x)

        dlse = tokens["dlse"][:, :, block.rows] if "dlse" in tokens else None
        if dlse is not None:
            kernel_call = dataclasses.replace(kernel_call, dlse=blanked(dlse))
        out, kernel_lse, backward = self.kernel(kernel_call)
        out, lse = blanked(out), blanked(kernel_lse, -torch.inf)
        sinks = tokens["sinks"][:, :, block.rows] if "sinks" in tokens else None
        if sinks is not None:
            out = (out * blanked(torch.sigmoid(lse - sinks))).to(out.dtype)
            lse = torch.logaddexp(lse, sinks)
        results = {"out": out[..., : call.head_dim_v], "lse": lse}
        if "dout" not in tokens:
            return results

        # Given the output and the LSE that count the sink, a kernel's backward needs no change.
        dout = blanked(fitted("dout"))
        gradients = backward(dout, out, blanked(lse, kernel_lse))
        if dbias is not None and block.mask_part:
            part = self.operands.block(dbias, block.mask_part)
            part += gradients[3].sum_to_size(part.shape)
        for name, gradient in zip("qkv", gradients):
            if name in "kv" and repeats > 1:
                gradient = gradient.unflatten(1, (-1, repeats)).sum(2, dtype=torch.float32)
            results[f"d{name}"] = gradient[..., : tokens[name].shape[-1]]
        if sinks is not None:
            dlog_sum = (0.0 if dlse is None else dlse) - (dout.float() * out).sum(-1, keepdim=True)
            results["dsinks"] = torch.where(
                sinks.isfinite(), torch.exp(sinks - lse) * dlog_sum, 0.0
            )
        return results

    def _masked(self, kernel_call: sdpa.Call, part: Part) -> tuple[sdpa.Call, torch.Tensor]:
        """The call with its dense mask, bias and dropout, and the rows that see no key."""
        visible, added = self.operands.visible(part), self.operands.added(part)
        empty = ~visible.any(-1, keepdim=True)
        q, k, v = kernel_call.q, kernel_call.k, kernel_call.v
        if self.call.mask_tensors:  # what a mask hides may be NaN, which a weight of 0 would keep
            seen = visible.any(-2)[..., None]
            seen = seen.unflatten(1, (min(k.shape[1], seen.shape[1]), -1)).any(2)
            q, k, v = q.masked_fill(empty, 0), k.masked_fill(~seen, 0), v.masked_fill(~seen, 0)
        changes = {
            # Kernels differ on a row with no key, so it sees them all and is blanked afterwards.
            "visible": visible | empty,
            "added": None if added is None else torch.where(visible, added, 0.0),
            "dropout": self.operands.dropout(part),
        }
        return dataclasses.replace(kernel_call, q=q, k=k, v=v, **changes), empty
