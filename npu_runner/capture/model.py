"""Runs a Hugging Face model under the recorder, and names each case by its layer."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import inspect
import re
import sys
import textwrap
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from npu_runner.capture import inputs, placement, steps
from npu_runner.capture.calls import Recorded, Values
from npu_runner.capture.modules import layer_of
from npu_runner.capture.recorder import Recorder, Site
from npu_runner.core import coverage, room, skipped
from npu_runner.core.tensors import dtype_name
from npu_runner.ops import OPS
from npu_runner.pytorch.convert import Tensors
from npu_runner.store import CASE_FILE, Json, Store, StoreError
from npu_runner.worker import one_line, require

_CROSS = re.compile(r"cross|encdec|encoder_att", re.IGNORECASE)
_TOWER = re.compile(r"vision|visual|audio")  # beside a language model
_MODEL = "model_sha256"  # in a case's source
_WEIGHTS = ("config.json", "*.safetensors", "*model*.bin")
_DEPTHS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")


class Capture(Recorder):
    """Its cases are PREFIX[-encoder|-decoder]-layerNN[-cross|-OP][-COUNT][-stepN]."""

    def __init__(
        self,
        store: Store,
        prefix: str,
        ops: str,
        model: PreTrainedModel,
        layers: Collection[int] | None,
        source: dict[str, Json],
        max_weights_gib: float,
    ) -> None:
        super().__init__(store, prefix, None, ops, model, max_weights_gib)
        self.recording, self._source, self._layers = prefix, source, layers
        self._has_two_stacks = model.config.is_encoder_decoder
        self.summaries: dict[str, Mapping[str, Json]] = {}
        for call in skipped.read(store, prefix) if layers else ():
            if layer_of(call.module)[1] not in (layers or ()):  # its layer is not captured again
                self._skips[call.call, call.module, call.reason] = call.count
        self.begin_step(0)

    def begin_step(self, step: int) -> None:
        """0 is the prefill."""
        self._step = step
        self._last_layers: dict[tuple[str, str], int] = {}
        self._places: dict[int, tuple[str, int | None]] = {}
        self._taken: collections.Counter[str] = collections.Counter()

    def _left_out(self, module: coverage.Module) -> bool:
        return self._layers is not None and layer_of(module.path)[1] not in self._layers

    def _save_coverage(self, modules: Sequence[coverage.Module]) -> None:
        """A layer that is not captured again keeps its cases."""
        earlier = coverage.read(self.store, self._prefix) if self._layers else {}
        kept = {x.path: x for x in earlier.get(self._prefix, ()) if x.cases and self._left_out(x)}
        super()._save_coverage([kept.get(x.path, x) for x in modules])

    def wants(self, site: Site) -> bool:
        super().wants(site)
        part, kind, layer = site.module.partition(".")[0], site.kind, layer_of(site.module)[1]
        if not (self._has_two_stacks or _TOWER.search(part)):
            part = ""
        if kind in self.rules and self.rules[kind].is_layer:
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
        if self.store.case_dir(name).joinpath(CASE_FILE).exists():
            ours = self.store.read_case(name).source.get(_MODEL) == self._source[_MODEL]
            require(ours, f"the case {name} is not this model's; capture under another --name")
        call = self.rules[site.kind].tidy(call) if site.kind in self.rules else call
        self.summaries[name] = {**_summary(call), **call.summary}
        place = {"recording": self._prefix, "layer": layer, "step": self._step}
        return name, self._source | place, call


def capture(
    model_name: str,
    store: Store,
    text: str | None,
    *,
    prefix: str,
    may_rename: bool = False,
    layers: Collection[int] | None,
    max_tokens: int | None,
    dtype: str,
    ops: str = "",
    decode: int = 0,
    inputs_file: str | None = None,
    max_weights_gib: float = room.MAX_WEIGHTS_GIB,
    **placing: Any,
) -> Capture:
    """Runs the model on its input, the last `decode` tokens of it one by one through the cache."""
    Recorder(store, prefix, None, ops, None, max_weights_gib)  # to refuse before a model is loaded
    model, given, source = prepared(model_name, text, max_tokens, inputs_file, dtype, **placing)
    config = model.config.get_text_config()
    depth = max(getattr(config, name, None) or 0 for name in _DEPTHS)
    if layers and depth and max(layers) >= depth:
        raise ValueError(f"{model_name} has no layer {max(layers)}; it has 0 to {depth - 1}")
    tokens = given["input_ids"].numel() if "input_ids" in given else 0
    least = 2 * tokens * getattr(config, "hidden_size", 0) * model.dtype.itemsize  # q and out
    room.require_disk("this capture", store.root, least := least * len(layers or range(depth)))
    stacks = (  # of a matrix for each expert
        x.nbytes
        for path, x in model.named_parameters()
        if x.ndim == 3 and x.shape[1] > 1 and (not layers or layer_of(path)[1] in layers)
    )
    weights = int(min(sum(stacks), max_weights_gib * 2**30))
    what = "with the experts' weights (see --max-weights-gib) and room to spare, this capture"
    room.require_disk(what, store.root, least + 2 * weights)
    prefix = _free_prefix(store, prefix, may_rename, source[_MODEL])
    cut = list(steps.cut(model, given, decode))

    def forward(step: int, module: torch.nn.Module, arguments: Values) -> Values:
        if step:
            recorder.begin_step(step)
        return _forward(module, arguments)

    recorder = Capture(store, prefix, ops, model, layers, source, max_weights_gib)
    with torch.no_grad(), recorder:
        carried: Values = {}
        if decode and model.config.is_encoder_decoder:  # some encoders refuse `use_cache`
            own = {name: x for name, x in given.items() if not name.startswith("decoder_")}
            carried["encoder_outputs"] = _forward(model.get_encoder(), own)
        steps.run(model, cut, forward, carried)
    if idle := ", ".join(module.path for module in recorder.census.idle()):
        warnings.warn(
            f"{textwrap.shorten(idle, 200)} did not run on this input, so no case covers that; "
            "give tensors that reach it with --inputs",
            stacklevel=2,
        )
    return recorder


def prepared(
    model_name: str,
    text: str | None,
    max_tokens: int | None,
    inputs_file: str | None,
    dtype: str,
    **loading: Any,
) -> tuple[PreTrainedModel, Tensors, dict[str, Json]]:
    """The model, its arguments, and what a case's source says of both."""
    from_file = inputs.from_file(inputs_file, max_tokens) if inputs_file else None
    model = load(model_name, dtype, **loading)
    takes = inspect.signature(model.forward).parameters
    if unknown := [name for name in (from_file[0] if from_file else ()) if name not in takes]:
        raise ValueError(f"--inputs holds {unknown[0]!r}, but the model takes {', '.join(takes)}")
    given, source = from_file or inputs.made_for(model, text, max_tokens)
    versions = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    shown = Path(model_name).resolve().name if Path(model_name).is_dir() else model_name
    about = {"kind": "capture", "model": shown, _MODEL: _identity(model_name)}
    given = {
        name: x.to(model.device, model.dtype if x.is_floating_point() else x.dtype)
        for name, x in given.items()
    }
    return model, given, {**about, **source, "versions": versions}


