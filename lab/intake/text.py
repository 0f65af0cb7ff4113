"""Text files as editors, spreadsheets and Windows save them."""

import codecs
import os
import re
import unicodedata
from pathlib import Path

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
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
    text = _decode(data)
    if text is None or "\0" in text:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or GBK; save it as UTF-8")
    if not text.isascii() or "\x1a" in text:
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text).replace("\xa0", " "))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes) -> str | None:
    encodings = [encoding for mark, encoding in _MARKS if data.startswith(mark)][:1]
    if not encodings and 0 in data[:2]:
        encodings = ["utf-16-be" if data[0] == 0 else "utf-16-le"]
    for encoding in encodings or ("utf-8", "gb18030", "cp1252"):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if encoding != "gb18030" or _is_chinese(text):
            return text
    return None


def _is_chinese(text: str) -> bool:
    """An accented Latin letter and the letter after it also decode as GBK, to a rare character."""
    wide = [character for character in text if not character.isascii()]
    common = sum(bool(character.encode("gb2312", "ignore")) for character in wide)
    return 2 * common >= len(wide)
