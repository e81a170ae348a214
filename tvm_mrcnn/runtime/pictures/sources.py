"""Opens whatever holds an image, with the decoder that its content calls for."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, UnidentifiedImageError

from tvm_mrcnn.errors import Error, InputError
from tvm_mrcnn.runtime.pictures import pillow, tiff
from tvm_mrcnn.runtime.pictures.limits import Limit
from tvm_mrcnn.runtime.pictures.stored import Stored, Wanted

Picture = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | np.ndarray

_BYTES = bytes | bytearray | memoryview


def name_of(picture: Picture) -> str | None:
    """What errors call it. None for an array, and for what is no image at all."""
    if isinstance(picture, str | os.PathLike):
        return os.fsdecode(picture)
    if isinstance(picture, Image.Image):
        return "The image"
    return "The data" if isinstance(picture, _BYTES) or hasattr(picture, "read") else None


@contextlib.contextmanager
def errors_about(name: str | None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise (InputError(f"{name}: {error}") if name else error) from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is not an image in a known format, such as JPEG, PNG, TIFF or WebP.") from None
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:  # decoders raise all kinds on damaged files
        cause = getattr(error, "strerror", None) or f"it is damaged or unsupported: {error}"
        raise InputError(f"{name or 'The array'} cannot be read ({cause}).") from None


def open_stored(picture: Any, wanted: Wanted, array_limit: Limit, closing: contextlib.ExitStack) -> Stored:
    if isinstance(picture, Image.Image):
        return pillow.from_image(picture, wanted)
    if isinstance(picture, str | os.PathLike):
        return _from_file(closing.enter_context(Path(os.fsdecode(picture)).open("rb")), wanted, closing)
    if isinstance(picture, io.TextIOBase):
        raise InputError('The file is open as text. Open it with the mode "rb", or give its path.')
    if isinstance(picture, _BYTES):
        return _from_file(io.BytesIO(picture), wanted, closing)
    if hasattr(picture, "read"):
        return _from_file(io.BytesIO(picture.read()), wanted, closing)
    if hasattr(picture, "__array__"):
        return _from_array(as_array(picture), wanted.channels, array_limit)
    raise InputError(f"An image is a path, bytes, a PIL image or an array, not {type(picture).__name__}.")


def as_array(value: Any) -> np.ndarray:
    """NumPy refuses ragged lists, and tensors that are on a GPU, need gradients or have a type that it lacks."""
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"NumPy cannot read this {type(value).__name__} as one array: {error}") from None


def _from_file(file: IO[bytes], wanted: Wanted, closing: contextlib.ExitStack) -> Stored:
    if not file.seekable():  # a pipe
        file = io.BytesIO(file.read())
    magic = file.read(6)
    file.seek(0)
    if magic == b"\x93NUMPY":
        return _from_array(_load_npy(file, wanted.limit), wanted.channels, wanted.limit)
    if magic[:4] in tiff.MAGIC:
        return tiff.from_file(file, wanted, closing)
    return pillow.from_file(file, wanted)


def _load_npy(file: IO[bytes], limit: Limit) -> np.ndarray:
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    if len(shape := read_header(file)[0]) >= 2:
        limit.check(shape[0], shape[1])
    file.seek(0)
    return np.load(file, allow_pickle=False)


def _from_array(array: np.ndarray, channels: int, limit: Limit) -> Stored:
    if array.ndim not in (2, 3) or array.size == 0 or array.dtype.kind not in "uif":
        raise InputError(f"Expected an array of numbers (H, W, {channels}), and got {array.dtype} {array.shape}.")
    return Stored.of(array, limit)
