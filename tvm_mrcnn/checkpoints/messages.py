"""Wording that several errors share."""

import re
from collections.abc import Iterable


def listed(names: Iterable[str], most: int = 12) -> str:
    """Names in natural order, cut short where there are many."""
    ordered = sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name))
    rest = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(ordered[:most]) + rest
