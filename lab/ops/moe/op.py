"""The expert layer, as an op of the lab."""

import dataclasses
import math
from collections.abc import Mapping
from typing import ClassVar

import ml_dtypes
import numpy as np

from lab import output, room
from lab.ops.grouped_matmul.op import scales, weights
from lab.ops.grouped_matmul.routed import Routed
from lab.ops.moe import faults, reference
from lab.ops.op import Shapes
from lab.ops.values import Normal
from lab.verdicts.findings import Tensors
from npu_runner.core.signature import Arguments
from npu_runner.ops.moe import ACTIVATION, MOE


@dataclasses.dataclass(frozen=True)
class Moe(Routed):
    by_row = ("x", "weights", "indices")
    aliases: ClassVar[Mapping[str, str]] = {
        **{"hidden_states": "x", "topk_weights": "weights", "top_k_weights": "weights"},
        **dict.fromkeys(("topk_ids", "top_k_index", "expert_idx"), "indices"),
        **dict.fromkeys(("gate_up_proj", "w1", "w13", "w13_weight"), "w_in"),
        **dict.fromkeys(("down_proj", "w2", "w2_weight"), "w_out"),
        **{"y": "out", "dy": "dout"},
    }

    def from_files(self, tensors: Tensors) -> Tensors:
        """transformers and vLLM keep the transposes. Only one way round can fit H, 2I and I."""
        x, w_in, w_out = (np.shape(tensors.get(name, ())) for name in ("x", "w_in", "w_out"))
        if len(w_out) == 3 and w_out[1:2] == x[1:] and w_in[1:] == (2 * w_out[2], w_out[1]):
            output.note("note: the weights are (E, 2I, H) and (E, H, I), and were transposed")
            names = ("w_in", "w_out", "w_in_scale", "w_out_scale", "dw_in", "dw_out")
            tensors = {n: a.mT if n in names and a.ndim == 3 else a for n, a in tensors.items()}
        return super().from_files(tensors)

    def shapes(self, stored: Arguments) -> Shapes:
        self.signature.check(stored)
        for row in ACTIVATION[1:]:
            least = 0 if row.default is None else -math.inf
            if not least < stored.get(row.name, 1) < math.inf:
                rule = "finite and above 0" if row.default is None else "finite"
                raise ValueError(f"{row.name}={stored[row.name]} must be {rule}")
        return super().shapes(stored)


def _indices(given: Arguments, rng: np.random.Generator) -> np.ndarray:
    """Distinct experts for each token, of which some are more popular than others."""
    if given["k"] > given["E"]:
        raise ValueError(f"k={given['k']} must be at most the {given['E']} experts")
    room.require_memory("moe", 0, 3 * given["T"] * given["E"])
    scores = rng.gumbel(size=(given["T"], given["E"])) + rng.normal(0, 0.5, given["E"])
    return scores.argsort(axis=1)[:, ::-1][:, : given["k"]]


def _padded(given: Arguments, rng: np.random.Generator) -> np.ndarray:
    indices = _indices(given, rng)
    indices[1::5, -1], indices[2::7] = -1, given["E"]
    return indices


_IN, _OUT = ("E H 2*I", "w_in_scale"), ("E I H", "w_out_scale")
_VALUES = {
    **{"w_in": weights(*_IN), "w_out": weights(*_OUT), "indices": _indices},
    "weights": lambda given, rng: rng.dirichlet([4] * given["k"], given["T"]),
}
_SMALL = {"T": 21, "H": 64, "E": 6, "I": 64, "k": 2, **_VALUES}
_INT8 = _SMALL | {"w_in_scale": scales(_IN[0]), "w_out_scale": scales(_OUT[0])}
_CLIPPED = {"swiglu_alpha": 1.702, "swiglu_limit": 1.5, "up_bias": 1.0}
SAMPLES: dict[str, Arguments] = {
    "default": {"T": 128, "H": 256, "E": 8, "I": 128, "k": 2, **_VALUES},
    "gpt-oss": _SMALL | _CLIPPED | {"b_in": Normal(0.5), "b_out": Normal(0.5), "indices": _padded},
    "int8": _INT8 | {"gate_softcap": 2.0, "up_softcap": 2.0},
    "w8a8": _INT8 | {"w8a8": True},
    "fp8-blocks": _SMALL
    | {"H": 128, "w_in_scale": scales(_IN[0], 64), "w_out_scale": scales(_OUT[0], 64)}
    | {"w_in": weights(*_IN, ml_dtypes.float8_e4m3fn), "activation": "gelu"}
    | {"w_out": weights(*_OUT, ml_dtypes.float8_e4m3fn)},
    "gradients": _SMALL
    | {"H": 32, "I": 16, "activation": "gelu_tanh", "indices": _padded, "grad": True}
    | {"b_in": Normal(0.5), "b_out": Normal(0.5)},
}
OP = Moe(MOE, reference.moe, SAMPLES, function="lab.ops.moe.library:moe", faults=faults.listed)
