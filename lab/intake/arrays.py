"""Users' tensors from safetensors, npz and npy files, under the library's names. No pickle."""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from lab.cases import room
from lab.intake.records import canonical_key
from lab.ops import OPS, Op
from npu_runner.core import tensors

SUFFIXES = (".safetensors", ".npz", ".npy")
PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt")


def holds_tensors(path: Path) -> bool:
    if path.suffix.lower() in PICKLE_SUFFIXES:
        raise ValueError(
            f"{path} is a pickle, which can run code and is never opened; save the tensors with "
            "safetensors.torch.save_file"
        )
    return path.suffix.lower() in SUFFIXES


def read_tensors(paths: Sequence[Path], renames: Mapping[str, str]) -> dict[str, np.ndarray]:
    """The tensors of all the files together. An npy file's tensor is named after the file."""
    found: dict[str, np.ndarray] = {}
    origins: dict[str, str] = {}
    unused = set(renames)
    aliases = {alias: name for op in OPS.values() for alias, name in op.aliases.items()}
    for path in paths:
        for key, array in _read(path).items():
            unused.discard(key)
            name = canonical_key(renames.get(key, key))
            name = aliases.get(name, name)
            if name == "none":
                continue
            if name in found:
                raise ValueError(
                    f"{origins[name]} and {key!r} of {path} are both {name}; add one case at a time"
                )
            found[name], origins[name] = array, f"{key!r} of {path}"
    if unused:
        raise ValueError(f"--rename names {min(unused)!r}, but the tensors are {', '.join(found)}")
    return found


def _read(path: Path) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        room.require_memory(path.stem, path.stat().st_size)
        try:
            if path.suffix.lower() == ".safetensors":
                return tensors.read(file)[0]
            if path.suffix.lower() == ".npy":
                return {path.stem: _numpy_array(file)}
            with zipfile.ZipFile(file) as archive:
                members = [item for item in archive.infolist() if item.filename.endswith(".npy")]
                room.require_memory(path.stem, sum(item.file_size for item in members))
                return {
                    Path(item.filename).stem: _numpy_array(archive.open(item)) for item in members
                }
        except (zipfile.BadZipFile, zlib.error, EOFError):
            raise ValueError(f"cannot read {path}: it is truncated, or not an npz file") from None
        except ValueError as error:
            raise ValueError(f"cannot read {path}: {error}") from None


def _numpy_array(file: IO[bytes]) -> np.ndarray:
    array = np.lib.format.read_array(file, allow_pickle=False)
    # NumPy's format has no name for bfloat16, and saves it as two raw bytes.
    if array.dtype.kind == "V" and array.itemsize == 2:
        return array.view(tensors.BFLOAT16)
    return tensors.as_stored("of this file", array)


def in_dtype(
    op: Op, name: str, array: np.ndarray, dtype: np.dtype | None, *, cast: bool
) -> np.ndarray:
    """Takes 16-bit integers as the bits of `dtype`; with `cast`, rounds floats to it."""
    if not op.has_case_dtype(name) or array.itemsize == 1:  # an 8-bit cache stays one
        return array
    if array.dtype.kind in "iu" and array.itemsize == 2:
        if dtype is None or dtype.itemsize != 2:
            raise ValueError(
                f"{name} holds {array.dtype}; if those are the bits of bfloat16 values, say "
                "--dtype bfloat16"
            )
        return array.view(dtype)
    if dtype is None or not cast:
        return array
    with np.errstate(over="ignore"):
        rounded = array.astype(dtype)
    if np.isinf(rounded).sum() > np.isinf(array).sum():
        raise ValueError(f"{name} has values too large for {dtype}; use --dtype bfloat16")
    return rounded
