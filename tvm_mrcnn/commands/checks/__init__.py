"""The checks of `verify`. Each returns a line to print, and raises where going on makes no sense."""

from typing import NamedTuple


class Finding(NamedTuple):
    ok: bool
    text: str
