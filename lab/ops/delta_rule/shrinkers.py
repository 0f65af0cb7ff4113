"""Smaller cases. Any layout is cut as a padded batch, with an axis for a group of value heads."""

import functools
from collections.abc import Iterator

import numpy as np

from lab.ops import shrinkers
from npu_runner.core.signature import Arguments, Signature, tensor
from npu_runner.ops.delta_rule import DELTA_RULE, spans, tokens_first

_BY_TOKEN = {"q": "Nk Dk", "k": "Nk Dk", "v": "Nk G Dv", "dout": "Nk G Dv", "beta": "Nk G"}
_STATES = ("initial_state", "dstate")


def _padded_signature(stored: Arguments) -> Signature:
    by_token = _BY_TOKEN | {"g": "Nk G" + " Dk" * (stored["g"].ndim == stored["q"].ndim)}
    states = f"{'P' if 'state_indices' in stored else 'B'} Nk G Dk Dv"
    return Signature(
        DELTA_RULE.name,
        options=[
            *(tensor(name, f"B S {axes}") for name, axes in by_token.items()),
            *(tensor(name, states) for name in _STATES),
            *(tensor(name, "B S") for name in ("is_held", "is_used")),
            DELTA_RULE.row("state_indices"),
        ],
    )


def _padded(stored: Arguments) -> Arguments:
    layout, heads = stored.get("layout", "BSND"), DELTA_RULE.sizes(stored)["Nk"]
    held = spans({**stored, "seqused_q": None, "state_indices": None})
    lengths = np.array([span.length for span in held])
    padded, within = dict(stored), np.arange(lengths.max())
    rows, starts = np.array([(row, own.start) for (row, own), _ in held]).T[..., None]
    for name in stored.keys() & {*_BY_TOKEN, "g"}:
        x = tokens_first(stored[name], layout)
        x = x[rows, (starts + within).clip(max=x.shape[1] - 1)]
        padded[name] = x if name in ("q", "k") else x.reshape(*x.shape[:2], heads, -1, *x.shape[3:])
    for name in stored.keys() & _STATES:
        padded[name] = stored[name].reshape(len(stored[name]), heads, -1, *stored[name].shape[2:])
    used = stored.get("seqused_q", lengths)
    return padded | {"is_held": within < lengths[:, None], "is_used": within < used[:, None]}


def _laid_out(padded: Arguments) -> Arguments:
    stored, layout = dict(padded), padded.get("layout", "BSND")
    is_held, is_used = stored.pop("is_held"), stored.pop("is_used")
    for name in stored.keys() & {*_BY_TOKEN, "g"}:
        x = stored[name]
        x = x if name in ("q", "k") else x.reshape(*x.shape[:2], -1, *x.shape[4:])
        stored[name] = x[is_held] if layout == "TND" else tokens_first(x, layout)
    for name in stored.keys() & _STATES:
        stored[name] = stored[name].reshape(len(stored[name]), -1, *stored[name].shape[3:])
    lengths = {"cu_seqlens_q": np.cumsum([0, *is_held.sum(1)]), "seqused_q": is_used.sum(1)}
    return stored | {name: x for name, x in lengths.items() if name in stored}


def _shorter(axis: str, stored: Arguments) -> Iterator[Arguments]:
    if stored["v"].size:
        signature = _padded_signature(stored)
        yield from map(_laid_out, shrinkers.shorter(signature, axis, _padded(stored)))


_FIRST, *_OTHERS = (functools.partial(_shorter, x) for x in ("B", "Nk", "G", "S", "P", "Dv", "Dk"))
SHRINKERS = [_FIRST, functools.partial(shrinkers.fewer_options, DELTA_RULE), *_OTHERS]
