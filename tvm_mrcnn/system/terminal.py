"""Puts users' text on a terminal."""

import re
import sys


def printable(text: str) -> str:
    """File and class names can hold control characters, bytes that are no text, and letters that the locale lacks."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    escaped = re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str) -> None:
    """One line on standard error."""
    print(printable(text), file=sys.stderr, flush=True)
