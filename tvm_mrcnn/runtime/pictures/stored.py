"""An image as its file or array holds it, and what a decoder is asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tvm_mrcnn.runtime.pictures.limits import Limit

ORIENTATION = 0x0112  # the tag, in EXIF and TIFF


class Wanted(NamedTuple):
    channels: int
    all_bits: bool  # the high byte of 16 is not enough
    grey: bool  # colour is to be mixed down, as OpenCV does it
    limit: Limit


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]  # height, width and channels, before it is turned upright
    dtype: np.dtype
    region: Callable[[slice, slice], np.ndarray]  # of rows and columns within the shape
    limit: Limit
    bits: int  # per value in the file, of which `region` may give only the high 8
    format: str | None = None  # Pillow's name for it; None for an array
    orientation: Any = None
    bands: bool = False  # every channel is a measurement: none is alpha
    straight_alpha: bool = False  # of a TIFF: its colours are not yet multiplied by the fourth channel
    nodata: float | None = None

    @classmethod
    def of(cls, array: np.ndarray, limit: Limit, bits: int = 0, **facts: Any) -> "Stored":
        pixels = array[:, :, None] if array.ndim == 2 else array
        bits = bits or 8 * pixels.itemsize
        return cls(pixels.shape, pixels.dtype, lambda rows, columns: pixels[rows, columns], limit, bits, **facts)
