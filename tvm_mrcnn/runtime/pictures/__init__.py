"""Turns whatever holds an image into the array that a model takes."""

from typing import Any

import numpy as np

from tvm_mrcnn.runtime.pictures.limits import MAX_PIXELS, check_size
from tvm_mrcnn.runtime.pictures.reading import Raster, Reading
from tvm_mrcnn.runtime.pictures.sources import Picture, as_array

__all__ = ["MAX_PIXELS", "PICTURE_SUFFIXES", "Picture", "Raster", "Reading", "as_array", "check_size", "read_picture"]

# Pillow needs a plug-in for .heic. It is listed so that such files are reported, not passed over.
_PICTURES = ".avif .bmp .btf .gif .heic .jfif .jp2 .jpe .jpeg .jpg .mpo .npy .pgm .png .pnm .ppm .tga .tif .tiff .webp"
PICTURE_SUFFIXES = frozenset(_PICTURES.split())


def read_picture(picture: Picture, channels: int = 3, **options: Any) -> np.ndarray:
    """A path, a file's bytes, an open file, a PIL image or an array, as an upright array (H, W, channels).

    `options` are the other fields of `Reading`. The result may be a read-only or strided view.
    """
    return Reading(channels, **options).read(picture)
