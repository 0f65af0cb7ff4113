"""Text files as editors, spreadsheets and Windows save them."""

import math
import os
import re
import unicodedata

import charset_normalizer

# Those that docs/check/add.md promises. A few letters among numbers would fit a hundred others.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "cp1252"]
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")


def read_text(path: str | os.PathLike[str]) -> str:
    """The file's text with plain newlines; ValueError if it is not text."""
    # These files are no prose, so no language is looked for, and much punctuation is no fault.
    fits = charset_normalizer.from_path(
        path, 1, 2**14, threshold=math.inf, language_threshold=1.0, cp_isolation=_ENCODINGS
    )
    # Bytes are hardly ever valid UTF-8 by chance, but most UTF-8 is valid GBK too.
    found = next(
        (x for x in fits if "utf_8" in x.could_be_from_charset and b"\0" not in x.raw), fits.best()
    )
    if found is None or "\0" in (text := str(found)):
        raise ValueError(f"{path} is not text; save it as UTF-8, or a workbook's sheet as CSV")
    text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text).replace("\xa0", " "))
    return text.replace("\r\n", "\n").replace("\r", "\n")
