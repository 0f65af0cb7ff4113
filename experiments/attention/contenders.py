"""Our kernel and its peers, each as a function of a workload's inputs.

A contender converts the inputs to the form that it likes best before the clock starts.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import pallas_fa
from experiments.attention.workloads import Inputs, Workload

type Results = jax.Array | tuple[jax.Array, ...]  # out; with gradients (out, dq, dk, dv)
type Attend = Callable[..., jax.Array]  # q, k, v, and what else it needs -> out


class CannotRun(Exception):
    """The contender has no way to run this workload."""


class Entry(NamedTuple):
    call: Callable[..., Results]  # what is timed
    arguments: tuple[jax.Array | Inputs, ...]
    restore: Callable[..., Results] = lambda results: results  # to the layout of our results


def _entry(workload: Workload, attend: Attend, inputs: Inputs, *more: Inputs) -> Entry:
    tensors = inputs["q"], inputs["k"], inputs["v"]
    if not workload.grad:
        return Entry(attend, (*tensors, *more))

    def with_gradients(
        q: jax.Array, k: jax.Array, v: jax.Array, dout: jax.Array, *more: Inputs
    ) -> Results:
        out, pull_back = jax.vjp(lambda *qkv: attend(*qkv, *more), q, k, v)
        return out, *pull_back(dout)

    return Entry(with_gradients, (*tensors, inputs["dout"], *more))


def ours(workload: Workload, inputs: Inputs, backend: str = "gpu") -> Entry:
    def attend(q: jax.Array, k: jax.Array, v: jax.Array, lengths: Inputs) -> jax.Array:
        keywords = workload.keywords()
        keywords.update(lengths)
        return pallas_fa.flash_attention(q, k, v, backend=backend, **keywords)

    lengths = {name: x for name, x in inputs.items() if x.dtype == jnp.int32}
    return _entry(workload, attend, inputs, lengths)


def _like_jax(function: Attend, workload: Workload, inputs: Inputs) -> Entry:
    """For a function with the arguments of `jax.nn.dot_product_attention`."""
    if workload.page_size:
        raise CannotRun("no pages")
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
    attend = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    return _like_jax(attend, workload, inputs)


def xla(workload: Workload, inputs: Inputs) -> Entry:
    if max(workload.q_lengths) > 1:
        raise CannotRun("it would hold every score in memory")
    attend = functools.partial(jax.nn.dot_product_attention, implementation="xla")
    return _like_jax(attend, workload, inputs)


def tokamax(workload: Workload, inputs: Inputs) -> Entry:
    if importlib.util.find_spec("tokamax") is None:
        raise CannotRun("not installed")
    if importlib.util.find_spec("xprof") is None:  # imported by tokamax, but not for attention
        sys.modules.setdefault("xprof.cli.tools", mock.MagicMock())
    function = importlib.import_module("tokamax").dot_product_attention
    return _like_jax(functools.partial(function, implementation="mosaic"), workload, inputs)


def jax_paged(workload: Workload, inputs: Inputs) -> Entry:
    from jax.experimental.pallas.ops.gpu.paged_attention import paged_attention

    if not workload.page_size or max(workload.q_lengths) > 1:
        raise CannotRun("only paged decode")
    q = inputs["q"][:, 0] * workload.head_dim**-0.5
    k, v = (inputs[name].transpose(2, 0, 1, 3) for name in "kv")
    table = inputs["block_table"]
    table = jnp.pad(table, ((0, 0), (0, -table.shape[1] % 128)))  # its splits must be whole
    return Entry(paged_attention, (q, k, v, table, inputs["seqused_kv"]), lambda out: out[:, None])


PEERS = {"cuDNN": cudnn, "tokamax": tokamax, "XLA": xla, "JAX paged": jax_paged}