def _summary(call: Recorded) -> dict[str, Json]:
    """The first tensor's dtype, and the options that are in use."""
    given, signature = call.arguments, OPS[call.op]
    names = (name for name in (*signature.positional, *given) if name in given)
    first = next(given[name] for name in names if hasattr(given[name], "shape"))
    features = []
    for name in signature.in_use(given):
        is_flag = given[name] is True or hasattr(given[name], "shape")
        if name in signature.names("option") or (name in signature.positional and not is_flag):
            value = f"{given[name]:g}" if isinstance(given[name], float) else given[name]
            features.append(name if is_flag else f"{name} {value}")
    if "reference" in call.source:
        features = [call.source["reference"], "×".join(map(str, first.shape))]
    return {"dtype": dtype_name(first), "features": features}


def _identity(model_name: str) -> str:
    """A hash of a checkpoint's files, since its path tells nothing; on the hub, of its revision."""
    folder = Path(model_name)
    if not folder.is_dir():
        cached = transformers.utils.cached_file(model_name, "config.json", local_files_only=True)
        revision = Path(cached).parent.name
        return hashlib.sha256(f"{model_name}@{revision}".encode()).hexdigest()
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _WEIGHTS for path in folder.glob(pattern)):
        with open(path, "rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()


def _free_prefix(store: Store, prefix: str, may_rename: bool, identity: str) -> str:
    """`prefix`, unless the store holds another model's recording of that name."""
    models = set()
    for case_name in store.case_names() if store.root.is_dir() else ():
        with contextlib.suppress(StoreError):
            source = store.read_case(case_name).source if case_name.startswith(prefix) else {}
            if source.get("recording") == prefix:
                models.add(source.get(_MODEL))
    if models <= {identity}:
        return prefix
    taken = f"the store's recording {prefix} is not known to be of this model"
    if not may_rename:
        raise ValueError(f"{taken}; give another --name or --store")
    print(f"note: {taken}, so this one is {prefix}-{identity[:6]}.", file=sys.stderr)
    return f"{prefix}-{identity[:6]}"


def _forward(model: torch.nn.Module, arguments: Values) -> Values:
    try:
        return model(**arguments)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if "out of memory" in str(error):
            raise
        given = ", ".join(name for name, x in arguments.items() if isinstance(x, torch.Tensor))
        raise ValueError(
            f"the model does not run on {given} as given; pass the tensors that it needs with "
            f"--inputs. It raised {one_line(error)}"
        ) from error


def load(
    model_name: str,
    dtype: str,
    *,
    device: str | None = None,
    device_map: str | None = None,
    attention: str | None = None,
    with_head: bool = False,
) -> PreTrainedModel:
    """`with_head` gives the class that the checkpoint was saved from, and so its logits."""
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    if Path(model_name).is_dir() and not (Path(model_name) / "config.json").is_file():
        raise ValueError(f"the folder {model_name} has no config.json; name a saved checkpoint")
    if device and device_map:
        raise ValueError("give --device or --device-map, not both")
    places = placement.device_map(device_map) if device_map else None
    target = None if device_map else placement.device(device)
    try:
        config = transformers.AutoConfig.from_pretrained(model_name, trust_remote_code=False)
        # For any other that a checkpoint names, transformers may download a kernel and run it.
        attention = attention or ("eager" if config._attn_implementation == "eager" else None)
        model = ((with_head and _saved_class(config)) or transformers.AutoModel).from_pretrained(
            model_name,
            dtype=getattr(torch, dtype),
            attn_implementation=attention,
            device_map=places,
            trust_remote_code=False,
        )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"cannot load {model_name}; name a Hugging Face model or a checkpoint's folder: {error}"
        ) from error
    return (model if target is None else model.to(target)).eval()


def _saved_class(config: transformers.PretrainedConfig) -> type[PreTrainedModel] | None:
    """Only ever one of transformers' own models."""
    found = getattr(transformers, str((config.architectures or [""])[0]), None)
    return found if isinstance(found, type) and issubclass(found, PreTrainedModel) else None
