"""Safetensors files as NumPy arrays, bfloat16 and FP8 exact whether or not ml_dtypes is installed.

The safetensors package cannot hold bfloat16 without ml_dtypes or torch, nor hash what it reads and
writes, so this module handles the format (a JSON header, then raw bytes) itself.
"""

from __future__ import annotations

import hashlib
import importlib
import json
import math
import os
from collections.abc import Mapping
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

Arrays = dict[str, np.ndarray]


def _ml_dtype(name: str, size: int) -> np.dtype:
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except ImportError:
        # The bits alone. Unlike a uint, this refuses arithmetic.
        return np.dtype([(name, f"<u{size}")])


BFLOAT16 = _ml_dtype("bfloat16", 2)
FLOAT8_E4M3, FLOAT8_E5M2 = _ml_dtype("float8_e4m3fn", 1), _ml_dtype("float8_e5m2", 1)
# The dtypes that NumPy lacks, under the name that ml_dtypes and PyTorch give them.
ML_DTYPES = {"bfloat16": BFLOAT16, "float8_e4m3fn": FLOAT8_E4M3, "float8_e5m2": FLOAT8_E5M2}

_DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype("bool"),
    "BF16": BFLOAT16,
    "F8_E4M3": FLOAT8_E4M3,
    "F8_E5M2": FLOAT8_E5M2,
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8
SKETCH = 8


def dtype_name(array: np.ndarray) -> str:
    """NumPy's name for the array's dtype, and those of `ML_DTYPES` with or without ml_dtypes."""
    return next((n for n, dtype in ML_DTYPES.items() if array.dtype == dtype), array.dtype.name)


def as_float32(value: ArrayLike) -> np.ndarray:
    """For bfloat16 too, with or without ml_dtypes."""
    array = np.asarray(value)
    if array.dtype == BFLOAT16:
        bits = np.left_shift(array.view(np.uint16), 16, dtype=np.uint32)
        return np.asarray(bits).view(np.float32)
    return array.astype(np.float32, copy=False)


def as_stored(name: str, value: ArrayLike) -> np.ndarray:
    """`value` as a contiguous little-endian array; ValueError if the format cannot hold it."""
    array = np.asarray(value, order="C")
    if array.dtype.byteorder == ">":
        array = array.astype(array.dtype.newbyteorder("<"))
    if array.dtype not in _CODES:
        raise ValueError(f"tensor {name!r} has dtype {array.dtype}; use a bool, integer or float")
    return array


def write(file: BinaryIO, arrays: Mapping[str, np.ndarray]) -> str:
    """Write arrays from `as_stored` and return the file's SHA-256. Equal arrays hash alike."""
    # Widest first, so that every tensor is aligned.
    names = sorted(arrays, key=lambda name: (-arrays[name].itemsize, name))
    header, offset = {}, 0
    for name in names:
        array = arrays[name]
        header[name] = {
            "dtype": _CODES[array.dtype],
            "shape": list(array.shape),
            "data_offsets": [offset, offset + array.nbytes],
        }
        offset += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    chunks: list[bytes | memoryview] = [len(text).to_bytes(_LENGTH_BYTES, "little"), text]
    chunks += [arrays[name].reshape(-1).view(np.uint8).data for name in names]
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        file.write(chunk)
    return digest.hexdigest()


def read(file: BinaryIO) -> tuple[dict[str, np.ndarray], str]:
    """A file's arrays and the SHA-256 of the very bytes they view; ValueError if it is damaged."""
    data = np.fromfile(file, np.uint8, os.fstat(file.fileno()).st_size)
    start = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
    if start > data.size:
        raise ValueError(f"it is truncated, or not a safetensors file ({data.size} bytes)")
    try:
        header = json.loads(data[_LENGTH_BYTES:start].tobytes())
        header.pop("__metadata__", None)
        entries = {
            name: (entry["dtype"], tuple(map(int, entry["shape"])), int(entry["data_offsets"][0]))
            for name, entry in header.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise ValueError("it is not a safetensors file (its header is unreadable)") from None
    arrays = {name: _view(name, data[start:], *entry) for name, entry in entries.items()}
    return arrays, hashlib.sha256(data.data).hexdigest()


def _view(name: str, body: np.ndarray, code: str, shape: tuple[int, ...], at: int) -> np.ndarray:
    if str(code) not in _DTYPES:
        raise ValueError(f"tensor {name!r} has dtype {code}, not one of {', '.join(_DTYPES)}")
    if min((at, *shape)) < 0:
        raise ValueError(f"tensor {name!r} has a negative size or offset")
    stop = at + math.prod(shape) * _DTYPES[code].itemsize
    if stop > body.size:
        raise ValueError(f"it is truncated ({stop - body.size} bytes short of tensor {name!r})")
    return np.require(body[at:stop].view(_DTYPES[code]).reshape(shape), requirements="A")


def sketch_signs(width: int) -> np.ndarray:
    """(SKETCH, width). Sums under these signs stand for an axis that is too large to store."""
    return np.random.RandomState(0).choice(np.array([-1, 1], np.float32), (SKETCH, width))
