"""Runs a Hugging Face model under the recorder, and names each case by its layer."""

from __future__ import annotations

import collections
import inspect
import os
import re
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import torch
import transformers
from transformers import PreTrainedModel

from npu_runner.capture import dense, fused, inputs
from npu_runner.capture.calls import Recorded, Values
from npu_runner.capture.modules import Frame, layer_of
from npu_runner.capture.recorder import EXPECTED_IN, Recorder, Site
from npu_runner.pytorch.convert import Tensors
from npu_runner.store import Json, Store
from npu_runner.worker import one_line

_CROSS = re.compile(r"cross|encdec|encoder_att", re.IGNORECASE)
_TOWER = re.compile(r"vision|visual|audio")  # beside a language model
_CACHES = ("cache", "past_key_values", "cache_params")  # by release and by family
_DEPTHS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")


class Capture(Recorder):
    """Its cases are PREFIX[-encoder|-decoder]-layerNN[-cross|-router|-OP][-COUNT][-stepN]."""

    def __init__(
        self,
        store: Store,
        prefix: str,
        ops: Sequence[str],
        model: PreTrainedModel,
        layers: Collection[int] | None,
        source: dict[str, Json],
    ) -> None:
        super().__init__(store, prefix, None, ops, model)
        self._recording, self._source, self._layers = prefix, source, layers
        self._has_two_stacks = model.config.is_encoder_decoder
        self._ran: set[torch.nn.Module] = set()
        self.begin_step(0)

    def begin_step(self, step: int) -> None:
        """0 is the prefill."""
        self._step = step
        self._last_layers: dict[tuple[str, str], int] = {}
        self._places: dict[int, tuple[str, int | None]] = {}
        self._taken: collections.Counter[str] = collections.Counter()

    def idle_stacks(self, model: PreTrainedModel) -> list[str]:
        """Those with attention or routers that never ran, as a vision tower's do not on a text."""
        idle = ((p, type(x).__name__) for p, x in model.named_modules() if x not in self._ran)
        patterns = EXPECTED_IN.values()
        return sorted({layer_of(p)[0] for p, kind in idle if any(x.search(kind) for x in patterns)})

    def _leave_module(self, frame: Frame, args: Sequence[object], result: object) -> None:
        self._ran.add(frame.module)
        super()._leave_module(frame, args, result)

    def _wants(self, site: Site) -> bool:
        part, kind, layer = site.module.partition(".")[0], site.kind, layer_of(site.module)[1]
        if not (self._has_two_stacks or _TOWER.search(part)):
            part = ""
        if kind == "attention":
            kind = "cross" if self._has_two_stacks and _CROSS.search(site.module) else ""
            # Layers that share their module, or that lie in several stages, are counted instead.
            layer = max(layer or 0, self._last_layers.get((part, kind), -1) + 1)
            self._last_layers[part, kind] = layer
        words = self._prefix, part, "" if layer is None else f"layer{layer:02d}", kind
        self._places[site.order] = "-".join(filter(None, words)), layer
        return self._layers is None or layer in self._layers

    def _claim(self, site: Site, call: Recorded) -> tuple[str, dict[str, Json], Recorded]:
        name, layer = self._places[site.order]
        self._taken[name] += 1
        name += f"-{self._taken[name]}" if self._taken[name] > 1 else ""
        name += f"-step{self._step}" if self._step else ""
        if call.arguments.get("layout") == "BNSD":
            call = _by_token(dense.simplified(call) if site.call == fused.SDPA else call)
        place = {"recording": self._prefix, "layer": layer, "step": self._step}
        return name, self._source | place, call


