"""The grouped matmul, as an op of the lab."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

from lab import output
from lab.faults import Fault
from lab.ops import shrinkers
from lab.ops.grouped_matmul import misrouting, reference
from lab.ops.grouped_matmul.routed import Routed
from lab.ops.values import Normal, Quantised, Random, Uniform
from lab.verdicts.findings import Tensors
from npu_runner.core.signature import Arguments, Signature, tensor
from npu_runner.ops.grouped_matmul import GROUPED_MATMUL, sizes_within

type Drawn = Callable[[Arguments, np.random.Generator], Any]

# With each row's group in place of the sizes, a row that is kept keeps its matrix.
_BY_ROW = Signature(
    GROUPED_MATMUL.name,
    options=[
        *(row for row in GROUPED_MATMUL.options.values() if row.name != "group_sizes"),
        tensor("indices", "M 1", "int32", indexes="E", role="input"),
    ],
)


@dataclasses.dataclass(frozen=True)
class GroupedMatmul(Routed):
    by_row = ("x", "x_scale", "indices")
    aliases: ClassVar[Mapping[str, str]] = {
        **{"per_token_scale": "x_scale", "weight": "w", "y": "out", "dy": "dout"},
    }

    def from_files(self, tensors: Tensors) -> Tensors:
        sizes, x = (tensors.get(name, np.zeros(0, int)) for name in ("group_sizes", "x"))
        if x.ndim == 2 and sizes.sum() > len(x):
            output.note(
                f"note: group_sizes add up to {sizes.sum()}, but x has {len(x)} rows; if they are "
                "running totals, as Ascend's group_list is by default, give their differences"
            )
        return super().from_files(tensors)

    def indices(self, arguments: Arguments) -> np.ndarray:
        return reference.groups_of(arguments["group_sizes"], len(arguments["x"]))

    def shrinkers(self) -> Sequence[shrinkers.Shrinker]:
        return [functools.partial(self._smaller, each) for each in shrinkers.of(_BY_ROW)]

    def _smaller(self, shrinker: Callable[..., Any], stored: Arguments) -> Iterator[Arguments]:
        for less in map(dict, shrinker({**stored, "indices": self.indices(stored)})):
            count, groups = len(less["w"]), less.pop("indices")[:, 0]
            yield less | {"group_sizes": np.bincount(groups, minlength=count)[:count]}


def _faults(given: Arguments) -> Iterator[Fault]:
    x, w, sizes = given["x"], given["w"], given["group_sizes"]
    totals = sizes_within(sizes, len(x)).cumsum()
    for what, ends in {
        "sizes are taken as running totals": sizes,
        "running totals are taken as sizes": totals.cumsum(),
    }.items():
        groups = np.searchsorted(np.maximum.accumulate(ends), np.arange(len(x)), "right")[:, None]
        fix = "on Ascend, group_list_type=1 takes sizes, and the default takes running totals"
        yield Fault("group-list-type", what, fix, {"indices": groups})
    if w.shape[1] == w.shape[2] and given.get("w_scale") is None:
        fix = "w is (E, K, N); transformers stores (E, N, K)"
        yield Fault("weights-transposed", "each matrix is transposed", fix, {"w": w.mT})
    yield from misrouting.lost_channels(x, w.shape[2])
    for name in ("x_scale", "w_scale"):
        yield from misrouting.of_scale(name, given.get(name))


def weights(shape: str, scale: str, eight_bits: Any = np.int8) -> Drawn:
    """Matrices that keep the size of their input; in 8 bits if the case has this `scale`."""

    def drawn(given: Arguments, _: object) -> Any:
        sizes = _sizes(shape, given)
        if given.get(scale) is None:
            return Normal(sizes[1] ** -0.5)
        return Random(sizes, np.dtype(eight_bits), Quantised(Normal(), 1 / 40, 127))

    return drawn


def scales(shape: str, block: int | None = None) -> Drawn:
    """For `weights`: one for each column, or for each square block."""

    def drawn(given: Arguments, _: object) -> Any:
        count, terms, columns = _sizes(shape, given)
        sizes = (count, terms // block, columns // block) if block else (count, 1, columns)
        step = terms**-0.5 / 40
        return Random(sizes, np.dtype(np.float32), Uniform(step / 2, 3 * step / 2))

    return drawn


def _sizes(shape: str, given: Arguments) -> tuple[int, ...]:
    return Signature("", [tensor("w", shape)]).shape("w", dict(given))


def _group_sizes(share: float) -> Drawn:
    """Uneven groups that take this share of the rows."""
    return lambda given, rng: rng.multinomial(
        int(share * given["M"]), rng.dirichlet(np.ones(given["E"]))
    )


def _x(given: Arguments, _: object) -> Any:
    int8 = Random((given["M"], given["K"]), np.dtype(np.int8), Quantised(Normal(), 1 / 40, 127))
    return Normal() if given.get("x_scale") is None else int8


_VALUES = {"x": _x, "w": weights("E K N", "w_scale"), "group_sizes": _group_sizes(1)}
_SMALL = {"M": 40, "K": 64, "N": 48, "E": 5, **_VALUES, "group_sizes": _group_sizes(0.8)}
SAMPLES: dict[str, Arguments] = {
    "default": {"M": 512, "K": 256, "N": 128, "E": 8, **_VALUES},
    "int8": _SMALL | {"w_scale": scales("E K N")},
    "w8a8": _SMALL
    | {"w_scale": scales("E K N"), "out_dtype": "bfloat16"}
    | {"x_scale": lambda given, rng: rng.uniform(0.01, 0.04, (given["M"], 1))},
    "fp8-blocks": _SMALL
    | {"K": 128, "N": 128, "w_scale": scales("E K N", 64)}
    | {"w": weights("E K N", "w_scale", ml_dtypes.float8_e4m3fn)},
    "gradients": _SMALL | {"grad": True},
}
OP = GroupedMatmul(
    GROUPED_MATMUL,
    reference.grouped_matmul,
    SAMPLES,
    function="lab.ops.grouped_matmul.library:grouped_matmul",
    faults=_faults,
)
