"""Seeded tensors, described first and drawn later."""

import dataclasses
import math
import zlib
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

CHUNK_ELEMENTS = 2**20
_DTYPE_NAMES = {
    **dict.fromkeys(("float16", "fp16", "f16", "half"), np.float16),
    **dict.fromkeys(("bfloat16", "bf16"), ml_dtypes.bfloat16),
    **dict.fromkeys(("float32", "fp32", "f32"), np.float32),
}


def float_dtype(name: DTypeLike) -> np.dtype:
    key = name.strip().lower() if isinstance(name, str) else np.dtype(name).name
    if key not in _DTYPE_NAMES:
        raise ValueError(f"dtype={name!r} must be float16, bfloat16 or float32")
    return np.dtype(_DTYPE_NAMES[key])


@dataclasses.dataclass(frozen=True)
class Normal:
    std: float = 1.0

    def draw(self, rng: np.random.Generator, count: int, dtype: DTypeLike) -> np.ndarray:
        return rng.standard_normal(count, np.float32) * np.float32(self.std)


@dataclasses.dataclass(frozen=True)
class Uniform:
    low: float
    high: float

    def draw(self, rng: np.random.Generator, count: int, dtype: DTypeLike) -> np.ndarray:
        return self._stretch(rng.random(count, np.float32))

    def _stretch(self, unit: np.ndarray) -> np.ndarray:
        low, high = np.float32(self.low), np.float32(self.high)
        return unit * (high - low) + low


@dataclasses.dataclass(frozen=True)
class ExampleUniform(Uniform):
    """The values of Huawei's example program. Such tensors share one MT19937, in their order."""

    def draw(self, rng: Any, count: int, dtype: DTypeLike) -> np.ndarray:
        words = rng.randint(0, 2**32, count, np.uint32)
        unit = np.minimum(words.astype(np.float32) / np.float32(2**32), np.float32(1 - 2.0**-24))
        values, info = self._stretch(unit), ml_dtypes.finfo(dtype)
        # The program drops the low bits instead of rounding, and flushes subnormals.
        values[np.abs(values) < np.float32(info.smallest_normal)] *= 0
        dropped = 23 - info.nmant
        return (values.view(np.uint32) >> dropped << dropped).view(np.float32)


@dataclasses.dataclass(frozen=True)
class Bernoulli:
    chance: float

    def draw(self, rng: np.random.Generator, count: int, dtype: DTypeLike) -> np.ndarray:
        return rng.random(count, np.float32) < self.chance


@dataclasses.dataclass(frozen=True)
class Quantised:
    """`values` in units of `step`, for an 8-bit dtype that holds up to `most`."""

    values: "Distribution"
    step: float
    most: float

    def draw(self, rng: np.random.Generator, count: int, dtype: DTypeLike) -> np.ndarray:
        steps = (self.values.draw(rng, count, dtype) / self.step).clip(-self.most, self.most)
        return steps.round() if dtype == np.int8 else steps


type Distribution = Normal | Uniform | Bernoulli | Quantised


@dataclasses.dataclass(frozen=True)
class Random:
    """A tensor that has not been drawn yet."""

    shape: tuple[int, ...]
    dtype: np.dtype
    values: Distribution

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def check(self, name: str) -> None:
        if isinstance(self.values, Uniform):
            low, high = self.values.low, self.values.high
            most = min(float(ml_dtypes.finfo(self.dtype).max), 1e38)
            if not -most <= low <= high <= most:
                raise ValueError(
                    f"{name} has the range {low} to {high}; the minimum must not exceed the "
                    f"maximum, and in {self.dtype} both must lie within ±{most:g}"
                )


type Tensor = Random | np.ndarray


def draw(tensors: Mapping[str, Tensor], seed: int) -> dict[str, np.ndarray]:
    """The arrays. Apart from `ExampleUniform`, a tensor's values do not depend on the others."""
    shared = np.random.RandomState(seed)
    arrays = {}
    for name, tensor in tensors.items():
        if isinstance(tensor, Random):
            rng: Any = np.random.default_rng([seed, zlib.crc32(name.encode())])
            if isinstance(tensor.values, ExampleUniform):
                rng = shared
            flat = np.empty(tensor.size, tensor.dtype)
            for start in range(0, flat.size, CHUNK_ELEMENTS):
                part = flat[start : start + CHUNK_ELEMENTS]
                part[:] = tensor.values.draw(rng, part.size, tensor.dtype)
            tensor = flat.reshape(tensor.shape)
        arrays[name] = tensor
    return arrays
