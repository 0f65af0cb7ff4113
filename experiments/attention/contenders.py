"""Our kernel and its peers, each as a function of a workload's inputs.

A contender converts the inputs to the form that it likes best before the clock starts.
"""

import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_fa
from experiments.attention.workloads import Workload
from experiments.bench.case import Contender, Entry
from experiments.bench.tokamax_peer import import_tokamax
from pallas_fa import _jax_compat

type Inputs = dict[str, jax.Array]
type Results = jax.Array | tuple[jax.Array, ...]  # out; with gradients (out, dq, dk, dv, [dbias])
type Attend = Callable[..., jax.Array]  # q, k, v, and other arrays by name -> out


def _entry(workload: Workload, attend: Attend, inputs: Inputs, *names: str) -> Entry:
    """`attend(q, k, v, **named inputs)`. With gradients, a bias gets one too."""
    differentiated = tuple(inputs[name] for name in ("q", "k", "v", "bias") if name in inputs)
    others = {name: inputs[name] for name in names if name in inputs}

    def forward(tensors: tuple[jax.Array, ...], others: Inputs) -> jax.Array:
        return attend(*tensors[:3], **dict(zip(["bias"], tensors[3:], strict=False)), **others)

    def with_gradients(tensors: tuple[jax.Array, ...], others: Inputs, dout: jax.Array) -> Results:
        out, pull_back = jax.vjp(lambda tensors: forward(tensors, others), tensors)
        return out, *pull_back(dout)[0]

    if workload.grad:
        return Entry(with_gradients, (differentiated, others, inputs["dout"]))
    return Entry(forward, (differentiated, others))


def ours(workload: Workload, inputs: Inputs, backend: str | None = None) -> Entry:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array, **arrays: jax.Array) -> jax.Array:
        keywords = workload.keywords()
        keywords.update(arrays, backend=backend or workload.backend)
        if workload.dropout_rate:
            keywords["dropout_key"] = jax.random.wrap_key_data(arrays["dropout_key"])
        if workload.latent:
            return pallas_fa.latent_attention(q, keywords.pop("q_rope"), k, v, **keywords)
        return pallas_fa.flash_attention(q, k, v, **keywords)

    names = inputs.keys() - {"q", "k", "v", "bias", "dout", "documents"}
    return _entry(workload, attend, inputs, *sorted(names))


def _like_jax(function: Attend, workload: Workload, inputs: Inputs) -> Entry:
    """For a function with the arguments of `jax.nn.dot_product_attention`."""
    window = None if workload.left is None else (workload.left, 0)
    attend = functools.partial(function, is_causal=workload.causal, local_window_size=window)
    if not workload.ragged:
        return _entry(workload, attend, inputs)
    lengths = np.array(workload.q_lengths, np.int32)
    real = np.arange(lengths.max()) < lengths[:, None]
    rows = np.where(real, real.cumsum().reshape(real.shape) - 1, 0)

    def padded(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array) -> jax.Array:
        return attend(q, k, v, query_seq_lengths=lengths, key_value_seq_lengths=lengths)

    tensors = [inputs[name][rows] for name in "qkv"]
    return Entry(padded, (*tensors, jnp.asarray(lengths)), lambda out: out[real])


def cudnn(workload: Workload, inputs: Inputs) -> Entry:
    if not workload.dropout_rate:
        attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
        return _like_jax(attend, workload, inputs)
    fused = _jax_compat.cudnn_attention()
    mask = fused.MaskType.CAUSAL if workload.causal else fused.MaskType.NO_MASK
    options = {"scale": workload.scale, "mask_type": mask, "dropout_rate": workload.dropout_rate}
    return _entry(workload, functools.partial(fused.dot_product_attention, **options), inputs)


def xla(workload: Workload, inputs: Inputs) -> Entry:
    attend = functools.partial(jax.nn.dot_product_attention, implementation="xla")
    return _like_jax(attend, workload, inputs)


def tokamax(workload: Workload, inputs: Inputs) -> Entry:
    function = import_tokamax().dot_product_attention
    return _like_jax(functools.partial(function, implementation="mosaic"), workload, inputs)


def flash_attention_3(workload: Workload, inputs: Inputs) -> Entry:
    window = (-1, -1) if workload.left is None else (workload.left, 0)
    function = importlib.import_module("flash_attn3_jax").flash_mha
    attend = functools.partial(function, is_causal=workload.causal, window_size=window)
    return _entry(workload, attend, inputs)


def jax_paged(workload: Workload, inputs: Inputs) -> Entry:
    from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

    q = inputs["q"].reshape(workload.batch, workload.heads_q, -1) * workload.scale
    k, v = (inputs[name].transpose(2, 0, 1, 3) for name in "kv")
    table = inputs["block_table"]
    table = jnp.pad(table, ((0, 0), (0, -table.shape[1] % 128)))  # its splits must be whole
    arguments = q, k, v, table, inputs["seqused_kv"]
    return Entry(paged_attention, arguments, lambda out: out.reshape(inputs["q"].shape))


class Peer(NamedTuple):
    contender: Contender
    takes: str  # the `Workload.features` that it can run
    needs: str = ""  # it is entered only for a workload with one of these

    def enters(self, workload: Workload) -> bool:
        wanted = not self.needs or workload.features & set(self.needs.split())
        if {"prefill", "pages"} <= workload.features:  # no peer's call is written for it
            return False
        return bool(wanted) and workload.features <= set(self.takes.split())


_TORCH = "experiments.attention.torch_peers"
PEERS = {
    "FA3": Peer(
        Contender(f"{_TORCH}:flash_attention_3", "fa3-fwd"),
        "prefill decode head_dim ragged softcap latent",
    ),
    "FA3 JAX": Peer(
        Contender(flash_attention_3, "flash-attn3-jax", registers="flash_attn3_jax"),
        "prefill window grad",
        needs="window grad",
    ),
    "cuDNN": Peer(
        Contender(cudnn), "prefill decode head_dim float16 window grad ragged bias dropout"
    ),
    "FlashInfer": Peer(
        Contender(f"{_TORCH}:flashinfer", "flashinfer-python"),
        "prefill decode head_dim d512 pages pages_of_1 latent fp8",
        needs="pages pages_of_1 d512",
    ),
    "FlexAttention": Peer(
        Contender(f"{_TORCH}:flex_attention"),
        "prefill grad alibi documents d512",
        needs="alibi documents d512",
    ),
    "SDPA": Peer(Contender(f"{_TORCH}:memory_efficient"), "prefill decode d512", needs="d512"),
    "tokamax": Peer(
        Contender(tokamax, "tokamax"), "prefill decode head_dim float16 window grad ragged"
    ),
    "XLA": Peer(Contender(xla), "decode head_dim d512 float16"),  # it holds every score in memory
    "JAX paged": Peer(Contender(jax_paged), "decode pages", needs="pages"),
}
