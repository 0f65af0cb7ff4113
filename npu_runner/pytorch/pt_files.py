"""`python -m npu_runner read-pt FOLDER FILE...`: the tensors of `torch.save` files, as safetensors.

File N becomes FOLDER/N.safetensors. A tensor is named by its keys and places, joined with dots,
and a file's only value has no name. Prints, as JSON, the names of each file's other values.
"""

from __future__ import annotations

import json
import pickle
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from npu_runner.core import tensors
from npu_runner.worker import Unavailable, one_line, require_torch


def main(argv: Sequence[str]) -> int:
    folder, *files = map(Path, argv)
    others = []
    for number, path in enumerate(files):
        try:
            require_torch()
            arrays, names = _read(path)
        except (Unavailable, ValueError) as error:
            print(f"cannot read {path}: {error}", file=sys.stderr)
            return 2
        with open(folder / f"{number}.safetensors", "wb") as file:
            tensors.write(file, arrays)
        others.append(names)
    print(json.dumps(others))
    return 0


def _read(path: Path) -> tuple[tensors.Arrays, list[str]]:
    import torch

    from npu_runner.pytorch.convert import to_numpy

    if torch.__version__ < "2.6":  # a TorchVersion compares as a version
        raise ValueError(
            f"in PyTorch {torch.__version__} a file can run code despite weights_only; name a "
            "Python that has 2.6 or later with --runner-python"
        )
    try:
        values = dict(_leaves(torch.load(path, map_location="cpu", weights_only=True), ()))
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        problem = f"it holds a {found[1]}" if found else "it is not what torch.save writes"
        raise ValueError(
            f"{problem}, and only tensors are read, since a pickle can run code; save a dict of "
            "CPU tensors"
        ) from None
    except Exception as error:
        raise ValueError(
            f"it is truncated, or not from torch.save ({one_line(error):.90})"
        ) from None
    arrays = {}
    for name, value in values.items():
        if isinstance(value, torch.Tensor):
            try:
                arrays[name] = tensors.as_stored(name, to_numpy(value))
            except (TypeError, RuntimeError) as error:
                raise ValueError(f"a store cannot hold its tensor {name!r}: {error}") from None
    return arrays, [name for name, x in values.items() if name not in arrays and x is not None]


def _leaves(value: object, keys: tuple[str, ...]) -> Iterator[tuple[str, object]]:
    if isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, (*keys, str(key)))
    else:
        yield ".".join(keys), value
