"""Reads a text file: UTF-8, or UTF-16 with a byte order mark."""

import codecs
from pathlib import Path

from tvm_mrcnn.errors import Error


def read_text(path: Path, error_type: type[Error], what: str) -> str:
    """With every line ending as \\n. `what` names the content in errors."""
    content = path.read_bytes()
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    problem, advice = f"{path} is neither UTF-8 nor UTF-16 with a byte order mark", f"Save {what} as UTF-8."
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise error_type(f"{problem}: line {line} has the byte {error.object[error.start]:#04x}. {advice}") from error
    if "\0" in text:
        raise error_type(f"{problem}: it holds NUL bytes. {advice}")
    return text.replace("\r\n", "\n").replace("\r", "\n")
