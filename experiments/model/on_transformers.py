"""A worker that times transformers' Qwen3.5-MoE, in the runner's Python."""

import functools
import importlib.metadata
import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers

from experiments.bench import on_torch, worker
from experiments.model import job as shared
from experiments.model.job import Job, Measured

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Run = Callable[[], torch.Tensor]
_loaded: list[Job] = []


def _model(job: Job, **changes: Any) -> Any:
    """With the job's weights, or with `changes` a smaller one with any."""
    settings = job.config | changes
    settings["layer_types"] = list(settings["layer_types"])
    rope = {name: settings.pop(name) for name in ("rope_theta", "partial_rotary_factor")}
    config = transformers.Qwen3_5MoeTextConfig(
        **settings,
        num_hidden_layers=len(settings["layer_types"]),
        rope_parameters={"rope_type": "default", **rope},
    )
    kernels = {"attn_implementation": "sdpa", "experts_implementation": "grouped_mm"}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, job.dtype), **kernels
        )
    model.to_empty(device=DEVICE).train(job.trains)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(DEVICE)
    for module in model.modules():
        if DEVICE == "cuda" and hasattr(module, "num_k_heads"):
            module.num_k_heads = module.num_v_heads  # or 5.17 repeats q and k, needlessly for fla
    noise = torch.from_numpy(shared.noise()).to(DEVICE)
    for name, weight in model.named_parameters():
        start, scale, shift = job.recipes[name]
        cycle, flat = (noise.roll(-start) * scale + shift).to(weight.dtype), weight.data.view(-1)
        whole = len(flat) - len(flat) % len(cycle)
        flat[:whole].view(-1, len(cycle))[:] = cycle
        flat[whole:] = cycle[: len(flat) - whole]
    return model


def _tokens(model: Any, *shape: int) -> torch.Tensor:
    return torch.from_numpy(shared.tokens(model.config.vocab_size, *shape)).long().to(DEVICE)


def _inference(model: Any, batch: int, context: int, count: int) -> Run:
    @torch.inference_mode()
    def step(tokens: torch.Tensor, cache: Any = None) -> Any:
        out = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        out.logits.argmax(-1)
        return out

    tokens = _tokens(model, shared.STEPS if context else 1, batch, count)
    if not context:
        return lambda: step(tokens[0]).logits
    with torch.inference_mode():
        cache = step(_tokens(model, 1, context)).past_key_values
        cache.reorder_cache(torch.zeros(batch, dtype=torch.long, device=DEVICE))
    return lambda: [step(new, cache).logits for new in tokens][-1]


def _training(model: Any, batch: int, _: int, count: int) -> Run:
    tokens = _tokens(model, batch, count + 1)
    inputs, labels = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    optimizer = torch.optim.SGD(model.parameters(), shared.RATE, fused=True)

    def run() -> torch.Tensor:
        loss = model(inputs, labels=labels, shift_labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return run


def _use_fla() -> None:
    """transformers finds its delta rule. Its convolution stands in for causal-conv1d's."""
    on_torch.tune_triton_in_threads()
    from fla.modules.causal_conv1d import causal_conv1d

    def convolve(x: torch.Tensor, weight: torch.Tensor, bias: Any, **options: Any) -> torch.Tensor:
        return causal_conv1d(x.mT, weight, bias, activation=options["activation"])[0].mT

    vars(sys.modules[transformers.Qwen3_5MoeForCausalLM.__module__])["causal_conv1d_fn"] = convolve


def _start(job: Job, model: Any, row: str) -> Run:
    return (_training if job.trains else _inference)(model, *job.rows[row])


def load(job: Job) -> dict[str, str]:
    _loaded.append(job)
    if DEVICE == "cuda":
        _use_fla()
        # Triton compiles and tunes now, on a model that leaves the card's memory to the others.
        small = {"layer_types": job.config["layer_types"][:4], "num_experts": 8, "vocab_size": 1024}
        for row in job.rows:
            _start(job, _model(job, **small), row)()
        torch.cuda.empty_cache()
    packages = "torch", "transformers", *["fla-core"] * (DEVICE == "cuda")
    return {package: importlib.metadata.version(package) for package in packages}


@functools.cache
def _whole_model() -> Any:
    return _model(_loaded[0])


def measure(row: str) -> Measured:
    run = _start(job := _loaded[0], _whole_model(), row)
    result = run().ravel()[: shared.COMPARED].tolist()
    times = shared.timed(lambda: run().ravel()[0].item(), job.rows[row])
    return {"ms": times, "result": result, "peak_bytes": torch.cuda.max_memory_allocated()}


if __name__ == "__main__":
    worker.serve(globals(), lambda: None)
