"""torch_npu's recurrent and chunked delta rules. Both take packed tokens, each sequence's length
and not the running totals, and states of (Dv, Dk)."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from npu_runner.ascend.device import TorchDevice
from npu_runner.ascend.launch import Attempt, Launch
from npu_runner.core.signature import Arguments
from npu_runner.core.tensors import Arrays
from npu_runner.ops.delta_rule import DELTA_RULE, spans, tokens_first
from npu_runner.ops.delta_rule.pytorch import normalized
from npu_runner.pytorch.convert import download, to_torch
from npu_runner.store import Case
from npu_runner.worker import Settings, check_takes, require

RECURRENT, CHUNKED = "npu_recurrent_gated_delta_rule", "npu_chunk_gated_delta_rule"
MAX_RECURRENT_TOKENS = 8
_MAX_HEADS_AND_DIM = {RECURRENT: (256, 512), CHUNKED: (64, 128)}


def attempts(case: Case, inputs: Arrays, card: TorchDevice, _: Settings) -> Iterator[Attempt]:
    for name in (RECURRENT, CHUNKED):
        yield name, functools.partial(_launch, name, case, inputs, card)


def _launch(name: str, case: Case, inputs: Arrays, card: TorchDevice) -> Launch:
    require(not case.grad, "torch_npu gives it no gradient")
    check_takes(case, {case.op: DELTA_RULE.options}, "it")
    given: Arguments = DELTA_RULE.defaults | case.params | inputs
    op, host = card.op(name), torch.device("cpu")
    sizes, (heads, dim) = DELTA_RULE.check(given), _MAX_HEADS_AND_DIM[name]
    sequences = [span for span in spans(given) if span.length]
    lengths, slots = [x.length for x in sequences], [x.slot for x in sequences]
    require(sequences, "it takes no empty batch")
    fits = sizes["Nv"] <= heads and max(sizes["Dk"], sizes["Dv"]) <= dim
    require(fits, f"it takes up to {heads} heads of up to {dim} channels")
    tensors = {key: to_torch(x, host) for key, x in inputs.items()}
    require(tensors["q"].dtype == torch.bfloat16, "it takes only bfloat16")
    q, k, v, g, beta = (
        torch.cat([tokens_first(tensors[key], given["layout"])[x.tokens] for x in sequences])
        for key in DELTA_RULE.names("input")
    )
    if name == RECURRENT:
        require(max(lengths) <= MAX_RECURRENT_TOKENS, "it takes up to 8 tokens a sequence")
    else:
        require(g.ndim == 2, "it takes no decay for each channel")
    notes = ["q and k were normalised beforehand, outside its time"] * given["normalize_qk"]
    q, k, v, beta = (
        x.to(card.target, torch.bfloat16).contiguous()
        for x in (*(normalized(x) if given["normalize_qk"] else x for x in (q, k)), v, beta)
    )
    initial = tensors.get("initial_state", torch.zeros(DELTA_RULE.shape("state", sizes)))
    wide = name == CHUNKED and card.family == "950"
    first = initial[slots].mT.to(card.target, torch.float32 if wide else v.dtype).contiguous()
    counts = torch.tensor(lengths, dtype=torch.int32, device=card.target)
    keywords = {"beta": beta, "actual_seq_lengths": counts}
    keywords["g" if g.ndim == 2 else "gk"] = g.float().to(card.target).contiguous()
    scale = float(given.get("scale", sizes["Dk"] ** -0.5))
    run = functools.partial(op, q, k, v, scale=scale, **keywords)

    def fetch(results: tuple[Tensor, Tensor]) -> Arrays:
        out, state = torch.zeros_like(tensors["v"]), initial.clone()
        for span, rows in zip(sequences, results[0].cpu().split(lengths)):
            tokens_first(out, given["layout"])[span.tokens] = rows
        state[slots] = results[1].cpu().float().mT
        is_asked = given["return_state"] or "state_indices" in given
        return download({"out": out, "state": state} if is_asked else {"out": out})

    if name == CHUNKED:
        if g.min() < -1:
            notes.append("g is below -1, where Huawei says that the op may overflow")
        return Launch(name, functools.partial(run, initial_state=first), fetch, notes=notes)
    # Each token has a slot for its state, and a sequence starts from its first token's.
    pool, ends = first.new_zeros(len(v), *first.shape[1:]), counts.long().cumsum(0)
    indices = torch.arange(len(v), dtype=torch.int32, device=card.target)
    alone, starts = functools.partial(run, pool, ssm_state_indices=indices), ends - counts

    def call() -> Tensor:
        pool[starts] = first
        return alone()

    notes.append("it writes over its states, so its time includes a copy; its part's does not")
    return Launch(name, call, lambda out: fetch((out, pool[ends - 1])), {name: alone}, notes)
