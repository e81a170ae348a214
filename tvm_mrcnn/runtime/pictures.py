"""Turns whatever holds a picture into the upright uint8 array that a model takes."""

import contextlib
import io
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from tvm_mrcnn.errors import Error, InputError
from tvm_mrcnn.system.optional import require

MAX_PIXELS = 300_000_000  # the largest sensors in phones and cameras have about 200 million

Picture = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | np.ndarray

_ORIENTATION, _BITS_PER_SAMPLE = 0x0112, 0x0102
# EXIF orientation -> swap the axes, then step through rows and columns in these directions.
_UPRIGHT = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_pillow_limit = threading.Lock()
# Pillow needs a plug-in for .heic. It is listed so that such files are reported, not passed over.
_PICTURES = ".avif .bmp .gif .heic .jfif .jp2 .jpe .jpeg .jpg .mpo .npy .pgm .png .pnm .ppm .tga .tif .tiff .webp"
PICTURE_SUFFIXES = frozenset(_PICTURES.split())


def read_picture(picture: Picture, channels: int = 3, *, bgr: bool = False) -> np.ndarray:
    """A path, a file's bytes, an open file, a PIL image or an array, as an upright uint8 array (H, W, channels).

    `bgr` says that an array has OpenCV's channel order. Files and PIL images state their own, and ignore it.
    The result may be a read-only or strided view.
    """
    if isinstance(picture, Image.Image):
        with _reading("The image"):
            return _from_array(_from_image(picture), channels)
    if isinstance(picture, str | os.PathLike):
        with _reading(os.fspath(picture)), Path(picture).open("rb") as file:
            return _from_array(_decode(file, channels), channels)
    if isinstance(picture, io.TextIOBase):
        raise InputError('The file is open as text. Open it with the mode "rb", or give its path.')
    if isinstance(picture, bytes | bytearray | memoryview) or hasattr(picture, "read"):
        with _reading("The data"):
            content: Any = picture.read() if hasattr(picture, "read") else picture
            return _from_array(_decode(io.BytesIO(content), channels), channels)
    if hasattr(picture, "__array__"):
        return _from_array(as_array(picture), channels, bgr)
    raise InputError(f"A picture is a path, bytes, a PIL image or a uint8 array, not {type(picture).__name__}.")


def as_array(value: Any) -> np.ndarray:
    """NumPy refuses ragged lists, and tensors that are on a GPU, need gradients or have a type that it lacks."""
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"NumPy cannot read this {type(value).__name__} as one array: {error}") from None


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not a picture in a known format, such as JPEG, PNG, TIFF or WebP.") from None
    except (Error, MemoryError):
        raise
    except Exception as error:  # decoders raise all kinds on damaged files
        cause = getattr(error, "strerror", None) or f"it is damaged or unsupported: {error}"
        raise InputError(f"{name} cannot be read ({cause}).") from None


def _decode(file: IO[bytes], channels: int) -> np.ndarray:
    if not file.seekable():  # a pipe
        file = io.BytesIO(file.read())
    magic = file.read(6)
    file.seek(0)
    if magic == b"\x93NUMPY":
        return _decode_npy(file)
    if magic[:4] in _TIFF_MAGIC and channels not in (1, 3):
        return _decode_bands(file)
    try:
        return _from_image(Image.open(file))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        # Pillow's limit is below that of real cameras, and is global. It is lifted for these pictures alone.
        with _pillow_limit:
            limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
            try:
                return _from_image(Image.open(file))
            except (Image.DecompressionBombError, Image.DecompressionBombWarning):
                raise _too_large("It") from None
            finally:
                Image.MAX_IMAGE_PIXELS = limit


def _decode_npy(file: IO[bytes]) -> np.ndarray:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    if len(shape := read_header(file)[0]) >= 2:
        check_size(*shape[:2])
    file.seek(0)
    return np.load(file, allow_pickle=False)


