"""How many pixels may be decoded at once."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

from PIL import Image, PngImagePlugin

from tvm_mrcnn.errors import InputError

MAX_PIXELS = 300_000_000  # the largest sensors in phones and cameras have about 200 million

_PILLOWS_OWN = 2**30 // 12
_PNG_METADATA = 2**26  # bytes in a profile or text; Pillow's 1 MB is less than a printer's profile

# Pillow's limits are globals, which `lifted` changes for a moment.
_pillows_limits = threading.Lock()
os.register_at_fork(
    before=_pillows_limits.acquire, after_in_parent=_pillows_limits.release, after_in_child=_pillows_limits.release
)


class Limit(NamedTuple):
    pixels: int
    from_pillow: bool = False

    @classmethod
    def on_arrays(cls, max_pixels: int | None) -> "Limit":
        return cls(max_pixels or MAX_PIXELS)

    @classmethod
    def on_files(cls, max_pixels: int | None) -> "Limit":
        """Ours, or a lower one that the program has set in Pillow."""
        ours = cls.on_arrays(max_pixels)
        with _pillows_limits:
            theirs = Image.MAX_IMAGE_PIXELS
        if theirs is None or theirs == _PILLOWS_OWN:
            return ours
        # Pillow itself refuses only past twice the value. Whoever raised it meant to allow more.
        return min(ours, cls(int(min(theirs if theirs < _PILLOWS_OWN else 2 * theirs, ours.pixels)), True))

    def check(self, height: int, width: int, subject: str = "An image") -> None:
        if height * width > self.pixels:
            raise self.refusal(f"{subject} of {width}x{height}")

    def refusal(self, subject: str) -> InputError:
        setting = "PIL.Image.MAX_IMAGE_PIXELS" if self.from_pillow else "max_pixels (--max-pixels)"
        return InputError(
            f"{subject} is past the limit of {self.pixels:,} pixels. Raise {setting}, or scale it down. "
            "With tile (--tile), a TIFF of small tiles or strips is read region by region."
        )

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Keep Pillow from warning about, or refusing, an image within this limit."""
        with _pillows_limits:
            before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
            if before[0] is not None and before[0] >= _PILLOWS_OWN:
                Image.MAX_IMAGE_PIXELS = max(before[0], self.pixels, MAX_PIXELS)
            PngImagePlugin.MAX_TEXT_CHUNK = max(before[1], _PNG_METADATA)
            try:
                yield
            finally:
                Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = before


def check_size(height: int, width: int, max_pixels: int | None = None) -> None:
    Limit.on_arrays(max_pixels).check(height, width)
