"""The text dumps of Huawei's example program: a header with the shape, then one number a line."""

import math
import os
import re
from dataclasses import dataclass

import numpy as np

from lab.intake.text import read_text
from lab.records import shorten

_HEADER = re.compile(r"^.*?shape\s*=\s*\[([\d,; ]+)\](.*)$", re.MULTILINE | re.IGNORECASE)
_FILE_NAMES = ("fa_npu_out_", "fa_cpu_ref_", "fa_prec_cmp_")


@dataclass(frozen=True)
class Dump:
    values: np.ndarray  # float64 (1, N, S, D): the first sequence, printed to 8 decimals
    case: str  # the name that the program was given


def is_dump(path: str | os.PathLike[str]) -> bool:
    return os.path.basename(path).startswith(_FILE_NAMES) or bool(
        _HEADER.search(read_text(path)[:4096])
    )


def read_dump(path: str | os.PathLike[str]) -> Dump:
    """Reads fa_npu_out_NAME.txt or fa_cpu_ref_NAME.txt; ValueError if it is damaged."""
    text = read_text(path)
    header = _HEADER.search(text[:4096])
    if header is None:
        raise ValueError(
            f"{path} does not start with '# shape=[1,N,S,D]', so it is not a dump of outputs; "
            "give the file fa_npu_out_NAME.txt"
        )
    shape = tuple(int(size) for size in re.findall(r"\d+", header[1]))
    lines = text[header.end() :].split("\n")
    try:
        values = np.array([line for line in lines if line], np.float64)
    except ValueError:
        first = text.count("\n", 0, header.end()) + 1
        entries = ((number, line.strip(' \t"')) for number, line in enumerate(lines, first))
        values = np.array([_value(path, at, line) for at, line in entries if line[:1] not in "#"])
    if values.size != math.prod(shape):
        cause = "is truncated" if values.size < math.prod(shape) else "is damaged"
        raise ValueError(
            f"{path} {cause}: it holds {values.size} numbers, and its shape {list(shape)} has "
            f"{math.prod(shape)}; copy it again"
        )
    if len(lines) > 2 and lines[-1] and _decimals(lines[-1]) < _decimals(lines[-2]) == 8:
        raise ValueError(f"{path} is truncated within its last number; copy it again")
    name = re.search(r"case=(.*?)\s*(?:elems=|$)", header[2])
    return Dump(values.reshape(shape), name[1] if name else "")


def _decimals(line: str) -> int:
    return 8 if line[-1:].isalpha() else len(line.strip().partition(".")[2])


def _value(path: str | os.PathLike[str], line: int, text: str) -> float:
    try:
        # A decimal comma, and Windows' "-nan(ind)".
        return float(text.rstrip(",;").replace(",", ".").partition("(")[0])
    except ValueError:
        raise ValueError(
            f"{path}, line {line}, column 1: {shorten(text)} is not a number"
        ) from None
