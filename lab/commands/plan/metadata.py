"""Ascend's metadata buffer: the work split that aclnnFlashAttnMetadata writes."""

import codecs
import dataclasses
import io
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lab.intake.text import read_text
from npu_runner.core import tensors

SLOT_WORDS = 16  # of the header, and of each core
FIRST_CORES = (36, 72)  # cube and vector, where the header does not count them
_NPY_MARK = b"\x93NUMPY"
_PRINTED_ARRAY = re.compile(r"\b(?:tensor|array)\(|\b(?:device|dtype)=[^,)]*|shape=\([^)]*\)")
_EMPTY_CELL = re.compile(r"(?:^|[,;])\s*[,;]\s*\d")


class Position(NamedTuple):
    """A block of work. Positions are ordered as the cores run them."""

    bn2: int  # sequence * KV heads + KV head; of query heads if `Metadata.by_query_head`
    m: int  # block of query rows; the query heads of one bn2 share the rows
    s2: int  # block of keys


class CubeCore(NamedTuple):
    section: int
    core: int
    start: Position
    end: Position  # the first block that this core does not run
    first_workspace: int


class VectorCore(NamedTuple):
    """A share of the rows of one merge."""

    section: int
    core: int
    bn2: int
    m: int
    workspace: int
    workspaces: int
    first_row: int
    rows: int


@dataclasses.dataclass(frozen=True)
class Metadata:
    """A decoded buffer. Idle cores are left out."""

    header: str  # "first"; "flagged" adds the flash-decode flag; "counted" adds the cores
    sections: int
    cores: int  # cube cores, idle ones included
    by_query_head: bool
    flash_decode: bool | None  # None in the first header, which has no such flag
    query_block: int
    key_block: int
    cube_cores: list[CubeCore]
    vector_cores: list[VectorCore]


def decode(words: np.ndarray) -> Metadata:
    """Reads each header. A second word of 0 or 1 is a flag, since no block has so few rows."""
    if words.dtype.kind not in "iu":
        raise ValueError(f"it has dtype {words.dtype}; Ascend's metadata is int32")
    words = words.reshape(-1)
    if len(words) < SLOT_WORDS:
        raise ValueError(f"it has {len(words)} words, and the header alone has {SLOT_WORDS}")
    sections, *header = words[:7].tolist()
    flag = bool(header.pop(0)) if header[0] in (0, 1) else None
    if sections < 1 or min(header[:2]) < 2:
        raise ValueError(
            f"it starts {words[:4].tolist()}, not with a section count and two block sizes; "
            "copy the buffer from the device after the metadata op has finished"
        )
    variant = "first" if flag is None else "counted" if header[2] else "flagged"
    cube_count, vector_count, split = header[2:] if variant == "counted" else (*FIRST_CORES, 0)
    if not 0 < cube_count <= vector_count or split not in (0, 1):
        raise ValueError(
            f"its words 4 to 6 are {header[2:]}, not the counts of cube and vector cores and a "
            "split of 0 or 1, so it is damaged or of a later layout"
        )
    end = SLOT_WORDS * (1 + sections * (cube_count + vector_count))
    if len(words) < end:
        raise ValueError(
            f"it has {len(words)} words, but its header counts {sections} section(s), which take "
            f"{end}; save the whole buffer"
        )
    slots = words[SLOT_WORDS:end].reshape(-1, SLOT_WORDS)[:, :7].tolist()
    cubes = [
        CubeCore(*divmod(i, cube_count), Position(*slot[:3]), Position(*slot[3:6]), slot[6])
        for i, slot in enumerate(slots[: sections * cube_count])
        if any(slot)
    ]
    vectors = [
        VectorCore(*divmod(i, vector_count), *slot[:6])
        for i, slot in enumerate(slots[sections * cube_count :])
        if slot[5]
    ]
    for cube in cubes:
        if min(*cube.start, *cube.end) < 0 or cube.end < cube.start:
            raise ValueError(
                f"cube core {cube.core} of section {cube.section} runs from {tuple(cube.start)} to "
                f"{tuple(cube.end)}, so it is damaged or not laid out for {cube_count} cube and "
                f"{vector_count} vector cores"
            )
    return Metadata(
        variant, sections, cube_count, bool(split), flag, header[0], header[1], cubes, vectors
    )


def read_metadata(path: Path) -> Metadata:
    """From raw little-endian int32, .npy, safetensors, or text that lists the words."""
    try:
        return decode(_read_words(path))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError) as error:
        raise ValueError(f"cannot read {path} as Ascend's metadata: {error}") from None


def _read_words(path: Path) -> np.ndarray:
    data = path.read_bytes()
    if data.startswith(_NPY_MARK):
        return np.load(io.BytesIO(data), allow_pickle=False)
    if data.startswith(b"PK\x03\x04"):
        raise ValueError("it is an archive or a pickle; save it with .cpu().numpy().tofile(PATH)")
    if data[4:10] == b'\0\0\0\0{"':
        with open(path, "rb") as file:
            arrays, _ = tensors.read(file)
        if "metadata" not in arrays and len(arrays) != 1:
            raise ValueError(f"it holds {', '.join(arrays)}, and no tensor named metadata")
        return arrays.get("metadata", next(iter(arrays.values())))
    if data[2:4] == b"\0\0" and not data.startswith(codecs.BOM_UTF32_LE):
        return np.frombuffer(data, "<i4", count=len(data) // 4)
    return _parse_words(read_text(path))


def _parse_words(text: str) -> np.ndarray:
    words = []
    for number, line in enumerate(text.splitlines(), start=1):
        line = "" if line.lstrip().startswith("# ") else _PRINTED_ARRAY.sub("", line)
        if _EMPTY_CELL.search(line):
            raise ValueError(f"line {number} has an empty cell, which would shift the later words")
        for word in re.findall(r"""[^\s,;\[\]()"']+""", line):
            try:
                value = float(int(word, 16) if word.lower().startswith("0x") else word)
            except (ValueError, OverflowError):
                value = np.nan
            if not value.is_integer() or abs(value) >= 2**32:
                advice = "print every word" if word == "..." else "list only the words"
                raise ValueError(f"line {number} has {word!r}, not a 32-bit integer; {advice}")
            words.append(int(value))
    return np.array(words, np.int64)
