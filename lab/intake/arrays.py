"""Users' tensors from safetensors, npz, npy, pt and raw files. The lab never opens a pickle."""

import functools
import math
import re
import zipfile
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from lab import room
from lab.intake import pt_files
from lab.intake.formats import Formats, converted
from lab.ops import OPS
from lab.ops.op import Op
from lab.records import canonical_key
from npu_runner.core import tensors
from npu_runner.ops.custom import CUSTOM_OP

RAW_SUFFIX = ".bin"
SUFFIXES = (".safetensors", ".npz", ".npy", RAW_SUFFIX, *pt_files.SUFFIXES)
PICKLE_SUFFIXES = (".pkl", ".pickle", ".ckpt")
# msprobe writes one tensor a file, such as NPU.npu_rms_norm.0.forward.input.1.pt.
_MSPROBE = re.compile(
    r".*\.(?:(forward|backward)[.\d]*\.(input|output|kwargs|parameters)|parameters_grad[.\d]*?)"
    r"((?:\.\w+)*)"
)
# A backward pass takes the results' cotangents, and gives the arguments' gradients.
_PLACES = {
    "forward.input": "input",
    "forward.output": "output",
    "backward.input": "cotangent",
    "backward.output": "gradient",
}
_UNNAMED_BYTE = np.dtype("V1")  # how NumPy saves FP8


def holds_tensors(path: Path) -> bool:
    if path.suffix.lower() in PICKLE_SUFFIXES:
        raise ValueError(
            f"{path} is a pickle, which can run code and is never opened; save the tensors with "
            "safetensors.torch.save_file, or with torch.save as a .pt file"
        )
    return path.suffix.lower() in SUFFIXES


def is_raw(path: Path) -> bool:
    return path.suffix.lower() == RAW_SUFFIX


def read_tensors(
    paths: Sequence[Path], renames: Mapping[str, str], formats: Formats, op: str | None = None
) -> dict[str, np.ndarray]:
    """The tensors of all the files together, under the names of `op` or of the op that fits best.

    A file's one tensor is named after the file. A `--dtype` with a name is applied.
    """
    for path in paths:
        room.require_memory(path.stem, path.stat().st_size)
    pickled = [path for path in paths if path.suffix.lower() in pt_files.SUFFIXES]
    loaded = pt_files.read(pickled, formats.runner_python)
    loaded |= {path: _read(path) for path in paths if path not in loaded and not is_raw(path)}
    stems = [path.stem for path in paths]
    keys = [key for path in paths for key in loaded.get(path, [path.stem])]

    def name_under(its: Op, key: str) -> str:
        name = renames.get(key) or renames.get(_short(key, stems)) or _short(key, stems)
        if its.name == CUSTOM_OP or name.partition(".")[0] in _PLACES.values():
            return name
        return its.aliases.get(canonical_key(name), canonical_key(name))

    best = max(OPS.values(), key=lambda its: fit(its, [name_under(its, key) for key in keys]))
    name_of = functools.partial(name_under, OPS[op] if op else best)
    found: dict[str, np.ndarray] = {}
    origins: dict[str, str] = {}
    unused = set(renames)
    for path in paths:
        if is_raw(path):
            loaded[path] = {path.stem: _raw_array(path, name_of(path.stem), formats)}
        for key, array in loaded[path].items():
            unused -= {key, _short(key, stems)}
            if (name := name_of(key)) == "none":
                continue
            if name in found:
                raise ValueError(
                    f"{origins[name]} and {key!r} of {path} are both {name}; add one case at a time"
                )
            found[name], origins[name] = _typed(name, array, formats), f"{key!r} of {path}"
    for flag, names in (("rename", unused), ("dtype", formats.dtypes.keys() - {"", *found})):
        if names:
            raise ValueError(
                f"--{flag} names {min(names)!r}, but the tensors are {', '.join(found)}"
            )
    raw = [name_of(path.stem) for path in paths if is_raw(path)]
    if "" in formats.dtypes and formats.common is None and not raw:
        raise ValueError(f"--dtype {formats.dtypes['']} needs a tensor's name, as NAME=DTYPE")
    if any(name not in raw if name else not raw for name in formats.shapes):
        raise ValueError(
            f"--shape is only for .bin files, which here hold: {', '.join(raw) or '-'}"
        )
    return found