def capture(
    model_name: str,
    store: Store,
    text: str | None,
    *,
    prefix: str,
    layers: Collection[int] | None,
    max_tokens: int,
    dtype: str,
    ops: Sequence[str] = (),
    decode: int = 0,
    inputs_file: str | None = None,
) -> Capture:
    """Runs the model on its input, the last `decode` tokens of it one by one through the cache."""
    from_file = inputs.from_file(inputs_file) if inputs_file else None
    model = _load(model_name, dtype)
    config = model.config.get_text_config()
    depth = max(getattr(config, name, None) or 0 for name in _DEPTHS)
    if layers and depth and max(layers) >= depth:
        raise ValueError(f"{model_name} has no layer {max(layers)}; it has 0 to {depth - 1}")
    takes = inspect.signature(model.forward).parameters
    if unknown := [name for name in (from_file[0] if from_file else ()) if name not in takes]:
        raise ValueError(f"--inputs holds {unknown[0]!r}, but the model takes {', '.join(takes)}")
    given, source = from_file or inputs.made_for(model, text, max_tokens)
    versions = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    source = {"kind": "capture", "model": model_name, **source, "versions": versions}
    given = {
        name: x.to(model.device, model.dtype if x.is_floating_point() else x.dtype)
        for name, x in given.items()
    }
    steps = list(_steps(model, given, decode))
    with torch.no_grad(), Capture(store, prefix, ops, model, layers, source) as recorder:
        carried: Values = {}
        if decode and model.config.is_encoder_decoder:  # as in `generate`, it runs once
            encoder = model.get_encoder()
            own = {name: x for name, x in given.items() if not name.startswith("decoder_")}
            carried["encoder_outputs"] = _forward(encoder, own)
        for step, arguments in enumerate(steps):
            if step:
                recorder.begin_step(step)
            output = _forward(model, arguments | carried)
            if step < decode:
                carried |= _cache(output)
                # Otherwise a masked decode step passes each KV head's queries as one head's rows.
                os.environ["TRANSFORMERS_SDPA_FORCE_GQA"] = "1"
    os.environ.pop("TRANSFORMERS_SDPA_FORCE_GQA", None)
    if idle := recorder.idle_stacks(model):
        warnings.warn(
            f"attention or routers in {', '.join(idle)} did not run on this input, so no case "
            "covers them; give tensors that reach them with --inputs",
            stacklevel=2,
        )
    return recorder


def _forward(model: torch.nn.Module, arguments: Values) -> Values:
    try:
        return model(**arguments)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        given = ", ".join(name for name, x in arguments.items() if isinstance(x, torch.Tensor))
        raise ValueError(
            f"the model does not run on {given} as given; pass the tensors that it needs with "
            f"--inputs. It raised {one_line(error)}"
        ) from error


def _load(model_name: str, dtype: str) -> PreTrainedModel:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if Path(model_name).is_dir() and not (Path(model_name) / "config.json").is_file():
        raise ValueError(f"the folder {model_name} has no config.json; name a saved checkpoint")
    try:
        config = transformers.AutoConfig.from_pretrained(model_name, trust_remote_code=False)
        # For any other that a checkpoint names, transformers may download a kernel and run it.
        attention = "eager" if config._attn_implementation == "eager" else None
        model = transformers.AutoModel.from_pretrained(
            model_name,
            dtype=getattr(torch, dtype),
            attn_implementation=attention,
            trust_remote_code=False,
        )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"cannot load {model_name}; name a Hugging Face model or a checkpoint's folder: {error}"
        ) from error
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


def _steps(model: PreTrainedModel, given: Tensors, decode: int) -> Iterator[Values]:
    """The arguments of the prefill, and of each decode step."""
    if not decode:
        yield given
        return
    name = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    count = given[name].shape[1] if name in given else 0
    if not count:
        raise ValueError("this model reads no tokens, so it has no decode step; leave out --decode")
    if count <= decode:
        raise ValueError(f"--decode is {decode}; it must be less than the input's {count} tokens")
    mask, start = name.replace("input_ids", "attention_mask"), 0
    for stop in range(count - decode, count + 1):
        step = {**given, name: given[name][:, start:stop], "use_cache": True}
        yield step | ({mask: given[mask][:, :stop]} if mask in given else {})
        start = stop


def _cache(output: Values) -> Values:
    """What the next decode step takes over."""
    name = next((name for name in _CACHES if name in output), None)
    if name is None:
        raise ValueError("this model keeps no cache, so it has no decode step; leave out --decode")
    return {name: output[name]}


def _by_token(call: Recorded) -> Recorded:
    """In BSND, the library's default layout."""
    moved = {name: call.arguments[name].swapaxes(1, 2) for name in "qkv"}
    arguments = call.arguments | moved | {"layout": "BSND"}
    arguments.pop("return_lse", None)
    return call._replace(arguments=arguments, outputs={"out": call.outputs["out"].swapaxes(1, 2)})
