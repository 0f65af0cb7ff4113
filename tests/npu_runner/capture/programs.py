"""Small PyTorch programs, each recorded into FOLDER/NAME. Runs in the runner's Python."""

import json
import math
import random
import sys
import threading
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import npu_runner
from tests.npu_runner.capture.hazards import HAZARDS, Engine

torch.set_num_threads(1)
torch.manual_seed(0)
q, k, v = (torch.randn(2, 4, length, 16) for length in (6, 9, 9))
bias, logits, offsets = torch.randn(4, 6, 9), torch.randn(7, 16), torch.rand(16)
hidden = torch.ones(6, 9, dtype=torch.bool).triu(4)
PROGRAMS = {}


def program(**options):
    return lambda function: PROGRAMS.setdefault(function.__name__, (function, options))[0]


def plain():
    return (q @ k.transpose(-1, -2) / 4).softmax(-1) @ v


@program()
def bias_before_the_scale():
    scores = (q @ k.mT + bias) / math.sqrt(16)
    F.softmax(scores.masked_fill(hidden, -1e9), dim=-1) @ v


@program()
def in_place():
    scores = torch.matmul(q, k.transpose(2, 3))
    scores *= 0.3
    scores += bias
    scores[..., hidden] = -torch.inf
    torch.softmax(scores, 3) @ v


@program()
def capped():
    scores = 1.5 * torch.tanh(0.25 * (q @ k.mT) / 1.5)
    torch.where(~hidden, scores, -torch.inf).softmax(-1) @ v


@program()
def softmax_written_out():
    scores = q @ k.mT / 4
    terms = (scores - scores.max(-1, keepdim=True).values).exp()
    terms / terms.sum(-1, keepdim=True) @ v


@program()
def einsum_by_token():
    q_, k_, v_ = (x.transpose(1, 2) for x in (q, k, v))
    torch.einsum("bhqk,bkhd->bqhd", torch.einsum("bqhd,bkhd->bhqk", q_, k_).softmax(-1), v_)


@program()
def einsum_decode():
    weights = torch.einsum("bhkd,bhd->bhk", k, q[:, :, 0]).softmax(-1)
    torch.einsum("bhkd,bhk->bhd", v, weights)


@program()
def grouped_heads():
    (q.view(2, 2, 2, 6, 16) @ k[:, :2, None].mT).softmax(-1) @ v[:, :2, None]


@program()
def one_head():
    torch.mm(torch.mm(q[0, 0], k[0, 0].T).softmax(1), v[0, 0])


@program()
def dropout():
    F.dropout((q @ k.mT).softmax(-1), 0.25) @ v


@program()
def left_padded():
    padding = torch.zeros(2, 1, 6, 9).masked_fill(hidden, torch.finfo(torch.float32).min)
    padding[0, ..., :5] = torch.finfo(torch.float32).min
    (q @ k.mT + padding).softmax(-1) @ v
    F.scaled_dot_product_attention(q, k, v, padding)


@program()
def torch_modules():
    x = torch.randn(5, 2, 32)
    nn.MultiheadAttention(32, 4)(x, x, x, need_weights=True)[0].sum().backward()
    with torch.inference_mode():
        nn.TransformerEncoderLayer(32, 4, 16, batch_first=True).eval()(x)


@program()
def random_orders():
    steps = [
        lambda s: s * 0.7,
        lambda s: 1.3 * s,
        lambda s: s / torch.tensor(3.0),
        lambda s: s + bias,
        lambda s: bias[0, 0] + s,
        lambda s: torch.sub(s, bias[:, :1], alpha=2),
        lambda s: s + torch.zeros(6, 9).masked_fill(hidden, -torch.inf),
        lambda s: s.masked_fill(torch.arange(9) == 2, -torch.inf),
        lambda s: s.where(bias.clamp(max=torch.arange(9.0)) < 1, -1e9),
        lambda s: s - s.amax(-1, keepdim=True),
        lambda s: s.flatten(0, 1).contiguous().view(2, 4, 6, 9),
        lambda s: s.double().float(),
    ]
    for seed in range(30):
        scores = q @ k.mT / 4
        for step in random.Random(seed).choices(steps, k=5):
            scores = step(scores)
        scores.softmax(-1) @ v


@program()
def topk_then_softmax():
    logits.topk(3).values.softmax(-1) * 2


@program()
def scattered_softmax():
    values, indices = logits.topk(2)
    torch.full_like(logits, -torch.inf).scatter(-1, indices, values).softmax(-1)


@program()
def biased_and_rounded():
    gates = logits.sigmoid()
    weights = gates.gather(1, (gates + offsets).topk(4, sorted=False).indices)
    (weights / weights.sum(-1, keepdim=True).clamp(min=1e-12) * 2.5).bfloat16().float()


@program()
def gate_of_gathered_logits():
    logits.gather(-1, logits.topk(3).indices).softmax(-1)


@program()
def gathered_gates():
    logits.softmax(-1).gather(-1, logits.topk(3).indices)


@program()
def shared_experts():
    indices = (logits.sigmoid()[:, :-2] + offsets[:-2]).topk(3).indices
    gates = F.logsigmoid(torch.cat([logits.gather(-1, indices), logits[:, -2:]], -1))
    (gates - gates.logsumexp(-1, keepdim=True)).exp() * 8


@program()
def mixing_experts_with_matmuls():
    gates = (logits @ torch.eye(16)).softmax(-1)
    gates.gather(1, (gates + offsets).topk(4).indices)[:, None] @ torch.randn(7, 4, 5)