def _decode_bands(file: IO[bytes]) -> np.ndarray:
    """A multispectral TIFF. Pillow drops the bands that are neither colour nor alpha."""
    with require("tifffile", "Reading the bands of a TIFF file").TiffFile(file) as tiff:
        page = tiff.pages[0]
        check_size(page.imagelength, page.imagewidth)
        pixels = page.asarray()
        orientation = page.tags.valueof(_ORIENTATION)
        return _upright(np.moveaxis(pixels, 0, -1) if page.axes == "SYX" else pixels, orientation)


def _from_image(image: Image.Image) -> np.ndarray:
    check_size(image.height, image.width)
    if image.format == "EPS":  # a program, which Pillow would hand to Ghostscript
        raise InputError("PostScript is not read. Convert it to PNG.")
    bits = getattr(image, "tag_v2", {}).get(_BITS_PER_SAMPLE, (16,))[0]
    image.load()  # before the orientation is read: Pillow turns a TIFF as it loads it, and drops the tag
    try:
        orientation = image.getexif().get(_ORIENTATION)
    except Exception:  # viewers, too, show a picture with damaged metadata as it is stored
        orientation = None
    return _upright(_pixels(image, bits), orientation)


def _pixels(image: Image.Image, bits: int) -> np.ndarray:
    if image.mode.startswith("I"):
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 0xFFFF:
            raise InputError("Its values do not fit 16 bits, so their range is unknown. Save it with 8 or 16 bits.")
        return (values >> (4 if bits == 12 else 8)).astype(np.uint8)
    if image.mode == "F":
        raise InputError("It holds floats, whose range is unknown. Save it with 8 or 16 bits.")
    if image.mode in ("P", "PA") and image.has_transparency_data:
        image = image.convert("RGBA")
    elif image.mode not in ("L", "LA", "RGB", "RGBA", "RGBX"):
        image = image.convert("RGB")
    return np.asarray(image)


def _upright(pixels: np.ndarray, orientation: Any) -> np.ndarray:
    swap, rows, columns = _UPRIGHT.get(orientation, (False, 1, 1))
    return (pixels.swapaxes(0, 1) if swap else pixels)[::rows, ::columns]


def _from_array(array: np.ndarray, channels: int, bgr: bool = False) -> np.ndarray:
    problem = f"Expected a uint8 array of shape (H, W, {channels}), and got {array.dtype} {array.shape}."
    if array.ndim not in (2, 3) or array.size == 0:
        raise InputError(problem)
    pixels = array[:, :, None] if array.ndim == 2 else array
    count, convertible = pixels.shape[2], (1, 2, 3, 4) if channels in (1, 3) else (channels,)
    hints = []
    if count not in convertible:
        first = array.ndim == 3 and array.shape[0] in convertible
        hints.append(
            "Its channels seem to come first: pass array.transpose(1, 2, 0)."
            if first
            else f"The model takes {channels} channels, not {count}."
        )
    if array.dtype.kind != "u" or array.itemsize > 2:
        hints.append(f"The range of {array.dtype} values is unknown: scale them to 0-255 and convert them to uint8.")
    if hints:
        raise InputError(" ".join([problem, *hints]))
    check_size(*pixels.shape[:2])
    if pixels.itemsize == 2:
        pixels = (pixels >> 8).astype(np.uint8)
    if count != channels:
        pixels = _grey_or_colour(pixels, channels, problem)
    return pixels[:, :, [2, 1, 0, *range(3, channels)]] if bgr and channels >= 3 else pixels


def _grey_or_colour(pixels: np.ndarray, channels: int, problem: str) -> np.ndarray:
    """Drop alpha, and repeat grey. Colour is never mixed down: how the training pictures were is unknown."""
    if pixels.shape[2] < 3:
        return pixels[:, :, :1].repeat(channels, axis=2)
    if channels == 1 and (pixels[:, :, 1:3] != pixels[:, :, :1]).any():
        raise InputError(f"{problem} The model takes 1 channel: convert the picture to grey.")
    return pixels[:, :, :channels]


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise _too_large(f"A picture of {width}x{height}")


def _too_large(subject: str) -> InputError:
    return InputError(f"{subject} is past the limit of {MAX_PIXELS:,} pixels. Scale it down, or cut it into tiles.")
