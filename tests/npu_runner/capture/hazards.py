"""Programs that a recorder could disturb or misread. Each returns what it computed.

`programs.main` runs each with and without the recorder, and compares the bits.
"""

import functools
import multiprocessing
import pkgutil
import threading
import warnings
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils import checkpoint

HAZARDS = {}


def hazard(**options):
    return lambda function: HAZARDS.setdefault(function.__name__, (function, options))[0]


def operands(keys=9):
    return (torch.randn(2, 4, length, 16) for length in (6, keys, keys))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.norm = nn.Linear(16, 16), nn.Linear(16, 8), LlamaRMSNorm()

    def forward(self, x):
        x = self.norm(self.up(x))
        x = F.scaled_dot_product_attention(x, x, x) + F.dropout((x @ x.mT).softmax(-1), 0.25) @ x
        return x * self.gate(x).softmax(-1).topk(2).values.sum(-1, keepdim=True)


class LlamaRMSNorm(nn.Module):
    def __init__(self, offset=0.0):
        super().__init__()
        self.weight, self.eps = nn.Parameter(1 + torch.randn(16) / 4), 1e-6
        self.offset, self.calls = offset, 0

    def forward(self, x):
        self.calls += 1
        normed = x.float() * (x.float().square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (normed * (self.offset + self.weight)).to(x.dtype)


def trained(run):
    model, x = Attention(), torch.randn(1, 2, 5, 16, requires_grad=True)
    out = run(model, x)
    out.float().square().sum().backward()
    return out, x.grad, *(p.grad for p in model.parameters()), torch.tensor(model.norm.calls)


@hazard(ops="linear")
def autocast_then_backward():
    layer, x = nn.Linear(16, 16), torch.randn(4, 16, requires_grad=True)
    with torch.autocast("cpu"):
        out = layer(layer(x))
    out.sum().backward()
    return out, x.grad, layer.weight.grad


@hazard()
def autocast_bias():
    bias = 0.7 * torch.arange(300.0).expand(6, 300)
    with torch.autocast("cpu"):
        return (F.scaled_dot_product_attention(*operands(300), bias),)


@hazard(ops="rms_norm,addmm")
def checkpointed():
    return trained(functools.partial(checkpoint.checkpoint, use_reentrant=False))


@hazard(ops="rms_norm")
def checkpointed_reentrant():
    return trained(functools.partial(checkpoint.checkpoint, use_reentrant=True))


@hazard(ops="addmm")
def checkpointed_selectively():
    saved = [torch.ops.aten.addmm.default, torch.ops.aten.clone.default]
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, saved)
    return trained(
        functools.partial(checkpoint.checkpoint, use_reentrant=False, context_fn=contexts)
    )


@hazard(ops="dropout,bernoulli,multinomial")
def random_ops():
    x, own = torch.rand(4, 8), torch.Generator().manual_seed(1)
    return F.dropout(x), x.bernoulli(), x.multinomial(2, generator=own), own.get_state()


@hazard()
def overwritten_operands():
    q, k, v = operands()
    with torch.inference_mode():
        bias, logits = torch.randn(6, 9), torch.randn(7, 16)
        scores, gates = q @ k.mT + bias, logits.sigmoid()
        q.zero_(), k[0].mul_(2), torch.neg(bias, out=bias), logits.fill_(0)
        return scores.softmax(-1) @ v, gates.topk(2).values


@hazard()
def native_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 16, batch_first=True), 2)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*nested tensors")
        return (encoder.eval()(torch.randn(2, 5, 32), src_key_padding_mask=padding),)


@hazard()
def warnings_are_errors():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return (F.scaled_dot_product_attention(*operands(), dropout_p=0.5),)


@hazard()
def odd_modules():
    class Unhashable(nn.Module):
        __hash__ = None

        def forward(self):
            return F.scaled_dot_product_attention(*operands())

    class CallsEarly(nn.Module):
        def __init__(self):
            out = nn.Identity()(Unhashable()())
            super().__init__()
            self.out = out

    return (CallsEarly().out,)


@hazard(ops="softmax")
def traced():
    def attend(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    given = tuple(operands())
    return (torch.jit.trace(attend, given, check_trace=False)(*given),)


@hazard()
def in_a_thread():
    model, found = Attention(), []
    thread = threading.Thread(target=lambda: found.append(model(torch.ones(1, 2, 5, 16))))
    thread.start()
    thread.join()
    return found


@hazard(ops="rms_norm")
def norms():
    x = torch.randn(3, 16)
    kinds = [("GemmaRMSNorm", 1), ("GemmaRMSNorm", 0), ("LlamaRMSNorm", 0), ("LlamaRMSNorm", 1)]
    kinds += [("MyRMSNorm", 0), ("MyRMSNorm", 1)]
    return [type(name, (LlamaRMSNorm,), {})(offset)(x) for name, offset in kinds]


class Engine:
    """What `record` uses of vLLM's `LLM`: a worker with our extension, in each of two processes."""

    def __init__(self, extension, enforce_eager):
        self.llm_engine = SimpleNamespace(
            vllm_config=SimpleNamespace(
                parallel_config=SimpleNamespace(worker_extension_cls=extension),
                model_config=SimpleNamespace(enforce_eager=enforce_eager),
            )
        )
        self.pipes = []

    def start(self):
        for _ in range(2):
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process
            process(target=self.work, args=(theirs,), daemon=True).start()
            self.pipes.append(ours)
        return self

    def work(self, pipe):
        torch.set_num_threads(1)
        name = self.llm_engine.vllm_config.parallel_config.worker_extension_cls
        worker = pkgutil.resolve_name(name)()
        worker.execute_model = lambda: len(F.scaled_dot_product_attention(*operands()))
        while True:
            method, args = pipe.recv()
            pipe.send(getattr(worker, method)(*args))

    def collective_rpc(self, method, args=()):
        for pipe in self.pipes:
            pipe.send((method, args))
        return [pipe.recv() for pipe in self.pipes]