@program()
def sampling():
    logits.topk(5).values[..., -1, None]
    logits.log_softmax(-1).topk(4)
    torch.randn(1, 10_000).softmax(-1).topk(5)


class LinearAttention(nn.Module):
    def forward(self):
        return q @ (k.mT @ v)


class HashRouter(nn.Module):
    def forward(self):
        return logits.argmax(-1)


@program()
def inexpressible():
    (q @ k.mT).relu().softmax(-1) @ v
    ((q @ k.mT).softmax(-1) * bias) @ v
    scores = q @ k.mT
    scores[0].zero_()
    scores.softmax(-1) @ v
    F.scaled_dot_product_attention(q, k, v, dropout_p=0.5)
    F.scaled_dot_product_attention(q.double(), k.double(), v.double())
    gates = logits.softmax(-1)
    groups = gates.view(7, 4, 4).sum(-1).topk(2).indices
    kept = torch.zeros(7, 4).scatter(1, groups, 1).repeat_interleave(4, 1)
    gates.masked_fill(kept == 0, 0).topk(2)
    for module in (LinearAttention(), LinearAttention(), HashRouter()):
        module()
    plain()


@program()
def another_thread():
    thread = threading.Thread(target=plain)
    thread.start()
    thread.join()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act = nn.RMSNorm(16), nn.Linear(16, 16), nn.SiLU(inplace=True)

    def forward(self, x):
        return self.act(self.up(self.norm(x))) + plain()


class Model(nn.Sequential):
    def generate(self, x):
        return self[1](self[0](x))


@program(ops=["rms_norm", "aten.silu", "addmm", "gelu"])
def other_ops():
    Model(Block(), Block()).generate(q).sum().backward()


@program(ops="linear,max", limit=2)
def limited():
    F.linear(q.bfloat16(), k[0, 0].bfloat16()).max(-1)
    plain()


class Part(nn.Module):
    """Its name says nothing of what it computes."""

    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.function(x, self.weight)


class Parts(nn.ModuleDict):
    def forward(self, x):
        return [part(x) for name, part in self.items() if name != "tower"]


def recurrence(x, decay):
    state = 0
    for row in x:
        state = decay * state + row
    return state


@program()
def hard_parts():
    parts = Parts(
        {
            "convolution": Part(lambda x, w: F.conv1d(x, w), 3, 7, 2),
            "cumulative": Part(lambda x, w: x.cumsum(0)),
            "recurrence": Part(recurrence, 16),
            "sorting": Part(lambda x, w: x.argsort()[:, :2]),
            "best": Part(lambda x, w: F.one_hot(x.max(-1).indices)),
            "scores": Part(lambda x, w: F.linear(x, x).relu()),
            "experts": Part(lambda x, w: x @ w[1], 2, 16, 4),
            "triton": Part(lambda x, w: [out := torch.empty_like(x), out.data_ptr()]),
            # None of these is one.
            "widened": Part(lambda x, w: x.double() @ w.double().T, 4, 16),
            "angles": Part(lambda x, w: (w[:, None] @ x[:1]).cos(), 8),
            "positions": Part(lambda x, w: (x > 0).cumsum(0).argmax()),
            "shifted": Part(lambda x, w: x - x.max(-1, keepdim=True).values),
            "chunked": Part(lambda x, w: [2 * row + w for row in x]),
        }
    )
    parts(logits)


attends = Part(lambda x, w: F.scaled_dot_product_attention(x, k, v))
layers = nn.Sequential(nn.Sequential(nn.Linear(16, 16), attends), nn.Linear(16, 16))
two_towers = Parts({"layers": layers, "tower": nn.Conv1d(1, 2, 4)})


@program()
def partly_covered():
    two_towers(q)


@program()
def compiled():
    torch.compile(plain, backend="eager", fullgraph=True)()


@program(ops="cat")
def list_of_tensors():
    torch.cat([q, k], 2)


@torch.library.custom_op("vllm::unified_attention", mutates_args=())
def unified_attention(query: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(query, k, v)


@program()
def inside_a_custom_op():
    torch.ops.vllm.unified_attention(q)


def seeded(function):
    torch.manual_seed(0)
    return *function(), torch.get_rng_state()


def in_workers(store):
    extension, refusals = "npu_runner.capture.vllm.WorkerExtension", []
    engine = Engine(extension, True).start()
    for wrong, ops in ((Engine("", True), ()), (Engine(extension, False), ()), (engine, "nosuch")):
        try:
            npu_runner.record(store, ops=ops, engine=wrong).__enter__()
        except ValueError as error:
            refusals.append(str(error))
    with npu_runner.record(store, engine=engine) as recorder:
        engine.collective_rpc("execute_model")
    engine.collective_rpc("execute_model")
    return {"cases": recorder.cases, "refusals": refusals}


def main(folder):
    report = {}
    for name, (function, options) in PROGRAMS.items():
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            with npu_runner.record(folder / name, **options) as recorder:
                function()
        report[name] = {"skipped": recorder.skipped, "warned": [str(x.message) for x in warned]}
    for name, (function, options) in HAZARDS.items():
        wanted = seeded(function)
        with warnings.catch_warnings(), npu_runner.record(folder / name, **options) as recorder:
            warnings.simplefilter("ignore")
            got = seeded(function)
        same = [torch.equal(a, b) for a, b in zip(wanted, got, strict=True)]
        report[name] = {"skipped": recorder.skipped, "same": same}
    report["engine"] = in_workers(folder / "engine")
    try:
        npu_runner.record(folder / "refused", ops=["rmsnorm"])
    except ValueError as error:
        report["refused"] = str(error)
    (folder / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
