"""Reads a text file as editors on any system save it."""

import codecs
from pathlib import Path

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 or UTF-32 that the file's start shows, with every line ending as \\n."""
    content = path.read_bytes()
    encoding = next((name for mark, name in _MARKS.items() if content.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in content:  # UTF-16 without a mark: ASCII's high bytes are 0
        encoding = "utf-16-le" if content[1::2].count(0) >= content[::2].count(0) else "utf-16-be"
    return content.decode(encoding, errors).replace("\r\n", "\n").replace("\r", "\n")
