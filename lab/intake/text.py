"""Text files as editors, spreadsheets and Windows save them."""

import os
import re
import unicodedata
from pathlib import Path

import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "cp1252"]
_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")


def read_text(path: str | os.PathLike[str]) -> str:
    """The file's text with plain newlines; ValueError if it cannot be read or is not text."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith(_WORKBOOK_MARKS):
        raise ValueError(f"{path} is a workbook or an archive, not text; save the sheet as CSV")
    # These files are numbers and identifiers, which score badly as prose in any encoding. So only
    # their start is scored, and leniently: what counts is that the whole file decodes.
    found = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=16, threshold=10.0, cp_isolation=_ENCODINGS
    ).best()
    if found is None or "\0" in (text := str(found)):
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or GBK; save it as UTF-8")
    if not text.isascii() or "\x1a" in text:
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text).replace("\xa0", " "))
    return text.replace("\r\n", "\n").replace("\r", "\n")
