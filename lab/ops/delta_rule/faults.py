"""The ways to get the delta rule wrong."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from lab.faults import Fault
from npu_runner.core.signature import Arguments
from npu_runner.ops.delta_rule import DELTA_RULE, spans

CHUNKS = (64, 32, 16, 128)  # the usual size first


def listed(given: Arguments) -> Iterator[Fault]:
    yield from _of_state(given)
    yield from _of_step(given)
    sizes = DELTA_RULE.sizes(given)
    if 1 < sizes["Nk"] < sizes["Nv"]:
        what, fix = "value head h uses key head h % Nk", "it uses key head h // (Nv // Nk)"
        yield Fault("heads-mispaired", what, fix, {"alternates_heads": True}, "mispaired heads")
    if spans(given) != spans({**given, "seqused_q": None}):
        fault = partial(Fault, "padding-used", fix="stop each sequence at its length")
        yield fault("seqused_q is ignored", changes={"seqused_q": None})
        if given.get("return_state") or given.get("state_indices") is not None:
            what = "padding is written into the state"
            yield fault(what, changes={"reads_padding": True}, blind_to="padding")


def _of_state(given: Arguments) -> Iterator[Fault]:
    sizes, lengths = DELTA_RULE.sizes(given), [span.length for span in spans(given)]
    for chunk in (size for size in CHUNKS if size < max(lengths, default=0)):
        edge, fix = f"at the edge of each chunk of {chunk} tokens", "pass it on to the next chunk"
        what, blind_to = f"the state is lost {edge}", "a state lost between chunks" * (chunk == 64)
        yield Fault("state-lost", what, fix, {"forgets_every": chunk}, blind_to)
        if given.get("dout") is not None:
            what = f"the state's gradient is lost {edge}"
            yield Fault("state-gradient-lost", what, fix, {"gradient_forgets_every": chunk})
    if np.count_nonzero(lengths) > 1:
        what = "a sequence starts from the last state of the one before"
        fix = "start each sequence from its own initial state, or from zeros"
        blind_to = "a state that leaks across sequences"
        yield Fault("state-leaks", what, fix, {"leaks": True}, blind_to)
    first, indices = given.get("initial_state"), given.get("state_indices")
    if first is not None and indices is None:
        what, fix = "initial_state is ignored", "load it before the first token"
        yield Fault("initial-state-ignored", what, fix, {"initial_state": None}, "initial_state")
    if indices is not None and len(indices) <= len(first):  # type: ignore[arg-type]
        what, fix = "sequence b uses slot b of the pool", "it uses slot state_indices[b]"
        own = {"state_indices": np.where(indices < 0, indices, np.arange(len(indices)))}
        yield Fault("state-indices-ignored", what, fix, own, "state_indices")
    if sizes["Dk"] == sizes["Dv"] > 1:
        fix = "a state is (Dk, Dv); Ascend's ops, and FLA with state_v_first, keep (Dv, Dk)"
        fault = partial(Fault, "state-transposed", fix=fix)
        reads, writes = {"transposes_first": True}, {"transposes_last": True}
        if first is not None:
            what, blind_to = "the state is read and returned transposed", "a transposed state"
            yield fault(what, changes=reads | writes)
            yield fault("initial_state is read transposed", changes=reads, blind_to=blind_to)
        yield fault("the last state is returned transposed", changes=writes)
    if given.get("dstate") is not None:
        what, fix = "the last state's gradient is ignored", "start the backward pass from it"
        yield Fault("dstate-ignored", what, fix, {"dstate": None})


def _of_step(given: Arguments) -> Iterator[Fault]:
    fix = "decay the state, subtract what it recalls for k from v, write that, then read with q"
    for name, what, order in (
        ("decay-after-update", "the decay follows the update", "recall write decay out"),
        ("decay-after-update", "the decay follows the output", "recall write out decay"),
        ("decay-after-update", "k recalls from the undecayed state", "recall decay write out"),
        ("output-before-update", "a token does not see itself", "decay out recall write"),
        ("no-delta", "v is written as it is", "decay write out"),
    ):
        blind_to = "a decay after the update" * (name == "decay-after-update")
        yield Fault(name, what, fix, {"order": tuple(order.split())}, blind_to)
    g, sizes = given["g"].astype(np.float32), DELTA_RULE.sizes(given)
    fault = partial(Fault, "wrong-decay", fix="multiply row i of the state by exp(g[i])")
    yield fault("there is no decay", changes={"g": np.zeros_like(g)}, blind_to="the decay")
    yield fault("the decay is 2^g", changes={"g": g * np.log(2)})
    if g.ndim == given["q"].ndim:
        mean = {"g": g.mean(-1)}
        yield fault("a head's channels share one decay", changes=mean, blind_to="KDA's channels")
        if sizes["Dk"] == sizes["Dv"]:
            yield fault("the decay runs along the value channels", changes={"decays_values": True})
    ones = {"beta": np.ones_like(given["beta"])}
    yield Fault("beta-ignored", "beta is taken as 1", "multiply each update by it", ones, "beta")
    fix = "the default is 1/√Dk; on Ascend it is 1"
    for what, scale in {"q is not scaled": 1.0, "scale is ignored": sizes["Dk"] ** -0.5}.items():
        if scale != given.get("scale", sizes["Dk"] ** -0.5):
            yield Fault("wrong-scale", what, fix, {"scale": scale})
    wanted = bool(given.get("normalize_qk"))
    what, fix = f"q and k are {'not ' * wanted}normalised", "follow normalize_qk"
    yield Fault("wrong-normalization", what, fix, {"normalize_qk": not wanted})