def fit(op: Op, names: Collection[str]) -> tuple[int, bool, int, int]:
    """Ranks the ops that tensors of these names may be for."""
    inputs, outputs = (len({*names} & {*its}) for its in (op.inputs, op.outputs))
    known = len({*names} & {*op.signature.tensors, *op.outputs}) if inputs else 0
    return known, 0 < inputs == len(op.inputs), inputs, outputs


def _short(key: str, stems: Collection[str]) -> str:
    """KIND.N for a tensor that has a place and no name. `stems` are the names of all the files."""
    if not (dumped := _MSPROBE.fullmatch(key)):
        return re.sub(r"^arr_(?=\d+$)", "input.", key)  # from np.savez(file, x, w)
    place = dumped[3].split(".")[1:] or ["0"]
    if len(place) > 1 and place[-1] == "0" and f"{key[:-1]}1" not in stems:
        place.pop()  # a list of one tensor
    if kind := _PLACES.get(f"{dumped[1]}.{dumped[2]}"):
        return ".".join([kind, *place])
    return "d" * (not dumped[1]) + "_".join(place)


def _typed(name: str, array: np.ndarray, formats: Formats) -> np.ndarray:
    if array.dtype == _UNNAMED_BYTE:
        dtype = formats.dtypes.get(name, formats.dtypes.get(""))
        if dtype is None or dtype.itemsize != 1:
            raise ValueError(
                f"{name} holds bytes with no dtype, as NumPy saves FP8; say which, as in --dtype "
                f"{name}=float8_e4m3fn"
            )
        return array.view(dtype)
    return converted(name, array, formats.dtypes[name]) if name in formats.dtypes else array


def _raw_array(path: Path, name: str, formats: Formats) -> np.ndarray:
    """Little-endian, in row-major order."""
    shape = formats.shapes.get(name, formats.shapes.get(""))
    dtype = formats.dtypes.get(name, formats.dtypes.get(""))
    if shape is None or dtype is None:
        raise ValueError(
            f"{path} is raw bytes, and needs a shape and a dtype, as in --shape {name}=4,128 "
            f"--dtype {name}=float16; if torch.save wrote it, rename it to .pt"
        )
    if (size := path.stat().st_size) != (needed := math.prod(shape) * dtype.itemsize):
        raise ValueError(
            f"{path} has {size} bytes, and {dtype} {list(shape)} takes {needed}; check --shape "
            f"{name}= and --dtype {name}="
        )
    return np.fromfile(path, dtype).reshape(shape)


def _read(path: Path) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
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
            advice = "; NumPy cannot store float8_e5m2, so save x.view(np.uint8) and give --dtype"
            raise ValueError(
                f"cannot read {path}: {error}{advice * ('<f1' in str(error))}"
            ) from None


def _numpy_array(file: IO[bytes]) -> np.ndarray:
    array = np.lib.format.read_array(file, allow_pickle=False)
    # NumPy's format has no name for bfloat16, and saves it as two raw bytes.
    if array.dtype.kind == "V" and array.itemsize == 2:
        return array.view(tensors.BFLOAT16)
    return array if array.dtype == _UNNAMED_BYTE else tensors.as_stored("of this file", array)


def in_dtype(
    op: Op, name: str, array: np.ndarray, dtype: np.dtype | None, *, cast: bool
) -> np.ndarray:
    """Takes 16-bit integers as the bits of `dtype`; with `cast`, rounds floats to it."""
    known = name in (*op.signature.options, *op.outputs)
    if not known or op.signature.row(name).kind != "input" or array.itemsize == 1:  # as a cache
        return array
    if array.dtype.kind in "iu" and array.itemsize == 2 and (dtype is None or dtype.itemsize != 2):
        raise ValueError(
            f"{name} holds {array.dtype}; if those are the bits of bfloat16 values, say "
            "--dtype bfloat16"
        )
    return array if dtype is None else converted(name, array, dtype, cast=cast)
