"""What flags say about tensors whose files do not: `--dtype` and `--shape`, each maybe by name."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence

import ml_dtypes
import numpy as np

from lab.ops.values import float_dtype

_SHORT = {"fp8": "float8_e4m3fn", "float8_e4m3": "float8_e4m3fn", "fp64": "float64"}
_OTHERS = (
    *("float64", "float8_e4m3fn", "float8_e5m2", "bool"),
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
)


@dataclasses.dataclass(frozen=True)
class Formats:
    """The key "" stands for every tensor that is not named."""

    dtypes: Mapping[str, np.dtype] = dataclasses.field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    runner_python: str | None = None  # it reads .pt files

    @property
    def common(self) -> np.dtype | None:
        """What floats are rounded to. Any other dtype with no name is that of raw files."""
        dtype = self.dtypes.get("")
        return dtype if dtype is not None and "float" in dtype.name else None

    @classmethod
    def parse(
        cls, dtypes: Sequence[str], shapes: Sequence[str], runner_python: str | None
    ) -> "Formats":
        return cls(
            _by_name("dtype", dtypes, dtype_named), _by_name("shape", shapes, _shape), runner_python
        )


def _by_name[T](flag: str, items: Sequence[str], parse: Callable[[str], T]) -> dict[str, T]:
    found: dict[str, T] = {}
    for item in items:
        name, _, text = map(str.strip, item.rpartition("="))
        if found.setdefault(name, parse(text)) != parse(text):
            raise ValueError(f"--{flag} is given twice; name each tensor, as in --{flag} x={text}")
    return found


def dtype_named(text: str) -> np.dtype:
    name = text.lower().removeprefix("torch.")
    if (name := _SHORT.get(name, name)) in _OTHERS:
        return np.dtype(getattr(ml_dtypes, name, name))
    try:
        return float_dtype(name)
    except ValueError as error:
        raise ValueError(f"{error}, or one of {', '.join(_OTHERS)}") from None


def _shape(text: str) -> tuple[int, ...]:
    sizes = [word for word in re.split(r"[,x×\s]+", text.strip("[]()")) if word]
    if not all(size.isdecimal() for size in sizes):
        raise ValueError(f"--shape {text} must be whole numbers, such as 4,128 or x=4,128")
    return tuple(map(int, sizes))


def holds_bits(name: str, array: np.ndarray, dtype: np.dtype, beside_floats: bool) -> bool:
    """Whether integers are the bits of `dtype` values, and not indices; ValueError if in doubt.

    As bits, an index is a float too small for any real tensor, and -1 is NaN.
    """
    if array.dtype.kind not in "iu" or array.itemsize != dtype.itemsize or array.itemsize > 2:
        return False
    if array.dtype == np.int8:  # quantised values; FP8 travels as uint8
        return False
    with np.errstate(invalid="ignore"):
        sizes = np.abs(array[array != 0].view(dtype).astype(np.float32))
    unlikely = ~(sizes >= max(float(ml_dtypes.finfo(dtype).smallest_normal), 2.0**-40))
    if unlikely.all() and (unlikely.size or beside_floats):
        return False
    may_be_indices = beside_floats and array.dtype.kind == "i" and array.min(initial=0) >= -1
    if may_be_indices or (array.itemsize == 2 and unlikely.sum() > 0.05 * unlikely.size):
        raise ValueError(
            f"{name} holds {array.dtype}, which may be integers or the bits of {dtype} values; add "
            f"--dtype {name}={array.dtype} or --dtype {name}={dtype}"
        )
    return True


def converted(name: str, array: np.ndarray, dtype: np.dtype, *, cast: bool = True) -> np.ndarray:
    """Takes integers of a narrow float's size as its bits; with `cast`, rounds other values."""
    is_float = "float" in dtype.name
    if is_float and array.dtype.kind in "iu" and array.itemsize == dtype.itemsize <= 2:
        return array.view(dtype)
    if not cast:
        return array
    with np.errstate(all="ignore"):
        rounded = array.astype(dtype)
    if not is_float and (rounded != array).any():
        raise ValueError(f"{name} has values that {dtype} cannot hold")
    if np.isfinite(rounded).sum() < np.isfinite(array).sum():
        raise ValueError(f"{name} has values too large for {dtype}; use --dtype bfloat16")
    return rounded
